"""What holds for the JSON files, with no server."""

import itertools
import json
import re
import urllib.parse

import jsonschema
import pytest

from dashboards import build
from dashboards.source import states
from dashboards.source.promql import FILTERS
from fr_otel.catalog import activity, goodput, state, timing
from fr_otel.catalog.metric import RUN_LABELS
from fr_otel.model.snapshot import RankState
from tests.harness.servers import REPO

FILES = ["runs.json", "run.json", "jaeger/trace.json", "tempo/trace.json", "runbooks.json"]
SCHEMA = REPO.parent / "shared/grafana/dashboard.schema.json"
BOARDS = {name: json.loads((build.FOLDER / name).read_text()) for name in FILES}
PANELS = [p for name in FILES[:2] for p in BOARDS[name]["panels"] if p["type"] != "row"]
TARGETS = [target for panel in PANELS for target in panel["targets"]]
VARIABLES = {name: board["templating"]["list"] for name, board in BOARDS.items()}
QUERIES = [t["expr"] for t in TARGETS] + [v["query"] for v in VARIABLES["run.json"] if v["type"] == "query"]

SELECTOR = re.compile(r"\b((?:\w+:)?fr_\w+)(?:\{([^}]*)\})?")
MATCHER = re.compile(r'(\w+)(=~|!~|!=|=)"([^"]*)"')

each_file = pytest.mark.parametrize("name", FILES)


def catalog_labels():
    """The labels of each series' name."""
    found = {}
    for metric in (*activity.METRICS, *goodput.METRICS, *timing.METRICS, *state.METRICS):
        labels = {*RUN_LABELS, *FILTERS, *metric.labels}
        if metric.kind == "histogram":
            found[f"{metric.name}_bucket"] = labels | {"le"}
            found |= dict.fromkeys((f"{metric.name}_sum", f"{metric.name}_count"), labels)
        else:
            found[metric.name] = labels
    return found


def test_the_json_is_what_the_code_builds():
    built = build.files()
    assert set(built) == set(build.FOLDER.rglob("*.json")) == {build.FOLDER / name for name in FILES}
    stale = [path.name for path, text in built.items() if path.read_text() != text]
    assert stale == [], "run `python -m dashboards.build`"


@each_file
def test_it_fits_grafanas_schema(name):
    if not SCHEMA.exists():
        pytest.skip("Grafana's dashboard schema is not beside the checkout")
    schema = json.loads(SCHEMA.read_text())
    # In Grafana's source these two take any value, such as a column's name or its width. The schema, which is
    # generated from that, says "object", and so refuses every override.
    del schema["definitions"]["MatcherConfig"]["properties"]["options"]["type"]
    del schema["definitions"]["DynamicConfigValue"]["properties"]["value"]["type"]
    validator = jsonschema.Draft7Validator(schema)
    assert [f"{list(e.absolute_path)}: {e.message[:200]}" for e in validator.iter_errors(BOARDS[name])] == []
    assert not validator.is_valid({**BOARDS[name], "panels": [{"type": "stat", "gridPos": "wide"}]})


def test_every_metric_is_in_the_catalog_and_is_matched_on_labels_that_it_has():
    labels = catalog_labels()
    selectors = {found for query in QUERIES for found in SELECTOR.findall(query)}
    assert {metric for metric, _ in selectors} - set(labels) == set()
    for metric, matchers in selectors:
        assert {label for label, _, _ in MATCHER.findall(matchers)} <= labels[metric], metric


def test_every_label_that_is_grouped_joined_or_shown_comes_from_the_querys_metrics_or_is_made_in_it():
    labels = catalog_labels()
    for panel in PANELS:
        known = set()
        for target in panel["targets"]:
            expr = target["expr"]
            for metric, _ in SELECTOR.findall(expr):
                known |= labels[metric]
            known |= set(re.findall(r'(?:[^"], |count_values[^"]*)"(\w+)"', expr))
            lists = re.findall(r"\b(?:by|on|group_left) \(([\w, ]*)\)", expr)
            used = re.findall(r"\w+", " ".join(lists)) + re.findall(
                r"{{(\w+)}}", target.get("legendFormat", "")
            )
            assert set(used) <= known, panel["title"]
        for step in panel.get("transformations", ()):
            columns = step["options"].get("include", {}).get("names", ())
            assert {c for c in columns if not c.startswith("Value")} <= known, panel["title"]


def test_every_state_of_a_rank_or_a_run_is_shown_as_something():
    def matched(metric):
        selectors = (m for query in QUERIES for name, m in SELECTOR.findall(query) if name == metric)
        found = (value for m in selectors for label, _, value in MATCHER.findall(m) if label == "state")
        return set("|".join(found).split("|"))

    unseen = {RankState.DUMPED, RankState.LOST}
    assert matched("fr_rank_state") == {each.value for each in RankState if each not in unseen}
    assert matched("fr_job_state") == {each.value for each in state.JobState}


