"""Restarts, cancels, failed scrapes, slow scrapes and clocks that differ."""

from dataclasses import replace

import pytest

from tests.alerts.matrix import BLOCKING, CRASHED, DDP, DDP_NCCL, SPREAD, STUCK, THREE_D
from tests.harness import stories as s
from tests.harness.replay import Pushed, Scraped, alerts_by_run, named

END_S = 220
ONSET_S = s.ONSET_S
HUNG = {(BLOCKING, 3), (STUCK, None)}
STRAGGLER = "TrainingStraggler"


def _ways(name, stories, expected, last_s=END_S, ways=None):
    """Rows of (run, deliveries, every alert that fires, when the last must be over)."""
    for way, transports in (ways or {"scraped": [Scraped(15)], "pushed": [Pushed()]}).items():
        run = f"{name}-{way}"
        yield (
            run,
            [(replace(story, run=run), one) for story in stories for one in transports],
            expected,
            last_s,
        )


def _only(name, story, expected, *transports):
    return _ways(name, [story], expected, ways={"": transports})


ROWS = [
    *_ways("restarts_at_once", [s.crash(DDP, 2), s.next_attempt(DDP, ONSET_S + 8)], set()),
    *_ways("restarts_late", [s.crash(DDP, 2), s.next_attempt(DDP, 120)], {(CRASHED, 2)}, 140),
    *_ways("restarts_after_a_hang", [s.times_out(s.sleep(DDP, 3), 80), s.next_attempt(DDP, 130)], HUNG, 150),
    *_ways("restarts_unseen", [s.killed_with_agents(s.healthy(DDP), 40), s.next_attempt(DDP, 70)], set()),
    *_ways("cancelled_in_a_hang", [s.cancelled(s.sleep(DDP, 3), 120)], HUNG, 140),
    *_ways("cancelled_before_the_threshold", [s.cancelled(s.sleep(DDP, 3), 65)], set()),
    *_ways("hang_clears", [s.sleep(SPREAD, 3, until_s=120)], HUNG, 140),
    *_ways("straggler", [s.straggling(THREE_D, 5)], {(STRAGGLER, 5)}),
    *_ways("even_pace", [s.straggling(SPREAD, 1, share=0.0)], set()),
    *_only("straggler_twice_delivered", s.straggling(SPREAD, 2), {(STRAGGLER, 2)}, Scraped(15), Pushed()),
    *_only("hang_twice_delivered", s.sleep(SPREAD, 3), HUNG, Scraped(15), Pushed()),
    *_only("end_twice_delivered", s.clean_end(DDP), set(), Scraped(15), Pushed()),
    *_only("crash_twice_delivered", s.crash(DDP, 2), {(CRASHED, 2)}, Scraped(15), Pushed()),
    *_only("hang_scraped_each_minute", s.sleep(SPREAD, 3), HUNG, Scraped(60)),
    *_only("end_scraped_each_minute", s.clean_end(DDP), set(), Scraped(60)),
    *_only("a_scrape_fails", s.healthy(DDP), set(), Scraped(15, frozenset({("node-1", 60)}))),
    *_only("a_scrape_fails_in_a_hang", s.sleep(SPREAD, 3), HUNG, Scraped(15, frozenset({("node-2", 120)}))),
    *_only("a_clock_is_ahead", s.healthy(DDP_NCCL), set(), Pushed(ahead_s={"node-1": 20})),
    *_only("a_clock_is_ahead_in_a_hang", s.sleep(SPREAD, 3), HUNG, Pushed(ahead_s={"node-2": 60})),
]


@pytest.fixture(scope="module")
def fired(tmp_path_factory):
    deliveries = [delivery for _, own, _, _ in ROWS for delivery in own]
    return alerts_by_run(tmp_path_factory.mktemp("replay"), deliveries, END_S)


@pytest.mark.parametrize(("run", "expected", "last_s"), [pytest.param(r[0], *r[2:], id=r[0]) for r in ROWS])
def test_what_fires_fires_once_and_ends_with_its_cause(fired, run, expected, last_s):
    assert sorted(map(named, fired[run]), key=str) == sorted(expected, key=str)
    for alert in fired[run]:
        assert alert.unbroken
        assert alert.last_s == END_S if last_s == END_S else alert.last_s <= last_s
