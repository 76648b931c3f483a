"""What the history knows of an attempt, whichever source it came from. Times are seconds since 1970."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from itertools import pairwise

from fr_otel.model.snapshot import RankState
from fr_otel.model.verdict import Domain, VerdictKind

# After a longer gap the job has waited in a queue, or for a person, and has held no GPU.
LONGEST_RESTART_S = 15 * 60


class State(str, Enum):
    RUNNING = "running"
    ENDED = "ended"
    CANCELLED = "cancelled"
    FAILED = "failed"
    # It stopped reporting, with no ending on record.
    LOST = "lost"


def final_state(states: Collection[str]) -> State:
    """Of an attempt whose ranks have all ended in these states."""
    if RankState.CRASHED.value in states or RankState.LOST.value in states:
        return State.FAILED
    return State.CANCELLED if RankState.CANCELLED.value in states else State.ENDED


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: str
    culprits: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    # None where the release that ran the job gave no causes.
    cause: str | None = None
    domain: str | None = None

    @property
    def detail(self) -> tuple[bool, bool]:
        """Of two findings on one incident, the later stands unless it says less."""
        return bool(self.culprits), self.domain not in (None, Domain.UNKNOWN.value)


@dataclass(frozen=True, slots=True)
class Incident:
    """One hang or crash, however many nodes told of it and however often it was corrected."""

    told_s: float
    finding: Finding
    cleared: bool = False


@dataclass(frozen=True, slots=True)
class PastAttempt:
    run: str
    attempt: str
    world_size: int
    started_s: float
    # Or its last report, if it has not ended.
    ended_s: float
    state: State
    # Its incident that has not cleared, or else how it stood at the end.
    finding: Finding
    incidents: tuple[Incident, ...] = ()
    # Both are seconds times ranks.
    hung_rank_s: float = 0.0
    restart_rank_s: float = 0.0
    # The step time over that of the same job with its work evened out, where that is known.
    slowdown: float | None = None
    # The run's longest still wait that had cleared by this attempt's end.
    longest_still_s: float | None = None
    owner: str | None = None
    # Its usual step, where steps were measured.
    step_s: float | None = None

    @property
    def lost_rank_s(self) -> float:
        return self.hung_rank_s + self.restart_rank_s

    @property
    def went_wrong(self) -> bool:
        calm = (VerdictKind.HEALTHY.value, VerdictKind.PAUSED.value, VerdictKind.STRAGGLER.value)
        return self.state is not State.RUNNING and self.finding.verdict not in calm


def with_restarts(attempts: Iterable[PastAttempt]) -> list[PastAttempt]:
    """The oldest first. One that went wrong is charged with the time until its run's next attempt began."""
    runs = defaultdict(list)
    for attempt in sorted(attempts, key=_order):
        runs[attempt.run].append(attempt)
    charged = []
    for own in runs.values():
        for attempt, following in pairwise(own):
            gap_s = following.started_s - attempt.ended_s
            restarted = attempt.went_wrong and 0 < gap_s <= LONGEST_RESTART_S
            charged.append(
                replace(attempt, restart_rank_s=gap_s * attempt.world_size) if restarted else attempt
            )
        charged.append(own[-1])
    return sorted(charged, key=_order)


def _order(attempt: PastAttempt) -> tuple[float, str, str]:
    return attempt.started_s, attempt.run, attempt.attempt
