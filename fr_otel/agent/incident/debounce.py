"""When a verdict is told: one message for an incident, and one when it clears. Pure."""

from enum import Enum

from fr_otel.model.snapshot import Job, RankState
from fr_otel.model.verdict import Confidence, Verdict, VerdictKind

# Ranks are read at different moments, so a verdict must hold for a while before it is believed.
_STEADY_S = 0.75
# But one that keeps changing is still told.
_LONGEST_DOUBT_S = 2.0
_CORRECTION_S = 3.0
_STRAGGLER_GONE_S = 20.0


class News(Enum):
    INCIDENT = "incident"
    CLEARED = "cleared"


def is_incident(verdict: Verdict) -> bool:
    """`unknown` with nothing stuck only says that data is lacking, which the start has said."""
    return verdict.alarming and (verdict.kind is not VerdictKind.UNKNOWN or bool(verdict.stalls))


def is_hang_or_crash(verdict: Verdict) -> bool:
    return is_incident(verdict) and verdict.kind is not VerdictKind.STRAGGLER


class NewsFilter:
    """Holds the verdict that the log was told, and for how long the latest one has stayed the same."""

    def __init__(self) -> None:
        self.told: Verdict | None = None
        self._candidate: object = None
        self._since = 0.0
        self._alarmed_since: float | None = None

    def adopt(self, told: Verdict | None) -> None:
        """What another node has told."""
        self.told = told

    def is_pending(self, verdict: Verdict) -> bool:
        return is_incident(verdict) and self.told is None

    def consider(self, job: Job, verdict: Verdict, now: float, last: bool, hold: bool = False) -> News | None:
        """`last`: there will be no later verdict to wait for. `hold`: otherwise, tell no incident yet."""
        incident = is_incident(verdict)
        candidate = (verdict.kind, verdict.culprits) if incident else None
        if candidate != self._candidate:
            self._candidate, self._since = candidate, now
        self._alarmed_since = (self._alarmed_since or now) if incident else None
        steady_s = now - self._since
        failed = any(rank.state in (RankState.CRASHED, RankState.CANCELLED) for rank in job.ranks)
        told = self.told
        slow = verdict.kind is VerdictKind.STRAGGLER

        if told is not None and (not incident or (slow and told.kind is not VerdictKind.STRAGGLER)):
            if told.kind is VerdictKind.STRAGGLER:
                # A job that ends or pauses has not got faster.
                running = all(rank.state is RankState.RUNNING for rank in job.ranks)
                due = running and verdict.kind is VerdictKind.HEALTHY and steady_s >= _STRAGGLER_GONE_S
            else:
                due = not failed and not verdict.excuse and (last or steady_s >= _STEADY_S)
                due &= not any(rank.state is RankState.LOST for rank in job.ranks)
            self.told = None if due else told
            return News.CLEARED if due else None
        if not incident or (hold and not last):
            return None
        if told is None or (told.kind is VerdictKind.STRAGGLER and not slow):
            # The launcher is about to end the job, and with it the log.
            crash = verdict.kind is VerdictKind.CRASHED and verdict.confidence is Confidence.CERTAIN
            doubted_s = now - (self._alarmed_since or now) if told is None else 0
            due = (
                last
                or (crash and bool(verdict.culprits))
                or steady_s >= _STEADY_S
                or doubted_s >= _LONGEST_DOUBT_S
            )
        else:
            # What follows the first failure is its aftermath, unless the first message could name nobody.
            news = bool(set(verdict.culprits) - set(told.culprits)) and not (failed and told.culprits)
            due = news and (last or steady_s >= (_STRAGGLER_GONE_S if slow else _CORRECTION_S))
        self.told = verdict if due else told
        return News.INCIDENT if due else None
