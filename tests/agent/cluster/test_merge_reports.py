"""When the leader diagnoses a job so large that one diagnosis takes seconds."""

from types import SimpleNamespace

import pytest

from fr_otel.agent.cluster.merge_reports import Reach, ReportMerger
from fr_otel.agent.cluster.posts import periods_of
from fr_otel.agent.cluster.publisher import Update
from fr_otel.runfolder.layout import NodeReport
from tests.diagnosis.live import around, idle

TAKES_S = 2.0


class SlowNodeLiveness:
    """It has no other nodes, and a look at them moves its clock."""

    def __init__(self):
        self.now, self.looks, self.beats, self.has_backlog = 1000.0, 0, [], False

    def look(self, *_):
        self.now += TAKES_S
        self.looks += 1
        return [], False

    def read(self, *_):
        pass

    def may_be_behind(self, *_):
        return False


@pytest.fixture
def leader():
    liveness = SlowNodeLiveness()
    merger = ReportMerger(liveness, lambda: liveness.now)

    def merges(waited_s):
        """Whether it looks anew, once the ranks have waited that long. The threshold is 30 s."""
        liveness.now, before = 1000.0 + waited_s, liveness.looks
        update = Update(NodeReport("a", "a", around(idle(2), waited_s), 0), {})
        merger.read(None, update.report.job, 1.0)
        merger.merge(
            update, periods_of(update.report.job, (0.5, 0.1)), Reach(True), leading=True, at_once=False
        )
        return liveness.looks > before

    return SimpleNamespace(liveness=liveness, merges=merges)


def test_none_begins_that_would_still_run_at_the_threshold(leader):
    assert [leader.merges(waited_s) for waited_s in (24, 28.5, 30.4)] == [True, False, True]


def test_unread_reports_come_first_but_not_for_ever(leader):
    assert leader.merges(20)
    leader.liveness.has_backlog = True
    assert [leader.merges(waited_s) for waited_s in (23, 31, 38)] == [False, False, True]


def test_once_the_hang_is_found_it_takes_a_fifth_of_the_time(leader):
    assert [leader.merges(waited_s) for waited_s in (31, 40, 41.5)] == [True, False, True]
