"""What a large job's nodes leave out of their reports changes no verdict."""

import itertools
from dataclasses import replace

import pytest

from fr_otel.agent.cluster import posts
from fr_otel.agent.cluster.reduce import to_its_wait
from fr_otel.diagnosis import waits
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import Job
from tests.harness.crowd import with_marks
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import CHANGES, HALTS, Fault

LAYOUTS = (Layout(dp=8), Layout(4, 1, 4), Layout(2, 3, 4), Layout(2, 2, 4, moe=True))


def reduced(job, whole=()):
    return replace(job, ranks=tuple(rank if rank.rank in whole else to_its_wait(rank) for rank in job.ranks))


def answer(job):
    verdict = diagnose(job)
    return verdict.kind, verdict.culprits, verdict.proof, verdict.activity, verdict.severity


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize("fault", [*HALTS, *CHANGES, "skip", "swap", "network"])
def test_the_verdict_is_the_same(fault, backend, monkeypatch):
    for layout, rank, at in itertools.product(LAYOUTS, (0, 5), (0.4, 0.7)):
        job = Simulated(layout, (Fault(fault, rank, at),), backend).job()
        job = with_marks(job) if backend == "nccl" else job
        expected = answer(job)
        with monkeypatch.context() as patch:
            patch.setattr(waits, "MOST_RANKS_IN_FULL", 0)
            assert answer(reduced(job, whole=(2, 3))) == expected, (layout, rank, at)


def test_only_the_rank_that_does_not_wait_keeps_its_history():
    job = with_marks(Simulated(Layout(2, 3, 4), (Fault("sleep", 5),), "nccl").job())
    small = reduced(job)
    assert small.ranks[5] == job.ranks[5]
    assert 2 * sum(len(rank.records) for rank in small.ranks) < sum(len(rank.records) for rank in job.ranks)


def test_the_leader_holds_a_stack_that_many_nodes_report_only_once():
    job = Simulated(Layout(), (Fault("sleep", 0),)).job()
    stack = tuple(Frame("forward", "model.py", line) for line in range(40))
    packed = [posts.pack(Job((replace(rank, stack=stack),))) for rank in job.ranks]
    stacks = [posts.unpack(data, Job).ranks[0].stack for data in packed]
    assert stacks[0] == stack and all(each is stacks[0] for each in stacks)
