"""How long a rank may say nothing."""

import time

import pytest

from fr_otel.agent.ranks.hello import read_hello
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.config import Settings
from fr_otel.model.snapshot import RankState
from tests.harness.feed import SimulatedHook


class Alive:
    stopped, queued_s = False, 0.0


def reported(every_s=0.6):
    """A rank's tracker, and when it was last heard."""
    hook, now = SimulatedHook(0), time.monotonic()
    (hello, _), *_ = hook.hello()
    tracker = RankTracker(read_hello(hello), Settings(stall_seconds=1), lambda _: None, Alive(), now)
    ((report, _),) = hook.report()
    tracker.receive({**report, "every_s": every_s}, b"", now)
    return tracker, now


@pytest.mark.parametrize(
    ("every_s", "patience_s"), [(0.6, 1.25), (1.2, 2.45), (1e9, 3.0)], ids=["busy", "idle", "absurd"]
)
def test_a_rank_is_silent_once_it_has_missed_two_of_the_heartbeats_that_it_promised(every_s, patience_s):
    tracker, now = reported(every_s)
    assert tracker.observe(now + patience_s - 0.01) is RankState.RUNNING
    assert tracker.observe(now + patience_s + 0.01) is RankState.SILENT


@pytest.mark.parametrize("state", [RankState.SILENT, RankState.STOPPED])
def test_a_rank_does_not_come_back_to_life_because_the_agent_was_held_up(state):
    tracker, now = reported()
    tracker.process.stopped = state is RankState.STOPPED
    assert tracker.observe(now + 5) is state
    tracker.presence.note_hold_up(now + 5, now + 8)
    assert tracker.observe(now + 8) is state


def test_a_stop_is_not_counted_though_the_rank_is_seen_running_before_it_reports():
    tracker, now = reported()
    before_s = tracker.snapshot("host", "agent", now).quiet_s
    tracker.process.stopped = True
    tracker.observe(now + 20)
    tracker.process.stopped = False
    tracker.observe(now + 20.1)
    tracker.receive({"type": "news"}, b"", now + 20.2)
    assert tracker.snapshot("host", "agent", now + 20.2).quiet_s == pytest.approx(before_s, abs=0.01)


def test_an_agent_that_was_held_up_waits_for_the_rank_once():
    tracker, now = reported()
    assert not tracker.is_overdue(now + 1)
    tracker.presence.note_hold_up(now + 1, now + 4)
    assert tracker.observe(now + 4) is RankState.RUNNING and tracker.is_overdue(now + 4)
    tracker.presence.note_hold_up(now + 4, now + 6)
    assert tracker.observe(now + 6) is RankState.SILENT and not tracker.is_overdue(now + 6)
