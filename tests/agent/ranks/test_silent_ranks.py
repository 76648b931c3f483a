"""A rank that holds the GIL on NCCL is read by its status alone."""

import json
import time

import pytest

from fr_otel.agent.ranks.hello import read_hello
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.config import Settings
from fr_otel.model.record import Status
from tests.harness.feed import SimulatedHook


class Alive:
    stopped, queued_s = False, 0.0


def after_status(statuses):
    """The rank had finished ops 1 to 4 and had #5 open when its hook was last heard, 10 s ago."""
    hook, now = SimulatedHook(0, groups=1), time.monotonic()
    (hello, _), _, news = hook.hello()
    tracker = RankTracker(read_hello({**hello, "since_ns": 0}), Settings(), lambda _: None, Alive(), now)
    frames = [news, *hook.issue(4, 0.1), *hook.issue(1, 0.1, done=False)]
    ((about, blob),) = hook.dump()
    for message, data in [*frames, ({**about, "server_request": "status"}, blob), *hook.report()]:
        tracker.receive(message, data, now)
    tracker.observe(now + 10)
    keys = ("last_enqueued_collective", "last_completed_collective")
    status = {pg_id: dict(zip(keys, map(str, pair), strict=True)) for pg_id, pair in statuses.items()}
    tracker.take_from_server(
        "nccl", json.dumps({"version": "2.10", "pg_status": status}).encode(), now + 10, 0
    )
    tracker.collect(now + 10)
    rank = tracker.snapshot("host", "agent", now + 10)
    unfinished = [record.seq for record in rank.records if record.status is Status.OPEN]
    return rank.records_current, rank.groups[0].entered, unfinished


@pytest.mark.parametrize(
    ("status", "found"),
    [((5, 4), (5, [5])), ((5, 5), (5, [])), ((9, 9), (9, [])), ((9, 7), (9, [9]))],
    ids=["still in it", "finished it", "went on", "waits in a later one"],
)
def test_the_status_brings_the_records_up_to_date(status, found):
    assert after_status({"0": status}) == (True, *found)


@pytest.mark.parametrize("statuses", [{"0": (5, 5), "7": (1, 0)}, {"0": (2, 2)}], ids=["new group", "sends"])
def test_a_status_that_cannot_be_placed_vouches_for_nothing(statuses):
    assert after_status(statuses)[0] is False
