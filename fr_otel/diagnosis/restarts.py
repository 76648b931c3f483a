"""Decides from a run's failures whether another attempt is worth making, and without which hosts. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from fr_otel.diagnosis.recurrence import is_same_step
from fr_otel.model.recurrence import FailedAttempt, Outcome, Pattern
from fr_otel.model.verdict import Domain

HOSTS_DOMAINS = (Domain.MACHINE.value, Domain.NETWORK.value)
_MOST_WITHOUT_PROGRESS = 2
# An attempt that fails this long after the last failure has a fresh start.
_FRESH_START_NS = 86400 * 10**9


class Decision(NamedTuple):
    restart: bool
    # It follows "Restarting: " or "Not restarting: ".
    reason: str
    # The hosts to leave out.
    hosts: tuple[str, ...] = ()


def decide(outcomes: Sequence[Outcome]) -> Decision:
    """Returns the decision after the last of a run's failures, which are given with the oldest first."""
    decision = Decision(False, "fr-otel has no verdict on this attempt")
    series: list[FailedAttempt] = []
    for outcome in outcomes:
        # An attempt that follows a decision to stop was started by somebody, who may have mended the job.
        if not decision.restart or outcome.failure.time_ns - series[-1].time_ns > _FRESH_START_NS:
            series = []
        series.append(outcome.failure)
        recurrence = outcome.recurrence
        decision = _after(series, is_suspect=bool(recurrence and recurrence.pattern is Pattern.SUSPECT))
    return decision


def _after(series: list[FailedAttempt], is_suspect: bool) -> Decision:
    last = series[-1]
    about = f"the cause is {last.cause}, and its domain is {last.domain}"
    if last.domain in (Domain.CODE.value, Domain.DATA.value):
        return Decision(False, f"{about}, so another attempt would fail too")
    naming = [one for one in series if one.domain in HOSTS_DOMAINS and one.hosts]
    # The attempts that it took to find the first bad host are not held against the job.
    since = series.index(naming[0]) if naming else 0
    counted = range(since + 1, len(series))[-_MOST_WITHOUT_PROGRESS:]
    if len(counted) == _MOST_WITHOUT_PROGRESS and not any(_got_further(series[: n + 1]) for n in counted):
        return Decision(False, f"the last {len(counted)} attempts got no further than those before them")
    if last.domain in HOSTS_DOMAINS:
        return Decision(True, about, last.hosts)
    if is_suspect:
        return Decision(True, f"{about}; one more attempt may show whether {last.hosts[0]} is at fault")
    if series[-2:-1] and series[-2].domain == last.domain:
        return Decision(False, f"{about}, for the second time in a row")
    return Decision(True, f"{about}, so it is tried once more")


def _got_further(series: list[FailedAttempt]) -> bool:
    """Returns whether the last attempt passed all the others. Counted steps can only show a repeat."""
    *earlier, last = series
    if last.step is None or any(is_same_step(one, last) for one in earlier):
        return False
    return last.step_is_counted or all((one.step or 0) < last.step for one in earlier)
