"""An agent that is slow, as on a crowded host, does not take its job for a suspended one."""

import contextlib
import math
import time

from fr_otel.agent import node
from fr_otel.agent.failures import Failures
from fr_otel.agent.loop import Loop
from tests.harness.sim.engine import play
from tests.harness.sim.live import Live
from tests.harness.sim.program import Layout
from tests.harness.sim.training import Fault, training


def test_a_wait_counts_in_full_though_ticks_are_late_and_reports_are_read_after_them(monkeypatch):
    monkeypatch.setattr(node, "CALM_TICK_S", 4.0)
    monkeypatch.setattr(node, "ALERT_TICK_S", 4.0)
    trace = play(training(Layout(dp=2, steps=10), Fault("sleep", rank=1, at=0.5, seconds=math.inf)))
    live = Live(trace, stall_seconds=10)
    (agent,) = live.agents
    tick, receive, unread = agent.tick, agent.receive, []

    def tick_and_then_read():
        tick()
        while unread:
            receive(*unread.pop(0))

    agent.tick, agent.receive = tick_and_then_read, lambda *frame: unread.append(frame)
    live.run(until_s=80)
    _, verdict = live.shown[-1]
    assert verdict.culprits == (1,) and verdict.waited_s > 50


def test_a_loop_that_is_kept_from_its_turns_is_not_suspended():
    with contextlib.closing(Loop(Failures())) as loop:
        since = time.monotonic()
        time.sleep(3.2)  # The length of the hold-up is the input here.
        assert loop.suspensions(since, time.monotonic()) == []
