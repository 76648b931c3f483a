"""When a verdict is told."""

from fr_otel.agent.incident.debounce import News, NewsFilter
from fr_otel.model.verdict import Verdict, VerdictKind
from tests.diagnosis.live import idle, job

JOB = job(idle(0), idle(1))
HEALTHY = Verdict(VerdictKind.HEALTHY)


def absent(rank):
    return Verdict(VerdictKind.ABSENT, culprits=(rank,))


def told(*verdicts):
    """The time of each message, for verdicts that come half a second apart."""
    news = NewsFilter()
    found = {
        n / 2: news.consider(JOB, verdict, 100 + n / 2, last=False) for n, verdict in enumerate(verdicts)
    }
    return {at: kind for at, kind in found.items() if kind}


def test_a_steady_stall_is_told_once_and_so_is_its_end():
    assert told(*[absent(1)] * 6, *[HEALTHY] * 6) == {1.0: News.INCIDENT, 4.0: News.CLEARED}


def test_a_glimpse_is_not_told():
    assert told(HEALTHY, absent(1), absent(1), HEALTHY, HEALTHY) == {}


def test_a_verdict_that_keeps_changing_is_still_told():
    assert told(*[absent(0), absent(1)] * 5) == {2.0: News.INCIDENT}
