"""Ranks that pair different calls while nothing hangs, and jobs whose ranks use different lines by design."""

import random

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.record import Frame, Record
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.recorder.line_samples import LineSampler
from fr_otel.sampling import is_sampled
from tests.harness.sim.engine import play
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout, Op, Program, Work

RATE = 60


def job_of(lines_of, size, ops, on_nccl=False):
    """`lines_of(rank, step)` gives a step's lines. On NCCL only sampled ops have theirs."""
    ranks = []
    for rank in range(size):
        lines = [line for step in range(ops // 2) for line in lines_of(rank, step)]
        sampler = LineSampler()
        sampler.add(
            # The nodes' clocks differ, and so do the moments of their reports.
            Record("0", "all_reduce", seq, start_ns=int((seq / RATE + 1.3 * rank) * 1e9), site=site)
            for seq, line in enumerate(lines[: ops - RATE * (rank % 2)], 1)
            if not on_nccl or is_sampled(seq)
            for site in [Frame("main", f"/node-{rank}/train.py", line)]
        )
        ranks.append(RankSnapshot(rank, RankState.RUNNING, quiet_s=0.0, samples=sampler.samples))
    return Job(tuple(ranks), size)


def skips(rank, step):
    return [11, 12] if (rank, step) == (1, 500) else [10, 11, 12]


@pytest.mark.parametrize(
    ("size", "on_nccl", "ranks"), [(4, False, [1]), (2, False, [1]), (4, True, [1]), (2, True, [])]
)
def test_a_skipped_op_of_the_same_size_is_seen_within_15_s_and_ever_after(size, on_nccl, ranks):
    assert diagnose(job_of(skips, size, 1500, on_nccl)).out_of_step is None
    for ops in (1500 + 15 * RATE, 6000):
        job = job_of(skips, size, ops, on_nccl)
        verdict = diagnose(job)
        shown = as_json(job, verdict)
        assert (shown["verdict"], shown["out_of_step"]["ranks"], verdict.abort_in_s) == (
            "healthy",
            ranks,
            None,
        )
        assert len({side["site"]["line"] for side in shown["out_of_step"]["sides"]}) == 2
        assert shown["message"].startswith("DESYNC")


BY_DESIGN = {
    "a rooted broadcast": lambda rank, step: [10, 20 if rank == 0 else 22],
    "a root that rotates": lambda rank, step: [10, 20 if rank == step % 4 else 22],
    "a root that changes for good": lambda rank, step: [10, 20 if rank == (step > 300) else 22],
    "stages": lambda rank, step: [10 + rank, 20 + rank],
    "a dummy input at random": lambda rank, step: [10, 20 + (random.Random(7 * step + rank).random() < 0.3)],
    "a dummy input for good": lambda rank, step: [10, 21 if step < 9 or (rank == 1 and step > 400) else 20],
    "a rank that has joined": lambda rank, step: [30, 30] if rank == 1 and step > 400 else [10, 11],
}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", BY_DESIGN)
def test_ranks_that_use_different_lines_by_design_are_in_step(name, size):
    assert [diagnose(job_of(BY_DESIGN[name], size, ops)).out_of_step for ops in (200, 900, 3000)] == [
        None
    ] * 3


def test_it_is_told_once_across_nodes_and_never_ends_the_job():
    def main(me):
        for step in range(400):
            yield Work(0.1)
            if (me.rank, step) != (2, 30):
                yield Op("all_reduce")
            yield Op("all_reduce")

    trace = play(Program(Layout(dp=4), main), backend="gloo")
    live = Live(trace, per_node=2, stall_seconds=4, abort_seconds=4).run(until_s=25)
    (told,) = live.told
    text = "\n".join(told.lines)
    assert told.word == "DESYNC" and "rank 2 (node-1" in text and "at op #61" in text, text
    assert text.count("(test_out_of_step.py:") == 2 and live.killed_at is None
    assert all(agent.shown[-1][1].out_of_step.ranks == (2,) for agent in live.agents)


@pytest.mark.extended
def test_a_real_job_on_two_nodes_is_told_and_runs_on(launch):
    code = """
        dist.init_process_group("gloo")
        for step in range(100_000):
            time.sleep(0.03)
            if (rank, step) != (1, 50):
                dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.ones(1))
    """
    job = launch(script="script.py", args=[code], ranks=2, nodes=2)
    job.wait_for(r"fr-otel: DESYNC(.*\n){3}.*job.py")
    assert "is out of step on default_pg [0, 1], since leaving its usual order at op #101" in job.output
    assert "culprit    rank 1 (" in job.output and all(one.poll() is None for one in job.launchers)
