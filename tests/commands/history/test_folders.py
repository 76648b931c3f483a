import gzip
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from fr_otel.model.verdict import VerdictKind
from tests.commands.history.past import (
    BUG,
    DAY_AGO_S,
    GPU,
    KILLED,
    LINK,
    LOADER,
    RAISED,
    attempt,
    cleared,
    command,
    hang,
    pick,
    told,
)

ARCHIVE = Path(__file__).parents[2] / "released" / "runs-5751576.tar.gz"


def test_runs_lists_each_attempt_with_what_it_lost_to_the_hang_and_the_restart(tmp_path, capsys):
    attempt(tmp_path, "llama ft", 0, 1900, hang(1030, (3,), GPU), ending=KILLED)
    attempt(
        tmp_path, "llama ft", 2350, 5000, hang(3030, (1,), LOADER), cleared(3090), number=2, slowdown=1.18
    )

    rows, _ = command(capsys, "runs", tmp_path, "--json")
    assert pick(rows, "run", "attempt", "seconds", "state", "verdict", "cause", "culprits", "hosts") == [
        ("llama ft", "1-ab", 1900, "cancelled", "absent", "gpu_error", [3], ["node-1"]),
        ("llama ft", "2-ab", 2650, "ended", "healthy", None, [], []),
    ]
    assert pick(rows, "hung_gpu_hours", "restart_gpu_hours", "lost_gpu_hours") == [
        (1, 0.5, 1.5),
        (0.1, 0, 0.1),
    ]
    assert pick(rows[1]["incidents"], "cause", "cleared") == [("data_loading", True)]
    text, _ = command(capsys, "runs", tmp_path)
    assert "rank 3 (node-1)" in text and "1 stall" in text and "1.18" in text
    assert "1 run, 2 attempts, 2 incidents; 1.10 GPU-hours lost to hangs, and 0.50 to restarts" in text


def test_a_long_gap_or_one_after_a_good_end_is_no_restart(tmp_path, capsys):
    attempt(tmp_path, "run", 0, 100)
    attempt(
        tmp_path, "run", 200, 300, told(299, "CRASH", VerdictKind.CRASHED, (0,), BUG), number=2, ending=RAISED
    )
    attempt(tmp_path, "run", 9000, 9100, number=3)
    assert pick(command(capsys, "runs", tmp_path, "--json")[0], "lost_gpu_hours") == [(0,)] * 3


def test_a_job_without_a_message_is_healthy_only_if_it_runs_or_ended_well(tmp_path, capsys):
    attempt(tmp_path, "crashed", 0, 100, ending=RAISED)
    attempt(tmp_path, "vanished", 1, 100, finished=False)
    attempt(tmp_path, "live", 2, time.time() + 600 - DAY_AGO_S, finished=False)
    attempt(tmp_path, "slow", 3, 100, told(50, "SLOW", VerdictKind.STRAGGLER, (2,)))
    attempt(tmp_path, "patient", 4, 100, told(50, "PAUSED", VerdictKind.PAUSED))
    assert pick(command(capsys, "runs", tmp_path, "--json")[0], "run", "state", "verdict") == [
        ("crashed", "failed", "crashed"),
        ("vanished", "lost", "unknown"),
        ("live", "running", "healthy"),
        ("slow", "ended", "straggler"),
        ("patient", "ended", "healthy"),
    ]


@pytest.fixture
def fleet(tmp_path):
    """node-1 has three incidents of its own, and node-0 has one and many bugs."""
    root = tmp_path / "shared"
    first_guess = hang(30, kind=VerdictKind.ALL_WAITING)
    attempt(root, "a", 0, 100, first_guess, hang(35, (2, 3), LINK), hang(99, (2, 3)), ending=KILLED)
    attempt(root, "b", 0, 9000, hang(30, (2,), LINK), cleared(60), hang(8000, (3,), GPU), ending=KILLED)
    attempt(root, "c", 0, 100, hang(30, (0,), GPU), ending=KILLED)
    for number, cause in enumerate((BUG, BUG, BUG, LOADER, None), 1):
        attempt(
            root, "d", number * 100, number * 100 + 50, hang(number * 100 + 40, (0,), cause), number=number
        )
    shutil.copytree(root / "a", tmp_path / "a copy for a ticket")
    return tmp_path


