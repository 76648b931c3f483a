"""The judge's four properties, on random jobs and real agents. benchmarks/simulate.py tries many more."""

from dataclasses import replace

import pytest

from tests.harness.sim import properties
from tests.harness.sim.draw import MISLEADING, Case, draw
from tests.harness.sim.engine import play
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout, Op, Program, Step, Work
from tests.harness.sim.properties import (
    PROPERTIES,
    a_hang_is_told_and_ended,
    a_job_that_moves_is_left_alone,
)

JOBS = {
    properties.more_movement_is_never_worse: 2,
    properties.names_numbers_nodes_and_delays_change_nothing: 7,
    properties.less_evidence_names_no_innocent: 11,
}
DRAWN = [
    (check, seed) for check, events in PROPERTIES.items() for seed in range(JOBS.get(check, len(events)))
]
# In these a long wait ends, and the ranks' reports of that come at different moments.
DRAWN += [(a_job_that_moves_is_left_alone, seed) for seed in (21, 53, 74, 82)]


@pytest.mark.parametrize(("check", "seed"), DRAWN, ids=lambda value: getattr(value, "__name__", value))
def test_a_random_job(check, seed, tmp_path):
    check(draw(seed, PROPERTIES[check]), tmp_path)


IN_THE_WRITER = (("inside", MISLEADING["inside"][0]),)
WAKES = Case("wakes_late", ways=("sleep",), beside=("old_failure",), per_node=1)
# Each of these has once been judged wrongly.
HEALTHY = {
    "it works inside the checkpoint writer": Case("works", ways=("gil",), names=IN_THE_WRITER),
    "it works with a recv posted in an idle group": Case("works", beside=("idle_recv",), names=IN_THE_WRITER),
    "it wakes just before the order, after an old failure": replace(WAKES, seed=3),
    "it wakes just after the order, after an old failure": replace(WAKES, seed=5),
    "one rank is fast in the first evaluation": Case("evaluates", Layout(dp=3), ranks=(0, 1)),
    "it keeps the GIL while its GPU catches up": Case("works", backend="nccl", ways=("gil",), place=1),
}
HUNG = {
    "its excuse is on another node": Case("overstays", Layout(dp=4), ranks=(3,), ways=("sleep",), per_node=2),
    "the others are under `if cfg.lora_rank > 0`": Case("skips", step=0, names=(("flag", "lora_rank"),)),
    "its own error reads like a peer's": Case(
        "raises", names=(("error", "SocketTimeoutError"), ("text", "Timeout on reading data from socket"))
    ),
    "it is beside a monitor": Case("halts", ways=("sleep",), beside=("logger", "monitor")),
    "it does not read": Case("halts", Layout(dp=3), ways=("stop",), per_node=1),
    "only its logger gets no answer": Case("is_cut_off", Layout(dp=3), beside=("logger",), per_node=1),
    "its kernel is stuck under `.item()`": Case("sticks", backend="nccl", beside=("proxy",)),
}


@pytest.mark.parametrize("case", HEALTHY.values(), ids=list(HEALTHY))
def test_a_healthy_job_is_left_alone(case, tmp_path):
    a_job_that_moves_is_left_alone(case, tmp_path)


@pytest.mark.parametrize("case", HUNG.values(), ids=list(HUNG))
def test_a_hung_job_is_told_and_ended(case, tmp_path):
    a_hang_is_told_and_ended(case, tmp_path)


def test_ranks_that_train_on_and_are_read_at_different_moments_are_not_taken_to_wait_for_each_other():
    def main(me):
        for _ in range(150 if me.rank >= 2 else 0):
            yield Step()
            yield Work(0.1 if me.rank == 3 else 0.01)
            yield Op(group="mesh_tp")
        if me.rank in (0, 2):
            yield Op("send" if me.rank else "recv", peer=2 - me.rank)
        yield Work(20 * (me.rank == 1))

    live = Live(play(Program(Layout(tp=2, dp=2), main)), 4, late_s=0.5, stall_seconds=8).run(14)
    assert {(verdict.kind.value, verdict.awaited) for at, verdict in live.shown if at > 10} == {
        ("paused", (2,))
    }
