"""Grafana's own front-end libraries read the dashboards' JSON in Chromium, against a real Prometheus.

They resolve the variables, fill in the queries, and apply the transformations, mappings and links. Nothing is
drawn, and grafana_frontend/server.js stands in for Grafana's server.

with grafana() as front:
    view = front.view(server, run="llama")
    view.figure("State")                  # ["blocked by a rank"]
    view.rows("Ranks that stand out")     # [{"Rank": "3", "Host": "node-1", ...}]
    view.lines("Step time")               # {"median rank": [0.51, 0.5]}
"""

import contextlib
import json
import time
import urllib.parse
from pathlib import Path

import yaml

from tests.harness.browser import browser_page
from tests.harness.prometheus import http_server
from tests.harness.servers import REPO, program

_OURS = Path(__file__).with_name("grafana_frontend")
_FILES = ("runs", "run", "jaeger/trace", "runbooks")
BOARDS = {
    board["uid"]: board
    for board in (json.loads((REPO / f"dashboards/{name}.json").read_text()) for name in _FILES)
}
# Grafana reads `$$` in a provisioning file as `$`.
_SOURCES = yaml.safe_load((REPO / "deploy/compose/grafana/prometheus.yaml").read_text().replace("$$", "$"))


@contextlib.contextmanager
def grafana():
    scripts = (program("grafana.js"), _OURS / "server.js", _OURS / "dashboard.js")
    files = {f"/{path.name}": path.read_bytes() for path in scripts}
    index = "<!doctype html><meta charset=utf-8><body>" + "".join(
        f'<script src="{name}"></script>' for name in files
    )
    with (
        http_server(lambda method, path, body: (200, {}, files.get(path, index.encode()))) as address,
        browser_page() as page,
    ):
        page.goto(address, timeout=120_000)
        assert page.problems == []
        yield Frontend(page)


class Frontend:
    """One browser tab. `showing` is the View that is open in it."""

    def __init__(self, page):
        self.page = page
        self.showing = None

    def view(self, server, run=None, range_s=120, scrape_s=5, at_s=None, **chosen):
        """The range ends at `at_s`, or now. With no `run` it is the dashboard of all runs."""
        to_ms = round((at_s or time.time()) * 1000)
        chosen = {f"var-{name}": value for name, value in ({"run": run} | chosen).items() if value}
        query = urllib.parse.urlencode({"from": to_ms - range_s * 1000, "to": to_ms, **chosen}, doseq=True)
        settings = _SOURCES["datasources"][0]["jsonData"]
        site = {"address": server.url, "scrapeS": scrape_s, "jsonData": settings}
        return View(self, site, f"/d/fr-otel-{'run' if run else 'runs'}?{query}")


class View:
    """A dashboard at an address. Each variable has its value in `chosen`, and its options in `offered`."""

    def __init__(self, front, site, address):
        self._front, self._site, self._address = front, site, address
        self.board = BOARDS[urllib.parse.urlsplit(address).path.removeprefix("/d/")]
        self.panels = {panel["title"]: panel for panel in self.board["panels"] if panel.get("targets")}
        opened = self._open()
        self.chosen, self.offered, self.top_links = opened["chosen"], opened["offered"], opened["links"]

    def _open(self):
        self._front.showing = self
        asked = {"board": self.board, "address": self._address, "site": self._site}
        return self._front.page.evaluate("asked => openDashboard(asked)", asked)

    def _run(self, title):
        if self._front.showing is not self:
            self._open()
        call = "async panel => JSON.stringify(await runPanel(JSON.parse(panel)))"
        return json.loads(self._front.page.evaluate(call, json.dumps(self.panels[title])))

    def follow(self, link):
        return View(self._front, self._site, link)

    def figure(self, title):
        """What a stat panel shows: one item, or none."""
        panel = self.panels[title]
        mapped = "text" if panel["fieldConfig"]["defaults"].get("mappings") else "numeric"
        key = "title" if panel["options"]["textMode"] == "name" else mapped
        return [figure[key] for figure in self._run(title)["figures"] if figure["found"]]

    def lines(self, title):
        """{legend: values} of a graph or a timeline, in the order shown."""
        found = [
            (field["name"], [cell["value"] for cell in field["cells"]])
            for frame in self._run(title)["frames"]
            for field in frame[1:]
        ]
        assert len(dict(found)) == len(found), f"{title} has two lines with one name"
        return dict(found)

    def latest(self, title):
        return {legend: values[-1] for legend, values in self.lines(title).items()}

    def cells(self, title):
        """A table's rows, by column title. A cell has its `value`, `text`, `colour` and `links`."""
        frames = self._run(title)["frames"]
        assert len(frames) <= 1, f"{title} is several tables"
        columns = {field["name"]: field["cells"] for frame in frames for field in frame}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def rows(self, title):
        """The same with values only, and without empty cells."""
        return [
            {column: cell["value"] for column, cell in row.items() if cell.get("value") not in (None, "")}
            for row in self.cells(title)
        ]

    def exemplar_links(self, title):
        fields = (field for frame in self._run(title)["exemplars"] for field in frame)
        return [link for field in fields for cell in field["cells"] for link in cell["links"]]

    def everything(self):
        """What each panel shows."""
        readers = {"stat": self.figure, "table": self.rows}
        return {title: readers.get(each["type"], self.lines)(title) for title, each in self.panels.items()}

    def colours(self):
        """The colours that stat panels, tables and the ends of timelines are painted in."""
        found = set()
        for title, panel in self.panels.items():
            shown = self._run(title)
            found |= {figure["color"] for figure in shown["figures"]}
            for field in (field for frame in shown["frames"] for field in frame if field.get("isMapped")):
                cells = field["cells"] if panel["type"] == "table" else field["cells"][-1:]
                found |= {cell["colour"] for cell in cells}
        return found
