"""Folders, ports, scrapers and clocks that misbehave."""

import contextlib
import errno
import re
import signal
import socket
from urllib.parse import urlsplit

import pytest

from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE, alarm_of, read_verdicts
from tests.safety.plain import assert_unharmed

NAMED = r"rank 1 \(.*\) is alive but never entered"


def hang(job):
    job.wait_for("rank 1 is training")
    job.tell("hang")
    job.wait_for(NAMED)


@pytest.mark.extended
@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, 0], ids=["full", "read-only", "hanging"])
def test_without_an_evidence_folder_the_rank_is_still_named(nursery, without_us, number):
    job = nursery.prepare({"FAILS_WITH": number})
    job.env["FAILING_FOLDER"] = str(job.dir)
    hang(nursery.start(job=job))
    job.until(lambda: job.metric("fr_export_failures_total", signal="evidence"), "a counted failure")

    assert_unharmed(job.finish(), without_us())
    assert job.output.count("cannot write evidence") == 1


def test_a_temporary_path_too_long_for_a_socket_and_a_port_that_is_taken(nursery, without_us, tmp_path):
    (deep := tmp_path / ("x" * 120)).mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = nursery.start(env={"TMPDIR": deep, "OTEL_EXPORTER_PROMETHEUS_PORT": taken.getsockname()[1]})
        job.until(lambda: job.metric("fr_collectives_total"), "metrics")
    assert "is taken" in job.output
    assert_unharmed(job.finish(), without_us())


@pytest.mark.extended
def test_scrapers_that_stall_shut_nobody_out(nursery, without_us):
    job = nursery.start()
    where = urlsplit(job.metrics_urls[0])
    with contextlib.ExitStack() as stack:
        for _ in range(60):
            stack.enter_context(socket.create_connection((where.hostname, where.port))).sendall(b"GET /met")
        hang(job)
        assert job.metrics().total("fr_collective_pending_seconds", rank=0) >= STALL_SECONDS
        assert_unharmed(job.finish(), without_us())


@pytest.mark.extended
@pytest.mark.parametrize("seconds", [3600, -3600])
def test_a_step_of_the_wall_clock_is_no_stall_and_hides_none(nursery, without_us, receiver, seconds):
    job = nursery.start(env={**receiver.env, "CLOCK_OFF_BY": seconds, "CLOCK_STEPS_AT": "step"})
    job.until(lambda: receiver.spans, "spans")
    job.tell("step")
    before = receiver.spans[0].start_ns
    job.until(lambda: sum(abs(s.start_ns - before) > 3000e9 for s in receiver.spans) > 300, "later spans")
    assert not re.search(HEADLINE, job.output), job.output
    assert max(span.seconds for span in receiver.spans if span.parent_id) < 600

    hang(job)
    assert int(job.wait_for(r"no progress for (\d+) s")[1]) < 600
    assert_unharmed(job.finish(), without_us())


@pytest.mark.extended
def test_nodes_whose_clocks_differ_give_one_right_verdict(nursery, without_us):
    clocks = {0: {"CLOCK_OFF_BY": -500}, 1: {"CLOCK_OFF_BY": 7200}}
    job = nursery.start(env={"FR_OTEL_INIT_SECONDS": 120}, nodes=2, node_env=clocks)
    hang(job)
    assert_unharmed(job.finish(), without_us())
    # One on the leader's node, and one on the culprit's.
    assert re.findall(HEADLINE, job.output) == ["STALL"] * 2


@pytest.mark.extended
def test_evidence_that_met_a_full_disk_or_was_removed_is_written_again(nursery):
    job = nursery.prepare({"FAILS_WITH": errno.ENOSPC})
    job.env["FAILING_FOLDER"] = str(job.dir)
    hang(nursery.start(job=job))
    lost = job.metric("fr_export_failures_total", signal="evidence")
    job.until(lambda: job.metric("fr_export_failures_total", signal="evidence") > lost + 1, "more failures")
    job.tell("freed")

    def is_whole():
        kept = ("verdicts/*", "incident.json.gz", "history/*", "dumps/gloo/rank_1")
        return all(any(job.dir.glob(f"*/*/{pattern}")) for pattern in kept)

    job.until(is_whole, "the evidence")
    assert alarm_of(job).culprits == (1,) and "saved in" not in job.output
    job.dir.rename(job.folder / "removed")
    job.until(is_whole, "the evidence again")


def test_a_log_that_nobody_reads_blocks_the_rank_that_prints_but_not_the_agent(nursery):
    job = nursery.start("chatty")
    job.wait_for("rank 1 is training")
    assert job.metrics_urls
    (reader,) = job.launchers
    reader.send_signal(signal.SIGSTOP)
    job.tell("chat")

    assert alarm_of(job).culprits == (0,)
    assert job.until(lambda: read_verdicts(job.dir), "the message in the folder")
    job.until(lambda: job.metric("fr_verdict_culprit", rank=0), "the metric")
    reader.send_signal(signal.SIGCONT)
    job.wait_for(r"rank 0 \(.*\) is alive but never entered")
