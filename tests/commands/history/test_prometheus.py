"""A real Prometheus, loaded with the samples of past jobs."""

import time

import pytest

from tests.commands.history.past import command, pick
from tests.harness.prometheus import prometheus
from tests.harness.stored_runs import Trouble, openmetrics, stored_attempt

GPU = Trouble(300, 600, "absent", "gpu_error", "machine", 3)
LINK = Trouble(120, 210, "all_waiting", "link", "network", 2)
BUG = Trouble(300, 600, "mismatch", "op_mismatch", "code", 0)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder, start_s = tmp_path_factory.mktemp("history"), int(time.time()) - 3000
    samples = [
        *stored_attempt('odd "run"', "1-ab", start_s, [LINK, GPU], "cancelled"),
        *stored_attempt('odd "run"', "1-ab", start_s, [LINK, GPU], "cancelled", job="pushed"),
        *stored_attempt('odd "run"', "2-cd", start_s + 690, [LINK], "ended", missed_s=165),
        *stored_attempt("bug", "1-ef", start_s + 700, [LINK, BUG], "crashed"),
        *stored_attempt("old", "1-aa", start_s + 710, [GPU], "cancelled", causes=False),
        *stored_attempt("vanished", "1-bb", start_s + 720, [], None),
        *stored_attempt("live", "1-cc", start_s + 2680, [], None),
    ]
    (folder / "history.txt").write_text(openmetrics(samples))
    with prometheus(folder, rules=(), history=folder / "history.txt") as server:
        yield server.url


def test_runs_tells_cleared_incidents_from_standing_ones(url, capsys):
    rows, _ = command(capsys, "runs", "--prometheus", url, "--json")
    assert pick(rows, "run", "state", "verdict", "cause", "culprits", "hosts") == [
        ('odd "run"', "cancelled", "absent", "gpu_error", [3], ["node-1"]),
        ('odd "run"', "ended", "healthy", None, [], []),
        ("bug", "failed", "mismatch", "op_mismatch", [0], ["node-0"]),
        ("old", "cancelled", "absent", None, [3], []),
        ("vanished", "lost", "unknown", None, [], []),
        ("live", "running", "healthy", None, [], []),
    ]
    assert pick(rows[0]["incidents"], "cause", "cleared") == [("link", True), ("gpu_error", False)]
    assert pick(rows[:1], "seconds", "hung_gpu_hours", "restart_gpu_hours") == [(600, 0.433333, 0.1)]


def test_hosts_counts_an_incident_once_whatever_nodes_copies_and_missed_scrapes_show(url, capsys):
    rows, _ = command(capsys, "hosts", "--prometheus", url, "--json")
    assert pick(rows, "host", "causes") == [("node-1", {"link": 3, "gpu_error": 1})]


def test_run_and_since_narrow_it(url, capsys):
    rows, _ = command(capsys, "runs", "--prometheus", url, "--json", "--run", 'odd "run"')
    assert pick(rows, "attempt") == [("1-ab",), ("2-cd",)]
    assert pick(command(capsys, "runs", "--prometheus", url, "--json", "--since=10m")[0], "run") == [
        ("live",)
    ]