def test_every_query_of_all_runs_follows_the_filters():
    exprs = [t["expr"] for panel in BOARDS["runs.json"]["panels"] for t in panel["targets"]]
    for metric, matchers in (found for expr in exprs for found in SELECTOR.findall(expr)):
        assert all(f'{label}=~"${label}"' in matchers for label in FILTERS), metric


def test_no_query_holds_a_runs_name_and_one_runs_queries_all_select_its_attempt():
    assert [query for query in QUERIES if re.search(r"\$\{?run\b", query)] == []
    exprs = [t["expr"] for panel in BOARDS["run.json"]["panels"] for t in panel.get("targets", ())]
    selectors = [found for expr in exprs for found in SELECTOR.findall(expr)]
    assert selectors
    assert [metric for metric, matchers in selectors if 'attempt=~"$attempt"' not in matchers] == []


def test_no_panel_is_green_without_data_and_each_says_what_empty_means():
    for panel in PANELS:
        defaults = panel["fieldConfig"]["defaults"]
        assert defaults["thresholds"]["steps"][0] == {"value": None, "color": states.GREY}, panel["title"]
        assert not re.fullmatch(r"[\d.]*", defaults["noValue"]), panel["title"]
        assert all(m["type"] == "value" and "0" not in m["options"] for m in defaults.get("mappings", ()))
    assert [t["expr"] for t in TARGETS if t["instant"] == t["range"]] == []


def test_every_panel_has_a_description_and_graphs_have_units_and_legends():
    assert [panel["title"] for panel in PANELS if len(panel["description"]) < 30] == []
    for panel in PANELS:
        if panel["type"] != "table":
            assert panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        if panel["type"] in ("timeseries", "state-timeline"):
            assert panel["options"]["legend"]["showLegend"], panel["title"]
            assert all(target["legendFormat"] for target in panel["targets"]), panel["title"]


@each_file
def test_every_data_source_is_a_variable_of_its_type(name):
    variables = {f"${{{v['name']}}}": v["query"] for v in VARIABLES[name] if v["type"] == "datasource"}
    panels = [panel for panel in BOARDS[name]["panels"] if panel["type"] not in ("row", "text")]
    users = [
        *panels,
        *(t for p in panels for t in p["targets"]),
        *(v for v in VARIABLES[name] if v["type"] == "query"),
    ]
    sources = [v for v in VARIABLES[name] if v["type"] == "datasource"]
    assert all(source["current"]["value"] == "default" for source in sources)
    assert {(user["datasource"]["uid"], user["datasource"]["type"]) for user in users} == set(
        variables.items()
    )


@each_file
def test_every_variable_that_is_used_is_defined(name):
    used = set(re.findall(r"\$\{?([A-Za-z]\w*)", json.dumps(BOARDS[name])))
    assert used == {variable["name"] for variable in VARIABLES[name]}


@each_file
def test_links_lead_to_the_other_dashboards_and_set_variables_that_they_have(name):
    by_uid = {board["uid"]: {v["name"] for v in VARIABLES[other]} for other, board in BOARDS.items()}
    links = re.findall(r'"/d/([\w-]+)([^"]*)"', json.dumps(BOARDS[name]))
    assert {uid for uid, _ in links} >= {"fr-otel-runs", "fr-otel-run"} - {BOARDS[name]["uid"]}
    for uid, query in links:
        for variable, value in re.findall(r"var-(\w+)=([^&]*)", query):
            assert variable in by_uid[uid]
            # Grafana decodes a data link once, so no text of the user's may be in it.
            assert value.endswith(":percentencode}") and variable != "run"


@each_file
def test_panels_have_their_own_ids_and_fill_the_grid_without_overlap(name):
    panels = BOARDS[name]["panels"]
    assert len({panel["id"] for panel in panels}) == len({panel["title"] for panel in panels}) == len(panels)
    places = [panel["gridPos"] for panel in panels]
    cells = [
        cell
        for at in places
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(max(at["y"] + at["h"] for at in places))))


def test_a_trace_opens_by_a_link_too_where_grafana_does_not_fill_the_query():
    (url,) = (link["url"] for link in BOARDS["jaeger/trace.json"]["links"] if "/explore" in link["url"])
    url = url.replace("${traces:percentencode}", "store").replace("${trace_id:percentencode}", "5b8a")
    (pane,) = json.loads(urllib.parse.parse_qs(url)["panes"][0]).values()
    assert (pane["datasource"], pane["queries"][0]["query"]) == ("store", "5b8a")
