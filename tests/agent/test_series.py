"""How many series a rank gets."""

import contextlib
import time

import pytest

from fr_otel.agent.failures import Failures
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.loop import Loop
from fr_otel.agent.node import Node
from fr_otel.agent.ranks.hello import read_hello
from fr_otel.config import Settings
from fr_otel.export.metrics.scrape import Collector
from tests.harness.feed import SimulatedHook
from tests.harness.waiting import wait_until


@pytest.mark.parametrize(("groups", "counters", "most"), [(4, 10, 150), (10_000, 10_000, 1000)])
def test_series_are_bounded_and_every_op_and_call_is_still_counted(tmp_path, groups, counters, most):
    hook = SimulatedHook(0, 1, 1, "gloo", groups, [f"counter_{number}" for number in range(counters)])
    (hello, _), *frames = hook.hello()
    for _ in range(10):
        frames += (*hook.issue(1000, 0.001), *hook.dump())
    first, collector = read_hello({**hello, "since_ns": 0}), Collector()
    with contextlib.closing(Loop(Failures())) as loop:
        node = Node(loop, Hosting(Settings(dir=str(tmp_path)), collector=collector), first, time.monotonic())
        tracker = node.join(first, lambda _: None, None)
        for frame in (*frames, *hook.report()):
            node.receive(tracker, *frame)
        node.tick(time.monotonic())
        wait_until(lambda: loop.turn(0.0) or node.leaving.drained, "the evidence")
        node.close()

    samples = [sample for family in collector.collect() for sample in family.samples]
    assert sum("rank" in sample.labels for sample in samples) <= most
    assert sum("rank" not in sample.labels for sample in samples) <= 2000
    assert sum(s.value for s in samples if s.name == "fr_collectives_total") == 10_000
    assert sum(s.value for s in samples if s.name == "fr_wait_counter_calls_total") == counters * 10_000
