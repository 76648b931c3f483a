"""Failures in run folders: from one attempt to the next, and on to the commands."""

import shutil
import time
from dataclasses import replace

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.recurrence import failed_attempt, with_recurrence
from fr_otel.runfolder.last_attempt import learned_limits
from fr_otel.runfolder.layout import AttemptHead, NodeReport, SavedVerdict
from fr_otel.runfolder.writer import RunWriter
from tests.commands.history.past import command, pick
from tests.diagnosis.test_recurrence import crash


def fail(root, run, number, step, host="node-1"):
    """Rank 3 meets an illegal address, and an agent saves that."""
    now_ns, job = time.time_ns(), replace(crash(step), run=run, attempt=f"{number}-ab")
    job = replace(job, ranks=tuple(replace(r, host=host) if r.rank > 1 else r for r in job.ranks))
    writer = RunWriter(str(root), run, AttemptHead(job.attempt, 4, now_ns), "node-0/0", 1e6)
    writer.open(50)
    verdict = with_recurrence(job, diagnose(job), learned_limits(str(writer.attempt), 0).failures, now_ns)
    message = SavedVerdict(now_ns, verdict, ("CRASH",))
    writer.write_node(NodeReport("node-0/0", "node-0", job, now_ns, finished=True))
    writer.write_verdict(message)
    writer.write_outcome(message, failed_attempt(job, verdict, now_ns))


def test_a_host_that_fails_in_two_runs_is_named_counted_twice_and_left_out(tmp_path, capsys):
    root = tmp_path / "runs"
    fail(root, "first run", 1, 50)
    out, err = command(capsys, "should-restart", root, "--run", "first run")
    assert not out and "tried once more" in err and command(capsys, "hosts", root, "--json")[0] == []

    fail(root, "second", 1, 80)
    assert command(capsys, "should-restart", root, "--run=second")[0] == "node-1\n"
    assert pick(command(capsys, "hosts", root, "--json")[0], "host", "causes", "runs") == [
        ("node-1", {"cuda_error": 2}, ["first run", "second"])
    ]
    packed = shutil.make_archive(tmp_path / "ticket", "gztar", root, "second")
    found, _ = command(capsys, "diagnose", packed, "--json", status=1)
    assert (found["domain"], found["evidence"]["history"]["earlier"][0]["run"]) == ("machine", "first run")


def test_a_host_is_cleared_when_the_failure_follows_its_rank_elsewhere(tmp_path, capsys):
    fail(tmp_path, "run", 1, 50)
    fail(tmp_path, "run", 2, 80)
    assert command(capsys, "hosts", tmp_path, "--exclude")[0] == "node-1\n"
    fail(tmp_path, "run", 3, 120, host="spare")
    assert command(capsys, "hosts", tmp_path, "--exclude")[0] == "\n"


def test_an_old_or_damaged_verdict_restarts_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FR_OTEL_RUN", raising=False)
    fail(tmp_path, "run", 1, 50)
    asked = ("should-restart", tmp_path, "--run=run", "--wait=0")
    assert "no verdict" in command(capsys, *asked, "--since=2200-01-01T00:00:00+00:00", status=1)[1]
    next(tmp_path.glob("run/*/failure.json")).write_text('{"failure": 3')
    assert "no verdict" in command(capsys, *asked, status=1)[1]
    assert "give the run's name" in command(capsys, "should-restart", tmp_path, status=2)[1]
