"""When the leader diagnoses a job so large that one diagnosis takes seconds."""

from types import SimpleNamespace

import pytest

from fr_otel.agent.cluster import merge_reports as survey
from fr_otel.agent.cluster.publisher import Update
from fr_otel.runfolder.layout import NodeReport
from tests.diagnosis.live import around, idle

TAKES_S = 2.0


class SlowRoster:
    """It has no other nodes, and a look at them moves its clock."""

    def __init__(self):
        self.now, self.looks, self.beats, self.has_backlog = 1000.0, 0, [], False

    def look(self, *_):
        self.now += TAKES_S
        self.looks += 1
        return [], False

    def may_be_behind(self, *_):
        return False


@pytest.fixture
def leader(monkeypatch):
    roster = SlowRoster()
    monkeypatch.setattr(survey, "time", SimpleNamespace(monotonic=lambda: roster.now))
    surveyor = survey.Surveyor(roster)

    def surveys(waited_s):
        """Whether it looks anew, once the ranks have waited that long. The threshold is 30 s."""
        roster.now, before = 1000.0 + waited_s, roster.looks
        update = Update(NodeReport("a", "a", around(idle(2), waited_s), 0), {})
        surveyor.survey(update, None, (), leading=True, reaches_all=True, at_once=False)
        return roster.looks > before

    return SimpleNamespace(roster=roster, surveys=surveys)


def test_none_begins_that_would_still_run_at_the_threshold(leader):
    assert [leader.surveys(waited_s) for waited_s in (24, 28.5, 30.1)] == [True, False, True]


def test_unread_reports_come_first_but_not_for_ever(leader):
    assert leader.surveys(20)
    leader.roster.has_backlog = True
    assert [leader.surveys(waited_s) for waited_s in (23, 31, 38)] == [False, False, True]


def test_once_the_hang_is_found_it_takes_a_fifth_of_the_time(leader):
    assert [leader.surveys(waited_s) for waited_s in (31, 40, 41.5)] == [True, False, True]
