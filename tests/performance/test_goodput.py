"""Simulated jobs with known costs, seen by real agents; and the ledger alone."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fr_otel.export.traces.attempt import launchers_span
from fr_otel.model.goodput import Account, Part
from fr_otel.model.record import Frame
from fr_otel.performance.goodput import MOST_STRETCHES, Ledger, part_of
from tests.commands.history.past import DAY_AGO_S, KILLED, attempt
from tests.harness.sim.engine import play
from tests.harness.sim.hook import Hook
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout, Op, Program, Step, Sync, Work

RANKS = 4


@pytest.fixture(autouse=True)
def ranks_start_with_their_program(monkeypatch):
    monkeypatch.setattr("tests.harness.sim.hook.JOINED_S", 0.0)


def inside(function, file="/job/train.py"):
    return (Frame(function, file, 7),)


def live(extra=lambda rank, step: (), steps=60, step_s=lambda step: 0.5, backend="gloo", **options):
    """Eight seconds of start-up with an op in the middle, and then steps, each followed by `extra`."""

    def main(me):
        yield from (Work(4, "read"), Op("broadcast"), Work(4, "read"))
        for step in range(steps):
            yield from (Step(), Work(step_s(step), "kernel"), Op(), Sync())
            yield from extra(me.rank, step)
        yield Step()

    return Live(play(Program(Layout(dp=RANKS), main), backend=backend), per_node=2, **options)


def counted(agent):
    """The seconds of each part, from /metrics."""
    families = text_string_to_metric_families(agent.exposition())
    samples = (sample for family in families for sample in family.samples)
    return {one.labels["part"]: one.value / RANKS for one in samples if one.name == "fr_gpu_seconds_total"}


def assert_parts(seen, **truth):
    """Each is within a tenth of the truth or 2% of the run."""
    wall_s = sum(truth.values())
    assert seen == {part: pytest.approx(truth.get(part, 0), rel=0.1, abs=wall_s / 50) for part in seen}
    assert truth.keys() <= seen.keys() and sum(seen.values()) == pytest.approx(wall_s, abs=0.7)


def eventful(rank, step):
    if rank == 0 and step % 20 == 10:
        yield Work(3, "write", inside("save_checkpoint"))
    if step == 25:
        for _ in range(20):
            yield from (Work(0.3, inside=inside("evaluate")), Op(inside=inside("evaluate")))
    if (rank, step) == (3, 35):
        yield Work(7, "upload")
    if (rank, step) == (1, 40):
        yield Work(5, "sleep", declared_s=60)
    if (rank, step) == (2, 45):
        yield Work(25, "sleep")
    if step == 55:
        yield Work(6, "compute", inside("tidy_up"))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_each_part_is_as_long_as_the_program_made_it_and_no_counter_falls(backend):
    job = live(eventful, backend=backend, stall_seconds=15, late_s=0.1)
    readings = [counted(job.run(until_s).agents[0]) for until_s in range(6, 110, 6)]
    assert_parts(readings[-1], startup=8, steps=30, checkpoint=9, evaluation=6, wait=12, hang=25, other=6)
    for earlier, later in pairwise(readings):
        assert all(later[part] >= earlier[part] for part in earlier)
    assert counted(job.agents[1]) == {}


def test_a_hang_is_counted_while_it_lasts():
    job = live(lambda rank, step: [Work(math.inf, "sleep")] * ((rank, step) == (2, 19)), stall_seconds=10)
    assert_parts(counted(job.run(80).agents[0]), startup=8, steps=10, hang=62)


@pytest.mark.parametrize(
    "step_s",
    [
        lambda step: random.Random(step).uniform(0.3, 1.2),
        lambda step: 0.25 if step < 30 else 1.0,
        lambda step: 4.0 if step < 10 else 0.05,
    ],
)
def test_steps_that_vary_are_still_steps(step_s):
    seen = counted(live(step_s=step_s).run(90).agents[0])
    assert_parts(seen, startup=8, steps=sum(map(step_s, range(60))))


def test_a_job_that_shows_no_step_has_its_time_in_other():
    def main(me):
        yield Work(5, "read")
        for _ in range(40):
            yield from (Op(), Work(0.5))

    job = Live(play(Program(Layout(dp=RANKS), main), backend="gloo"))
    assert_parts(counted(job.run(40).agents[0]), startup=5, other=20)


@pytest.mark.parametrize(
    ("ending", "is_counted", "truth"),
    [
        (KILLED, False, {"steps": 20, "repeated": 10, "gap": 40}),
        (KILLED, True, {"steps": 30, "gap": 40}),
        (None, False, {"steps": 30}),
    ],
)
def test_an_attempt_counts_the_gap_and_the_steps_that_the_last_had_made(
    ending, is_counted, truth, tmp_path, monkeypatch
):
    state = Hook._state
    monkeypatch.setattr(Hook, "_state", lambda *args: state(*args) | {"step_is_counted": is_counted})
    job = live()
    agent = job.agents[0]
    agent._settings = replace(job.settings, dir=str(tmp_path))
    ended_s = agent.now_ns() / 1e9 - DAY_AGO_S - 40
    account = Account(0, first_step=0, last_step=20, went_wrong=bool(ending))
    attempt(tmp_path, "sim", ended_s - 100, ended_s, ending=ending, account=account)
    assert_parts(counted(job.run(60).agents[0]), startup=8, **truth)


@pytest.mark.parametrize("seed", range(4))
def test_the_parts_add_up_to_the_wall_clock_whatever_is_seen_in_whatever_order(seed):
    draw, ledger, now = random.Random(seed), Ledger(0.0), 0.0
    for step in range(3000):
        now += draw.choice((0.01, 0.5, 0.5, 0.5, 9.0))
        late, event = now - draw.uniform(0, 1), draw.random()
        if event < 0.6:
            ledger.begin_step(step, late)
        elif event < 0.9:
            ledger.see(draw.choice((None, None, Part.CHECKPOINT, Part.WAIT)), late)
        elif event < 0.95:
            ledger.see_wait(draw.uniform(0, 20), now)
        else:
            ledger.hang(now - draw.uniform(0, 20), now)
        assert sum(ledger.seconds_at(now).values()) == pytest.approx(now, abs=0.01)
    assert len(ledger.stretches) <= MOST_STRETCHES
    assert all(one.until == pytest.approx(after.since, abs=1e-4) for one, after in pairwise(ledger.stretches))


@pytest.mark.parametrize(
    ("stack", "declared", "part"),
    [
        (inside("save", "/env/torch/serialization.py"), None, Part.CHECKPOINT),
        (inside("save", "/env/torch/distributed/checkpoint/state_dict_saver.py"), None, Part.CHECKPOINT),
        (inside("checkpoint", "/env/torch/utils/checkpoint.py"), None, None),
        (inside("load", "/env/torch/serialization.py"), None, None),
        (inside("forward") + inside("validate"), "slow", Part.EVALUATION),
        ((), "Saving a checkpoint", Part.CHECKPOINT),
        ((), "run_eval", Part.EVALUATION),
        ((), "retrieval", Part.WAIT),
    ],
)
def test_a_stack_or_a_declared_reason_names_the_part(stack, declared, part):
    assert part_of(stack, declared) is part


def test_only_a_valid_traceparent_is_linked():
    valid = f"00-{'ab' * 16}-{'cd' * 8}-01"
    for text in (valid, f" {valid.upper()}\n"):
        assert launchers_span(text) == ((int("ab" * 16, 16), int("cd" * 8, 16)),)
    for text in ("", "junk", valid[:-3], valid.replace("ab", "00"), f"ff{valid[2:]}"):
        assert launchers_span(text) == ()
