"""What the diagnosis concludes."""

from dataclasses import dataclass
from enum import Enum

from fr_otel.model.history import Branch
from fr_otel.model.lost_time import LostTime
from fr_otel.model.network import BadLinks
from fr_otel.model.pace import Lag
from fr_otel.model.record import Frame, Record
from fr_otel.model.recurrence import Recurrence

# How many of a verdict's stalls get their traces completed, and so are passed to other nodes.
STALLS_SHOWN = 16


class VerdictKind(str, Enum):
    HEALTHY = "healthy"
    PAUSED = "paused"
    ABSENT = "absent"
    UNRESPONSIVE = "unresponsive"
    CRASHED = "crashed"
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    ALL_WAITING = "all_waiting"
    ALL_STUCK = "all_stuck"
    STRAGGLER = "straggler"
    UNKNOWN = "unknown"


class Confidence(str, Enum):
    CERTAIN = "certain"
    INFERRED = "inferred"


class Proof(str, Enum):
    """Why waiting cannot help."""

    MISMATCH = "mismatch"
    CYCLE = "cycle"
    EXITED = "exited"
    GPU_FAULT = "gpu_fault"
    LINK_DEAD = "link_dead"
    NODE_LOST = "node_lost"


class Activity(str, Enum):
    """Whether anything that is awaited moves."""

    MOVING = "moving"
    STILL = "still"


class Severity(str, Enum):
    """The alert that a wait deserves."""

    WARNING = "warning"
    CRITICAL = "critical"


class Domain(str, Enum):
    """Where a cause lies, which says whether another machine would help."""

    CODE = "code"
    DATA = "data"
    MACHINE = "machine"
    NETWORK = "network"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Cause:
    # Such as `data_loading`. docs/hangs.md lists them.
    name: str = "unknown"
    domain: Domain = Domain.UNKNOWN
    # What shows it, and what to do. Both may hold the job's own text.
    evidence: str = ""
    advice: str = ""
    # What earlier failures say, where one attempt cannot tell a bug from a bad machine.
    recurrence: Recurrence | None = None


class ExcuseKind(str, Enum):
    EXPECTED = "expected_wait"
    FUNCTION = "function"
    COMPILING = "compiling"


@dataclass(frozen=True, slots=True)
class Excuse:
    """Why a rank may keep others waiting, or wait itself. Present only while within its limit."""

    kind: ExcuseKind
    reason: str
    rank: int
    remaining_s: float


@dataclass(frozen=True, slots=True)
class Stall:
    """One op that ranks are stuck in."""

    # As `waiting[0]` recorded it.
    record: Record
    waiting: tuple[int, ...]
    # Members, or the peer, seen not to have entered it.
    absent: tuple[int, ...]
    # The ranks that take part, where known: the group's members, or the two ends of a send and recv.
    members: tuple[int, ...] = ()
    # Members of which there is no data, so that they may or may not have entered it.
    unseen: tuple[int, ...] = ()
    # Members that have issued it but cannot do their part: they are stopped, dead or in an earlier op.
    behind: tuple[int, ...] = ()

    @property
    def holders(self) -> tuple[int, ...]:
        """The members that are seen to hold the op up."""
        return (*self.absent, *self.behind)


@dataclass(frozen=True, slots=True)
class Side:
    """Ranks that agree with each other about an op."""

    ranks: tuple[int, ...]
    # As `ranks[0]` recorded it.
    record: Record


@dataclass(frozen=True, slots=True)
class Mismatch:
    differs_in: str  # "op", "dtype" or "size"
    # The odd side comes first; without one, the smallest.
    sides: tuple[Side, ...]


class Turn(str, Enum):
    """How the first thing that a side did after the ranks parted compares with its own earlier steps."""

    USUAL = "usual"  # they foretold this call
    SHORTCUT = "shortcut"  # it has always come to this call by way of another, which was due
    UNUSUAL = "unusual"  # it has made this call before, but they foretold another
    FIRST = "first"  # it has made this call before, and they foretell nothing here
    NEW = "new"  # it has not made this call before
    ENDED = "ended"
    NONE_YET = "none_yet"  # it is in its own code


@dataclass(frozen=True, slots=True)
class Way:
    """Where one side went when the ranks parted."""

    ranks: tuple[int, ...]
    turn: Turn
    # Its outermost frame that differs from the other side's, and the user's innermost line.
    frame: Frame | None = None
    site: Frame | None = None
    # Its first op on that way, if any. A send or recv has no group here.
    op: str = ""
    group: str = ""
    seq: int = 0
    module: str = ""
    times_before: int = 0
    # The other side has passed this call by.
    is_caller: bool = False
    # How many ops it has finished since.
    ops_since: int = 0


