"""Reads the dashboards' JSON as Grafana would, against a real Prometheus. It is no Grafana: it draws nothing.

view = View(server, run="llama")
view.figure("State")                  # ["blocked by a rank"]
view.rows("Ranks that stand out")     # [{"Rank": "3", "Host": "node-1", ...}]
view.lines("Step time")               # {"median rank": [0.51, 0.5]}
"""

import json
import re
import time
import urllib.parse
import urllib.request

from dashboards import queries
from dashboards.source.promql import FILTERS

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _mapped(value, mappings):
    return next((m["options"][f"{value:g}"]["text"] for m in mappings), value)


def _legend(query, labels):
    return re.sub(r"{{(\w+)}}", lambda match: labels.get(match[1], ""), query.legend)


class View:
    """With no `run`, the dashboard of all runs. `chosen` sets variables; the rest take their first value."""

    def __init__(self, server, run=None, range_s=120, scrape_s=5, at_s=None, **chosen):
        self.server = server
        self.at_s = at_s
        self.name = "run" if run or "linked" in chosen else "runs"
        self.board = queries.load(self.name)
        self.range_s = range_s
        self.scrape_s = scrape_s
        self.variables = {"__range": f"{range_s}s", "run": run, "linked": "", **chosen}
        # The values that each variable offers.
        self.offered = {}
        for variable in self.board["templating"]["list"]:
            if variable["type"] == "query":
                values = self.offered[variable["name"]] = self._values(variable)
                default = "|".join(values) if variable["includeAll"] else next(iter(values), "")
                if self.variables.get(variable["name"]) is None:
                    self.variables[variable["name"]] = variable.get("allValue") or default

    def _values(self, variable):
        function, argument = re.fullmatch(
            r"(\w+)\((.*)\)", queries.fill(variable["query"], self.variables)
        ).groups()
        if function == "label_values":
            selector, label = argument.rsplit(", ", 1)
            return self.server.api(f"label/{label}/values", **{"match[]": selector})
        pattern = queries.fill(variable["regex"], {"run": re.escape(self.variables["run"])}).strip("/")
        texts = (
            "{" + ",".join(f'{k}="{v}"' for k, v in item["metric"].items()) + f"}} {item['value'][1]} 0"
            for item in self.server.api("query", query=argument, time=self.at_s)["result"]
        )
        return [match[1] for text in texts if (match := re.search(pattern, text))]

    def queries(self, title=None):
        chosen = {name: self.variables.get(name, "") for name in ("attempt", "agent", "ranks", "digits")}
        chosen |= {name: self.variables[name] for name in FILTERS if name in self.variables}
        found = queries.interpolated(**chosen, range_s=self.range_s, scrape_s=self.scrape_s)
        return [query for query in found if query.dashboard == self.name and title in (None, query.panel)]

    def send(self, query, now=None):
        """Prometheus's `result`. It is posted, as Grafana does: some queries are too long for an address."""
        now = round(now or self.at_s or time.time(), 3)
        path, params = "query", {"time": now}
        if query.step_s:
            start = now - self.range_s // query.step_s * query.step_s
            path, params = "query_range", {"start": start, "end": now, "step": query.step_s}
        body = urllib.parse.urlencode({"query": query.expr, **params}).encode()
        try:
            with _direct.open(f"{self.server.url}/api/v1/{path}", body, timeout=120) as response:
                return json.load(response)["data"]["result"]
        except urllib.request.HTTPError as error:
            raise AssertionError(f"{query.panel}, {query.ref_id}: {error.read().decode()}") from None

    def _panel(self, title):
        (panel,) = (panel for panel in self.board["panels"] if panel["title"] == title)
        return panel

    def figure(self, title):
        """What a stat panel shows: one item, or none."""
        panel, (query,) = self._panel(title), self.queries(title)
        if panel["options"]["textMode"] == "name":
            return [_legend(query, item["metric"]) for item in self.send(query)]
        mappings = panel["fieldConfig"]["defaults"].get("mappings", ())
        return [_mapped(float(item["value"][1]), mappings) for item in self.send(query)]

    def colours(self):
        """The colours that stat panels, timelines and tables are painted in now."""
        found = set()
        for query in self.queries():
            config = self._panel(query.panel)["fieldConfig"]
            steps = config["defaults"]["thresholds"]["steps"]
            scales = [
                p["value"] for o in config["overrides"] for p in o["properties"] if p["id"] == "mappings"
            ]
            scale = config["defaults"].get("mappings") or (
                scales[0] if scales and query.ref_id == "A" else None
            )
            for item in self.send(query):
                value = float(item["values"][-1][1] if query.step_s else item["value"][1])
                reached = [step["color"] for step in steps if step["value"] is None or step["value"] <= value]
                found.add(scale[0]["options"][f"{value:g}"]["color"] if scale else reached[-1])
        return found

    def lines(self, title):
        """{legend: values} of a graph or a timeline, in the order shown."""
        mappings = self._panel(title)["fieldConfig"]["defaults"].get("mappings", ())
        found = [
            (_legend(query, item["metric"]), [_mapped(float(value), mappings) for _, value in item["values"]])
            for query in self.queries(title)
            for item in self.send(query)
        ]
        assert len(dict(found)) == len(found), f"{title} has two lines with one name"
        return dict(found)

    def latest(self, title):
        return {legend: values[-1] for legend, values in self.lines(title).items()}

    def rows(self, title):
        """A table's rows, by column title, without empty cells. Several queries join by label."""
        panel, asked, now = self._panel(title), self.queries(title), self.at_s or time.time()
        steps = [step["options"] for step in panel["transformations"]]
        (titles,) = (step["renameByName"] for step in steps if "renameByName" in step)
        rows = {}
        for query in asked:
            for index, item in enumerate(self.send(query, now)):
                labels, several = item["metric"], len(asked) > 1
                key = tuple(map(labels.get, ("run", "attempt", "rank", "host")))
                row = rows.setdefault((key if any(key) else labels.get("owner")) if several else index, {})
                column = f"Value #{query.ref_id}" if several else "Value"
                assert column not in row, f"{title} has two rows for {labels}"
                row |= {**labels, column: float(item["value"][1])}
        shown = [{titles[field]: row[field] for field in titles if field in row} for row in rows.values()]
        for order in (step["sort"][0] for step in steps if "sort" in step):
            # In Grafana an empty cell is greater than any text.
            shown.sort(key=lambda row, by=order["field"]: (by not in row, row.get(by)), reverse=order["desc"])
        for override in panel["fieldConfig"]["overrides"]:
            column = override["matcher"]["options"]
            mappings = next((p["value"] for p in override["properties"] if p["id"] == "mappings"), ())
            for row in shown:
                if mappings and column in row:
                    row[column] = _mapped(row[column], mappings)
        return shown