def test_hosts_counts_each_incident_of_a_machine_or_its_network_once(fleet, capsys):
    assert pick(command(capsys, "hosts", fleet, "--json")[0], "host", "incidents", "causes", "runs") == [
        ("node-1", 3, {"link": 2, "gpu_error": 1}, ["a", "b"]),
        ("node-0", 1, {"gpu_error": 1}, ["c"]),
    ]
    assert "link (2), gpu_error (1)" in command(capsys, "hosts", fleet)[0]
    assert command(capsys, "hosts", fleet, "--exclude")[0] == "node-1,node-0\n"
    assert command(capsys, "hosts", fleet, "--exclude", "--min-incidents=2")[0] == "node-1\n"
    assert command(capsys, "hosts", fleet, "--exclude", "--run=d")[0] == "\n"


def test_since_takes_an_age_or_a_date_and_goes_by_each_incidents_own_time(fleet, capsys):
    date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(DAY_AGO_S + 3600))
    for since in ("23h", " 23 Hours ago", "1380min", date):
        assert pick(command(capsys, "runs", fleet, "--json", "--since", since)[0], "run") == [("b",)]
        rows, _ = command(capsys, "hosts", fleet, "--json", "--since", since)
        assert pick(rows, "host", "incidents") == [("node-1", 1)]
    assert "neither an age" in command(capsys, "runs", fleet, "--since", "7", status=2)[1]


def test_a_hosts_name_stays_text_and_out_of_the_exclude_list(tmp_path, capsys):
    writer = attempt(tmp_path, "run", 0, 100, hang(30, (0, 2), GPU), ending=KILLED)
    for path in (writer.attempt / "nodes").iterdir():
        path.write_bytes(path.read_bytes().replace(b"node-1", b"a b,\\u001b[2J"))
    out, err = command(capsys, "hosts", tmp_path, "--exclude")
    assert out == "node-0\n" and "is left out" in err
    assert "a b,\\x1b[2J" in command(capsys, "runs", tmp_path)[0]


def test_a_reports_summary_gives_the_same_answer_as_the_whole_report(fleet, capsys):
    with_them = command(capsys, "runs", fleet, "--json")
    for path in fleet.rglob("nodes/*"):
        assert b'"written_ns"' in path.read_bytes()
        path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())))
    assert command(capsys, "runs", fleet, "--json") == with_them


def test_a_damaged_run_is_named_and_the_others_are_listed(tmp_path, capsys, monkeypatch):
    attempt(tmp_path, "good", 0, 100)
    for path in (attempt(tmp_path, "bad", 0, 100, finished=False).attempt / "nodes").iterdir():
        path.write_bytes(path.read_bytes()[:40])
    monkeypatch.setenv("FR_OTEL_DIR", str(tmp_path))
    rows, err = command(capsys, "runs", "--json")
    assert pick(rows, "run") == [("good",)] and "bad/attempt-1-ab is left out" in err
    assert "No such file" in command(capsys, "runs", tmp_path / "nowhere", status=2)[1]


def test_the_folders_of_a_release_without_causes_are_listed(tmp_path, capsys):
    subprocess.run(["tar", "-xzf", ARCHIVE, "-C", tmp_path], check=True)
    rows, err = command(capsys, "runs", tmp_path, "--json")
    assert not err and pick(rows[:5], "run", "verdict", "cause", "culprits", "hosts") == [
        ("hang", "absent", None, [3], ["node-0"]),
        ("crash", "crashed", None, [2], ["node-0"]),
        ("mismatch", "mismatch", None, [1], ["node-0"]),
        ("straggler", "straggler", None, [3], ["node-0"]),
        ("two-nodes", "absent", None, [2], ["node-1"]),
    ]
    assert command(capsys, "hosts", tmp_path, "--json")[0] == []
