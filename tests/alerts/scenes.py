"""What can happen to a job of four ranks on two nodes, as real agents in the simulator see it.

Each job runs well until `ONSET_S`. A recording takes a second or two, so all test processes share them.
"""

import fcntl
import os
import pickle
import zlib
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest

from tests.harness.delivery import record
from tests.harness.sim.engine import End, play
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout, Op, Program, Step, Sync, Work
from tests.harness.sim.training import IN_THE_FAULT, Fault, training

ONSET_S, STALL_S, PAUSE_S, END_S = 40, 30, 120, 240
STEP_S = 2
PLACE = IN_THE_FAULT[0].short

# Of alerts.yml.
HUNG = "TrainingJobHung"
WAITING = "TrainingJobWaiting"
CRASHED = "TrainingJobCrashed"
MACHINE = "TrainingMachineFault"
LOOPING = "TrainingJobCrashLooping"
SLOW = "TrainingJobSlow"
OUT_OF_STEP = "TrainingJobOutOfStep"
SLOWED_DOWN = "TrainingJobSlowedDown"
SILENT = "TrainingJobSilent"


def _job(deed=lambda me: (), steps=END_S, backend="gloo", late=None, **how):
    """`deed(me)` yields what a rank does at the onset. The rank `late` computes for longer in each step."""

    def main(me):
        for step in range(steps):
            yield from (Sync(), Step(), Work(STEP_S * (1.3 if me.rank == late else 1), "kernel"))
            if step == ONSET_S // STEP_S:
                yield from deed(me)
            yield Op()

    return play(Program(Layout(dp=4), main), backend, **how)


def _does(ranks, *work):
    return lambda me: work if me.rank in ranks else ()


def _sleeps(*ranks, seconds=float("inf")):
    return _does(ranks, Work(seconds, "sleep", IN_THE_FAULT))


def _raises(error):
    def deed(me):
        if me.rank == 2:
            yield Work(0.1, inside=IN_THE_FAULT)
            raise error

    return deed


def _ended(trace, at_s, ranks=range(4), signal="SIGTERM"):
    for rank in ranks:
        trace.ranks[rank].end = End(at_s, signal=signal)
    return trace


def _dies_of_a_mismatch():
    """gloo aborts the rank that receives a wrong size, and its launcher ends the others."""
    trace = _job(_does([2], Op(shape=(7,))))
    return _ended(_ended(trace, ONSET_S + 2.5, [1], "SIGABRT"), ONSET_S + 3, [0, 2, 3])


def _slips():
    """Rank 2 leaves out one of three ops of the same size. The job is cancelled before any rank ends."""

    def main(me):
        for step in range(END_S):
            yield Work(0.5)
            if (me.rank, step) != (2, 20):
                yield Op()
            yield Op()
            yield Op()

    return _ended(play(Program(Layout(dp=4), main)), ONSET_S + 25)


def _slows_down():
    def main(me):
        for step in range(END_S):
            yield from (Step(), Work(1.25 if step >= ONSET_S else 1), Op())

    return play(Program(Layout(dp=4), main), "gloo")


_XID = RuntimeError("CUDA error: uncorrectable ECC error encountered")
_TRACES = {
    "healthy": _job,
    "ended": lambda: _job(steps=ONSET_S // STEP_S),
    "cancelled": lambda: _ended(_job(), ONSET_S + 1),
    "declared": lambda: _job(_does([0], Work(1000, "sleep", IN_THE_FAULT, declared_s=2000))),
    "works": lambda: _job(_does([2], Work(140, "compute", IN_THE_FAULT))),
    "hang": lambda: _job(_sleeps(2)),
    "stopped": lambda: _ended(_job(_does([1], Work(how="stop"))), 190),
    "clears": lambda: _job(_sleeps(2, seconds=100), steps=40),
    "hung_then_killed": lambda: _ended(_job(_sleeps(1, 2)), 78),
    "mismatch": lambda: _job(_does([1], Op("broadcast")), backend="nccl"),
    "network": lambda: play(training(Layout(steps=100), Fault("network", 0, at=0.19), step_s=STEP_S), "nccl"),
    "dies_of_a_mismatch": _dies_of_a_mismatch,
    "crash": lambda: _job(_raises(ValueError("bad batch")), launcher_s=2),
    "gpu_error": lambda: _job(_raises(_XID), backend="nccl", launcher_s=2),
    "slowed_down": _slows_down,
    "slow": lambda: _job(late=3),
    "slips": _slips,
    "all_killed": _job,
    "pod_killed": lambda: _ended(_job(_sleeps(2, 3), backend="nccl"), ONSET_S + 6, [0, 1]),
    "node_lost": lambda: _job(_sleeps(2, 3), backend="nccl"),
    "apart": lambda: _job(_sleeps(2, 3)),
}
_LOST = {
    "all_killed": {0: ONSET_S, 1: ONSET_S},
    "pod_killed": {1: ONSET_S + 5},
    "node_lost": {1: ONSET_S + 5},
}


def play_scene(name):
    # An attempt begins at its time 0, so that it follows the one before and does not overlap it.
    with mock.patch("tests.harness.sim.hook.JOINED_S", 0.0):
        live = Live(_TRACES[name](), 2, stall_seconds=STALL_S, pause_seconds=PAUSE_S, store=name != "apart")
        return record(live, END_S, _LOST.get(name))


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """`scene(name)` is its Recording, as the run `run` or else `name`. Each run has its own attempt's id."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    @cache
    def recorded(name):
        with open(folder / f"scene-{name}", "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not file.seek(0, os.SEEK_END):
                pickle.dump(play_scene(name), file)
            file.seek(0)
            return pickle.load(file)

    def named(name, run=None):
        run = run or name
        return replace(recorded(name), run=run, attempt=f"0-{zlib.crc32(run.encode()):08x}")

    return named
