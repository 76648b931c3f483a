"""The queries alone, on a real Prometheus. The extended tests beside this one run them through Grafana."""

from dashboards import queries
from tests.alerts.scenes import END_S
from tests.harness.delivery import EPOCH_S, Scraped, history
from tests.harness.prometheus import prometheus


def test_prometheus_takes_every_query_and_a_hang_shows_with_its_culprit(scene, tmp_path):
    job, found = scene("hang"), {}
    chosen = {"attempt": job.attempt, "agent": "node-0/0", "ranks": "0|1", "digits": "0"}
    past = history(tmp_path / "history", [(job, Scraped(15))], END_S)
    with prometheus(tmp_path, rules=(), history=past) as server:
        for name in ("runs", "run"):
            for query in queries.interpolated(name, range_s=900, scrape_s=15, **chosen):
                found.setdefault(query.panel, []).extend(server.send(query, EPOCH_S + END_S, 900))
    assert [[value for _, value in found[title]] for title in ("Stuck or crashed", "Running")] == [[1], [0]]
    assert [labels["who"] for labels, _ in found["At fault"]] == ["rank 2 on node-1"]
    assert [labels["culprit"] for labels, _ in found["Unfinished ops"]] == ["rank 2"]
