"""What the diagnosis concludes."""

from dataclasses import dataclass
from enum import Enum

from fr_otel.model.record import Record
from fr_otel.model.snapshot import Excuse


class VerdictKind(str, Enum):
    HEALTHY = "healthy"
    PAUSED = "paused"
    ABSENT = "absent"
    UNRESPONSIVE = "unresponsive"
    CRASHED = "crashed"
    MISMATCH = "mismatch"
    DEADLOCK = "deadlock"
    ALL_WAITING = "all_waiting"
    STRAGGLER = "straggler"
    UNKNOWN = "unknown"


class Confidence(str, Enum):
    CERTAIN = "certain"
    INFERRED = "inferred"


@dataclass(frozen=True, slots=True)
class Stall:
    """One op that ranks are stuck in."""

    # As `waiting[0]` recorded it.
    record: Record
    waiting: tuple[int, ...]
    # Members, or the peer, seen not to have entered it.
    absent: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Verdict:
    kind: VerdictKind
    confidence: Confidence = Confidence.CERTAIN
    culprits: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    missing: tuple[int, ...] = ()
    # The op nearest to the cause comes first.
    stalls: tuple[Stall, ...] = ()
    # Set when ranks wait beyond the threshold for a good reason. The verdict is then `paused`.
    excuse: Excuse | None = None

    @property
    def alarming(self) -> bool:
        return self.kind not in (VerdictKind.HEALTHY, VerdictKind.PAUSED)
