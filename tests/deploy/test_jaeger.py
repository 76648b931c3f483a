"""Real jobs' spans, through a real OTLP receiver, as a real Jaeger returns and draws them."""

import pytest

from tests.harness.browser import browser_page
from tests.harness.jaeger import jaeger, tags
from tests.harness.jobs import launcher


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with jaeger(tmp_path_factory.mktemp("store")) as found:
        yield found


def into(store, run, **more):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": store.otlp_http, "FR_OTEL_RUN": run, **more}


def rows(trace):
    """The children, from the top. The trace must have one root, and they must all be its own."""
    (root,) = (span for span in trace["spans"] if not span["references"])
    children = sorted((span for span in trace["spans"] if span is not root), key=lambda s: s["startTime"])
    assert {reference["spanID"] for span in children for reference in span["references"]} == {root["spanID"]}
    return children


def names(trace):
    return [span["operationName"] for span in rows(trace)]


def warnings(traces):
    return [text for trace in traces for item in (trace, *trace["spans"]) for text in item["warnings"] or ()]


def arrived(job, store, run, traces, spans):
    def all_of_them():
        found = store.traces("train.py", {"fr.run": run, "collective.state": "done"})
        return len(found) >= traces and all(len(trace["spans"]) >= spans for trace in found) and found

    return job.until(all_of_them, f"{traces} traces of {spans} spans")


@pytest.fixture(scope="module")
def stuck(store, tmp_path_factory):
    """The trace that the job's log names, and the job's other stuck ones, while rank 3 hangs."""
    with launcher(tmp_path_factory.mktemp("stuck")) as launch:
        job = launch("tp_dp", fault="sleep", culprit=3, env=into(store, "stuck"))
        named = job.wait_for(r"trace ([0-9a-f]{32})")[1]

        def explained():
            found = store.traces("train.py", {"fr.run": "stuck", "collective.state": "absent"})
            return len(found) >= 3 and all(len(trace["spans"]) == 3 for trace in found) and found

        traces = job.until(explained, "an absent rank in each stuck op")
        return store.trace(named), traces


def test_on_one_node_every_trace_is_whole_and_free_of_warnings_and_the_late_rank_is_marked(store, launch):
    job = launch("plain", fault="late", culprit=2, steps=6, args=["--delay=1"], env=into(store, "late"))
    traces = arrived(job.succeeds(), store, "late", traces=12, spans=5)
    assert len(traces) == 12 and warnings(traces) == []
    by_number = {tags(rows(trace)[0])["collective.seq"]: rows(trace) for trace in traces}
    for spans in by_number.values():
        assert sorted(tags(span)["dl.rank"] for span in spans) == [0, 1, 2, 3]
    # Each step has two ops, and the rank is late from the fourth step on.
    for last in (by_number[number][-1] for number in (7, 9, 11)):
        assert last["operationName"] == "LATE rank 2 all_reduce"
        assert tags(last)["collective.lateness"] > 0.05


def test_two_nodes_that_share_nothing_give_whole_traces_over_grpc(store, launch):
    grpc = {"OTEL_EXPORTER_OTLP_ENDPOINT": store.otlp_grpc, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    job = launch("plain", steps=3, nodes=2, shared=False, env=into(store, "two", **grpc))
    traces = arrived(job.succeeds(), store, "two", traces=6, spans=5)
    assert [sorted(tags(span)["dl.rank"] for span in rows(trace)) for trace in traces] == [[0, 1, 2, 3]] * 6


def test_a_stuck_trace_has_the_absent_rank_on_top_with_what_it_is_doing(stuck):
    named, traces = stuck
    absent, waiting = rows(named)
    assert absent["operationName"] == "ABSENT rank 3: in load_batch"
    assert tags(absent)["code.stacktrace"].startswith("load_batch") and absent["duration"] == 0
    assert waiting["operationName"].endswith(" waiting") and tags(waiting)["error"] is True
    assert warnings(traces) == []


def test_a_rank_that_is_absent_because_it_waits_elsewhere_says_for_whom(stuck):
    tops = {names(trace)[0] for trace in stuck[1]}
    assert tops == {"ABSENT rank 3: in load_batch", "ABSENT rank 2: waits for rank 3"}


@pytest.mark.extended
def test_jaegers_page_shows_the_culprit_in_the_first_row_under_the_root(store, stuck):
    with browser_page() as page:
        page.goto(f"{store.url}/trace/{stuck[0]['traceID']}")
        page.wait_for_selector(".endpoint-name", timeout=120_000)
        root, first, _ = page.locator(".endpoint-name").all_inner_texts()
    assert root.startswith("STUCK ") and first == "ABSENT rank 3: in load_batch"