@dataclass(frozen=True, slots=True)
class Parting:
    """The place at which the ranks took different paths through the code."""

    ways: tuple[Way, ...]
    # The first of the ways has left the common path.
    has_odd_side: bool = False
    # The conditions that can have decided it, the likeliest first.
    branches: tuple[Branch, ...] = ()
    # Where that is a loop: how many passes both sides made.
    passes: int | None = None
    # Each side is in one arm of the same `if`.
    has_two_arms: bool = False


@dataclass(frozen=True, slots=True)
class OutOfStep:
    """A job that runs on, while ranks that used to pair the same calls now pair different ones."""

    # The ranks that are out of step. Empty where nothing singles one side out.
    ranks: tuple[int, ...]
    group: str
    # In how many sampled ops the sides differed, and their lines in the latest of those.
    samples: int = 0
    ways: tuple[Way, ...] = ()
    # The op at which these ranks left their usual order, where every op's line is known.
    since: int | None = None


class Part(str, Enum):
    """How a process of another world comes into a wait."""

    CULPRIT = "culprit"
    AWAITED = "awaited"
    WAITING = "waiting"


@dataclass(frozen=True, slots=True)
class Outsider:
    """A process that is no rank of this world. Without fr-otel there, only its group and member are known."""

    part: Part
    # The key of a group that it shares with this world, and its number in that group.
    group: str = ""
    member: int | None = None
    # Its world, which `Job.others` has, and its rank there.
    run: str | None = None
    attempt: str | None = None
    rank: int | None = None
    # The op that it waits in, and one that it has not entered.
    waits_in: Record | None = None
    absent_from: Record | None = None


@dataclass(frozen=True, slots=True)
class Verdict:
    kind: VerdictKind
    confidence: Confidence = Confidence.CERTAIN
    culprits: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    missing: tuple[int, ...] = ()
    # The op nearest to the cause comes first.
    stalls: tuple[Stall, ...] = ()
    # Set when the wait is a declared one. The verdict is then `paused`.
    excuse: Excuse | None = None
    # Where the data cannot single out a culprit: the ranks to look at first. Some of them are innocent.
    suspects: tuple[int, ...] = ()
    # (rank, the next rank on its way to a culprit), for each waiting rank that has one.
    waits_for: tuple[tuple[int, int], ...] = ()
    mismatch: Mismatch | None = None
    # What the verdict rests on or lacks, where its kind does not say. Plain words, with no text of the job's.
    reason: str = ""
    # For a straggler: one for each culprit, the worst first.
    lags: tuple[Lag, ...] = ()
    # None where nothing is wrong.
    cause: Cause | None = None
    # The ranks that all failed in the same way, so that none of them is a culprit.
    failed_alike: tuple[int, ...] = ()
    # It is `Job.told`, the verdict that stands in a log.
    retold: bool = False
    # For a job that makes progress, or did until it ended.
    lost_time: LostTime | None = None
    # The ranks at the ends of the chains of waits, or in their cycle. A paused job has them too.
    awaited: tuple[int, ...] = ()
    proof: Proof | None = None
    # None where nothing is awaited, or the source cannot show movement.
    activity: Activity | None = None
    # None for a wait that deserves no alert yet, and for a verdict that is not about a wait.
    severity: Severity | None = None
    # The longest wait, and for how much of it nothing that is awaited has moved.
    waited_s: float | None = None
    still_s: float | None = None
    # Until FR_OTEL_ABORT_SECONDS ends the job, if nothing changes. None where it never will.
    abort_in_s: float | None = None
    parting: Parting | None = None
    # It changes nothing else in the verdict.
    out_of_step: OutOfStep | None = None
    # The links that are dead, where the cause is `link` and the nodes have shown which.
    links: BadLinks | None = None
    # The first few processes of other worlds that have a part in the wait. No other field has them.
    outsiders: tuple[Outsider, ...] = ()

    @property
    def alarming(self) -> bool:
        return self.kind not in (VerdictKind.HEALTHY, VerdictKind.PAUSED)

    @property
    def is_incident(self) -> bool:
        """Whether the log is told. `unknown` with nothing stuck only says that data is lacking."""
        return self.alarming and (self.kind is not VerdictKind.UNKNOWN or bool(self.stalls))

    @property
    def is_hang_or_crash(self) -> bool:
        return self.is_incident and self.kind is not VerdictKind.STRAGGLER

    @property
    def hangs(self) -> bool:
        """Whether it is a stall, as opposed to a job that is paused, slow, failed or unreadable."""
        if self.kind is VerdictKind.UNKNOWN:
            return bool(self.stalls)
        return self.alarming and self.kind not in (VerdictKind.CRASHED, VerdictKind.STRAGGLER)
