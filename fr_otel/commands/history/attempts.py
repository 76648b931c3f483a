"""What the history knows of an attempt, whichever source it came from. Times are seconds since 1970."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from fr_otel.model.goodput import Account, Part
from fr_otel.model.snapshot import RankState
from fr_otel.model.verdict import Domain, VerdictKind
from fr_otel.performance.goodput import gap_s, goodput, parts_of, share_of_steps


class State(str, Enum):
    RUNNING = "running"
    ENDED = "ended"
    CANCELLED = "cancelled"
    FAILED = "failed"
    # It stopped reporting, with no ending on record.
    LOST = "lost"


def final_state(states: Collection[str]) -> State:
    """Returns the state of an attempt whose ranks have all ended in these states."""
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
        """Returns how much it says. Of two findings on one incident, the later stands unless it says less."""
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
    # None for a release that kept no account.
    account: Account | None = None
    # The seconds of each part, the gap after the attempt included. `with_restarts` works them out.
    parts: Mapping[Part, float] = field(default_factory=dict)

    @property
    def goodput(self) -> float | None:
        return goodput(self.parts)

    @property
    def lost_rank_s(self) -> float:
        return self.hung_rank_s + self.restart_rank_s

    @property
    def went_wrong(self) -> bool:
        calm = (VerdictKind.HEALTHY.value, VerdictKind.PAUSED.value, VerdictKind.STRAGGLER.value)
        return self.state is not State.RUNNING and self.finding.verdict not in calm


def with_restarts(attempts: Iterable[PastAttempt]) -> list[PastAttempt]:
    """Returns the attempts, oldest first, each charged with the gap after it and its repeated steps."""
    runs = defaultdict(list)
    for attempt in sorted(attempts, key=_order):
        runs[attempt.run].append(attempt)
    return sorted((attempt for own in runs.values() for attempt in _charged(own)), key=_order)


def _charged(run: list[PastAttempt]) -> Iterator[PastAttempt]:
    following: PastAttempt | None = None
    # The lowest step from which a later attempt went on.
    resumed: int | None = None
    starts_s = {attempt.started_s for attempt in run if attempt.account}
    for attempt in reversed(run):
        # Prometheus also has the provisional id of an attempt whose ranks were slow to arrive.
        if attempt.account is None and attempt.started_s in starts_s:
            yield replace(attempt, parts=dict.fromkeys(Part, 0.0))
            continue
        account, restart_s = _account(attempt), 0.0
        parts = parts_of(account, attempt.ended_s)
        if following and attempt.went_wrong:
            restart_s = gap_s(attempt.ended_s, following.started_s)
            parts[Part.GAP] = gap_s(attempt.ended_s, _account(following).started_ns / 1e9)
        # What follows a good end is other work under the same name.
        if attempt.state is State.RUNNING or (attempt.state is State.ENDED and not attempt.went_wrong):
            resumed = None
        if resumed is not None:
            parts[Part.REPEATED] = parts[Part.STEPS] * share_of_steps(
                account, resumed, account.last_step or 0
            )
            parts[Part.STEPS] -= parts[Part.REPEATED]
        yield replace(attempt, restart_rank_s=restart_s * attempt.world_size, parts=parts)
        following = attempt
        resumed = min((step for step in (resumed, account.first_step) if step is not None), default=None)


def _account(attempt: PastAttempt) -> Account:
    """Returns the attempt's account. For one that kept none, it makes one that has only the hangs."""
    hung_s = attempt.hung_rank_s / max(attempt.world_size, 1)
    return attempt.account or Account(int(attempt.started_s * 1e9), ((Part.HANG.value, hung_s),))


def _order(attempt: PastAttempt) -> tuple[float, str, str]:
    return attempt.started_s, attempt.run, attempt.attempt
