"""What agents post on their board, and how often. Anyone can write there, so what is read is checked.

A node is known by the number of its first rank. Each posts a beat and a report. One of them, the leader,
also posts the head and its state.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from fr_otel.diagnosis.recurrence import failed_attempt
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.recurrence import FailedAttempt
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import STALLS_SHOWN, Verdict
from fr_otel.runfolder import files
from fr_otel.runfolder.layout import Motion, SavedVerdict

T = TypeVar("T")

HEAD, LEADER_STATE = "head", "leader-state"
_MOST_UNPACKED_BYTES = 16 << 20
_CULPRITS_THAT_SPEAK = 4


def beat_key(node: int) -> str:
    return f"beat-{node}"


def report_key(node: int) -> str:
    return f"report-{node}"


@dataclass(frozen=True, slots=True)
class Beat:
    """Shows that a node's agent lives, and how far its last report still holds."""

    # The report's `written_ns`, and its age.
    report_ns: int
    age_s: float
    # When the next beat is due.
    period_s: float
    # No rank has issued or finished an op since the report, so its waits have only grown longer.
    still: bool = False
    # The ranks that the report, with its ages advanced if `still`, no longer describes.
    motions: tuple[Motion, ...] = ()
    # The report has all that the diagnosis of a stall needs.
    full: bool = False
    # The report has each rank's stack, also of those that move.
    stacks: bool = False
    # Something here has failed or may soon be a stall, so all nodes should keep their reports up to date.
    troubled: bool = False
    # A rank's ending is still in doubt.
    unsettled: bool = False
    # Somebody on this node is looking at the job.
    watching: bool = False
    has_store: bool = False
    # Its last beat.
    left: bool = False


@dataclass(frozen=True, slots=True)
class Head:
    """Shows that the leader lives, and what it wants. Every node reads it at each beat."""

    leader: int
    serial: int = 0
    # Each node sends a new report when this changes.
    round: int = 0
    # Changes when the leader state has.
    leader_state: int = 0
    # Some node is troubled.
    attentive: bool = False
    watched: bool = False
    lacks_nodes: bool = False
    resigned: bool = False


class Culprit(NamedTuple):
    rank: int
    host: str
    pod: str
    place: str


@dataclass(frozen=True, slots=True)
class Told:
    """The latest message that the job's log got."""

    number: int
    message: SavedVerdict
    # The first few.
    culprits: tuple[Culprit, ...] = ()
    # For a hang or a crash: what each node saves of it.
    failure: FailedAttempt | None = None
    cleared: bool = False
    # Each node is to end its ranks.
    aborts: bool = False
    # The step and place at which that is done without proof.
    ended_at: str = ""
    # The step in which a hang or a crash began, and whether a rank had crashed by the time of this message.
    step: int | None = None
    failed: bool = False

    def names_any(self, job: Job) -> bool:
        """Whether the job has one of the first few culprits."""
        return any(rank.rank in self.message.verdict.culprits[:_CULPRITS_THAT_SPEAK] for rank in job.ranks)


def brief(verdict: Verdict) -> Verdict:
    """Returns a verdict that does not grow with the job, since every node reads it."""
    stalls = tuple(
        replace(stall, waiting=stall.waiting[:1], behind=()) for stall in verdict.stalls[:STALLS_SHOWN]
    )
    return replace(verdict, stalls=stalls, waits_for=())


def located(job: Job, ranks: tuple[int, ...]) -> tuple[Culprit, ...]:
    """Where the first few of these ranks are, as far as the job has them."""
    found = []
    for rank in job.ranks:
        if rank.rank in ranks[:_CULPRITS_THAT_SPEAK]:
            frames = users_frames((rank.ending and rank.ending.traceback) or rank.stack)
            found.append(
                Culprit(rank.rank, rank.host or "", rank.pod or "", frames[0].short if frames else "")
            )
    return tuple(found)


def as_told(number: int, job: Job, message: SavedVerdict) -> Told:
    verdict = message.verdict
    steps = {rank.rank: rank.step for rank in job.ranks if rank.step is not None}
    first = [steps[rank] for rank in verdict.culprits or verdict.awaited if rank in steps] or steps.values()
    return Told(
        number,
        replace(message, verdict=brief(verdict)),
        located(job, verdict.culprits),
        failed_attempt(job, verdict, message.time_ns) if verdict.is_hang_or_crash else None,
        step=min(first, default=None),
        failed=any(rank.state is RankState.CRASHED for rank in job.ranks),
    )


@dataclass(frozen=True, slots=True)
class LeaderState:
    verdict: Verdict | None = None
    told: Told | None = None
    # The ranks on the store's host, so that they can be named when the store goes.
    store_ranks: tuple[RankSnapshot, ...] = ()
    # No rank is out of the leader's sight.
    whole: bool = False


def pack(value: object, compressed: bool = False) -> bytes:
    return files.pack(value, compressed)


def unpack(data: bytes | None, kind: type[T], compressed: bool = False) -> T | None:
    """Raises ValueError on garbage."""
    return None if data is None else files.unpack(data, kind, compressed, _MOST_UNPACKED_BYTES)


class Periods(NamedTuple):
    """They grow with the job, so that the load on the board and on the leader does not."""

    calm_s: float
    alert_s: float
    # Between the reports that the leader asks for, and the same while somebody is looking.
    round_s: float
    watched_round_s: float
    # Between the reports of a node that keeps changing in trouble.
    report_s: float
    # A leader that is silent for this long is replaced.
    patience_s: float


def periods_of(job: Job, least_s: tuple[float, float]) -> Periods:
    """Returns how often nodes post and read in a job of this size. `job` has one node's ranks."""
    ranks = job.world_size or 1
    nodes = ranks / max(1, len(job.ranks))
    return Periods(
        max(least_s[0], nodes / 200),
        max(least_s[1], nodes / 2000),
        max(5.0, ranks / 50),
        max(1.5, ranks / 400),
        max(0.4, min(job.limits.stall_s / 3, ranks / 400)),
        3 + least_s[0] + ranks / 1000,
    )
