"""When real agents ask about the machine's health, and which answers count, in simulated jobs on NCCL."""

from dataclasses import replace

import pytest

from fr_otel.agent.ranks.nccl_status import _is_starting
from fr_otel.model.health import HealthSignal
from fr_otel.model.record import Record, Stage, Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from tests.harness.sim.engine import Trace
from tests.harness.sim.hook import pid_of
from tests.harness.sim.host import Host
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout, Op, Program, Step, Sync, Work

SILENCE = HealthSignal("ras", "NCCL reports no answer from pid 7 on 10.0.0.2")


def job(sleeps, **settings):
    """Two nodes. `sleeps` has the seconds for which rank 3 keeps the others waiting, by step."""

    def main(me):
        for step in range(100):
            yield Step()
            yield Work(sleeps[step], "sleep") if me.rank == 3 and step in sleeps else Work(1)
            yield Op()
            yield Sync()

    return Live(Trace(Program(Layout(dp=4), main), "nccl"), per_node=2, stall_seconds=10, **settings)


@pytest.fixture
def questions(monkeypatch):
    asked = []
    monkeypatch.setattr(Host, "ras_signals", lambda _, pids, size: asked.append(pids) or (SILENCE,))
    return asked


def test_one_node_asks_ras_once_for_each_stall_that_is_told(questions):
    live = job({3: 7, 6: 25, 12: 1000}).run(20)
    assert not questions and not live.told
    assert SILENCE in live.run(35).agents[0].node.job.ranks[0].health
    assert live.run(45).agents[0].node.job.ranks[0].health == ()
    # The stall that cleared has raised the threshold to 125 s.
    live.run(190)
    assert questions == [[pid_of(0), pid_of(1)]] * 2


@pytest.mark.parametrize(
    ("sleeps", "allowed"), [({0: 1000}, True), ({3: 1000}, False)], ids=["first op", "off"]
)
def test_ras_is_not_asked_before_the_first_op_has_finished_or_when_that_is_turned_off(
    questions, sleeps, allowed
):
    assert job(sleeps, ras=allowed).run(60).told and not questions


def test_a_job_is_starting_while_any_rank_initializes_or_connects():
    running = RankSnapshot(0, RankState.RUNNING, records=(Record("0", "all_reduce", 1),))
    connecting = Record("1", "all_reduce", 1, status=Status.OPEN, stage=Stage.CONNECTING)
    assert not _is_starting(Job((running,)))
    assert _is_starting(Job((running, RankSnapshot(1, RankState.INITIALIZING))))
    assert _is_starting(Job((running, replace(running, rank=1, records=(connecting,)))))


@pytest.mark.parametrize(("xids_at", "counts"), [([5], False), ([88], True), ([5, 88], True)])
def test_an_xid_counts_only_if_the_job_has_not_gone_on_long_after_it(monkeypatch, xids_at, counts):
    def read(host, gpus):
        times = sum(at <= live.clock.now for at in xids_at)
        return (HealthSignal("gpu", f"Xid 94, {times} times", "GPU-3"),) if times and "GPU-3" in gpus else ()

    monkeypatch.setattr(Host, "read", read)
    live = job({90: 1000})
    ranks = live.run(130).agents[1].node.job.ranks
    assert [bool(rank.health) for rank in ranks] == [False, counts]
    assert ("Xid 94" in live.log()) == counts


@pytest.mark.parametrize(
    "signal",
    [
        HealthSignal("gpu", "GPU 3 had 1 uncorrected ECC error in this run", "GPU-3"),
        HealthSignal("network", "InfiniBand port mlx5_0:1 went down once in this run, and is up again"),
    ],
)
def test_an_old_signal_stays_old_when_a_late_driver_has_left_it_out_of_a_reading(monkeypatch, signal):
    def read(host, gpus):
        return () if 50 < live.clock.now < 85 else (signal,)

    monkeypatch.setattr(Host, "read", read)
    live = job({90: 1000})
    assert not any(rank.health for rank in live.run(130).agents[1].node.job.ranks)
    assert "STALL" in live.log() and signal.text not in live.log()
