"""When a leaving rank may go."""

import time

import pytest

from fr_otel.agent.ranks.departures import Departures
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.agent.shutdown import RELEASE_S
from fr_otel.config import Settings


@pytest.fixture
def ranks():
    """Two trackers, their Departures, and what each rank was sent."""
    sent = [[], []]
    trackers = [
        RankTracker(Hello(n, 2, "h", 1, "r", "1"), Settings(), sent[n].append, None, 0) for n in (0, 1)
    ]
    return trackers, Departures(trackers), sent


def leave(tracker, now, **bye):
    tracker.receive({"type": "bye", "reason": "exit", "at_ns": time.time_ns(), **bye}, b"", now)


def test_only_the_last_rank_waits_for_the_final_push_and_not_for_long(ranks):
    trackers, departures, sent = ranks
    for tracker in trackers:
        leave(tracker, 10)
        departures.release(10, flushed=False)
    assert sent == [[{"type": "ack"}], []]
    departures.release(10.1 + RELEASE_S, flushed=False)
    assert sent == [[{"type": "ack"}]] * 2


def test_after_a_failure_the_verdict_waits_briefly_for_the_others_records(ranks):
    trackers, departures, sent = ranks
    leave(trackers[0], 10, exception="ValueError", traceback=[])
    departures.refresh_after_failure(10)
    assert sent[1] == [{"type": "refresh"}, {"type": "stacks"}]
    assert [departures.is_settled(now) for now in (10.1, 10.5)] == [False, True]
