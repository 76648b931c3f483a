"""A job that becomes slower than it was, as real agents in the simulator tell it."""

import random
import re

import pytest

from fr_otel.model.step_time import OpTime, StepPart, StepTime
from fr_otel.performance.slowdown import StepWatch
from tests.harness.sim.engine import play
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout, Op, Program, Step, Work


def told(
    compute=lambda step, rank: 1.0, gather=lambda step: 0.005, backend="gloo", steps=60, rows=lambda step: 8
):
    """The SLOWER lines of four ranks on two nodes, and whether the gauge is up at the end."""

    def main(me):
        for step in range(steps):
            yield from (Step(), Work(compute(step, me.rank)))
            yield Op("all_gather", shape=(rows(step), 8), transfer_s=gather(step))
            yield Op(shape=(8, 8))

    live = Live(play(Program(Layout(dp=4), main), backend), 2, stall_seconds=10).run(1000)
    gauges = re.findall(r"(?m)^fr_slowed_down.* (\S+)$", "".join(a.exposition() for a in live.agents))
    return [line for line in live.log().splitlines() if "SLOWER" in line], [float(v) > 0 for v in gauges]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"compute": lambda step, _: 1.25 if step >= 20 else 1}, "compute grew most, from 1 s to 1.25 s"),
        (
            {"gather": lambda step: 0.338 if step >= 20 else 0.005},
            r"all_gather on default_pg in main .* 338 ms",
        ),
        # Rank 0 sees only that its wait has grown. Most ranks are slow, so none is a straggler.
        ({"compute": lambda step, rank: 2 if rank and step >= 20 else 1}, "compute grew most"),
        ({"compute": lambda step, _: 2 if step >= 20 else 1, "backend": "nccl"}, "not known what grew"),
    ],
)
def test_a_lasting_rise_is_told_once_with_what_grew(job, words):
    (line,), gauges = told(**job)
    assert re.search(f"^node 0: .*since about step (1[89]|2[0-4]) .*{words}", line) and gauges == [True]


def doubled(step):
    return 16 if step >= 20 else 8


def test_a_larger_batch_is_the_new_norm_and_a_slowdown_after_it_is_told():
    assert told(lambda step, _: doubled(step) / 8, rows=doubled) == ([], [])
    (line,), _ = told(lambda step, _: 3 if step >= 70 else doubled(step) / 8, rows=doubled, steps=110)
    assert "from 2 s to 3 s" in line


def test_a_tensor_that_grows_while_the_compute_does_not_is_told():
    (line,), _ = told(gather=lambda step: 0.338 if step >= 20 else 0.005, rows=doubled)
    assert "all_gather" in line


def test_the_gauge_falls_when_the_pace_is_back():
    lines, gauges = told(lambda step, _: 1.5 if 15 <= step < 50 else 1, steps=75)
    assert (len(lines), gauges) == (1, [False])


def test_a_straggler_is_not_told_twice():
    assert told(lambda step, rank: 1.5 if rank == 3 and step >= 20 else 1) == ([], [])


def slowdowns(seconds, inferred=False, step=lambda number, took_s: StepTime(took_s, 0.0)):
    watch = StepWatch(30)
    for number, took_s in enumerate(seconds):
        watch.add(number, inferred, step(number, took_s))
        if watch.slowdown:
            yield watch.slowdown


@pytest.mark.parametrize("step_s", [0.05, 1, 20])
@pytest.mark.parametrize("seed", range(5))
def test_checkpoints_evaluations_and_noise_are_no_slowdown_and_do_not_hide_one(step_s, seed):
    draw = random.Random(seed)

    def steps(factor):
        for number in range(3000):
            pause_s = 300 * (number % 500 == 499) + 20 * (number % 16 == 15 and number > 1000)
            yield factor * step_s * draw.lognormvariate(0, 0.1) * (3 if draw.random() < 0.05 else 1) + pause_s

    assert not any(slowdowns(steps(1)))
    assert any(slowdowns([*steps(1), *steps(1.25)]))


def test_a_slow_creep_is_told():
    assert any(slowdowns(1 + number / 10_000 for number in range(10_000)))


def test_input_is_named_where_only_some_steps_are_timed_and_the_host_runs_ahead_in_the_others():
    def step(number, took_s):
        return StepTime(0.3) if number % 11 else StepTime(took_s, took_s - 1)

    assert not any(slowdowns([1.0] * 1000, step=step))
    assert next(slowdowns([1.0] * 500 + [1.5] * 500, step=step)).grew == (StepPart.INPUT, 0, 0.5, "", "", "")


@pytest.mark.parametrize(("line", "is_told"), [("train", True), ("evaluate", False)])
def test_without_an_optimizer_another_loop_is_not_compared_with_the_first(line, is_told):
    def step(number, took_s):
        return StepTime(took_s, 0.0, (OpTime("dp", "all_reduce", line if took_s > 1 else "train", 0.01),))

    assert any(slowdowns([1.0] * 200 + [2.0] * 200, True, step)) == is_told
