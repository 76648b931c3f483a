"""Where an attempt's time went. docs/slow.md says what each part holds."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Part(str, Enum):
    STEPS = "steps"
    STARTUP = "startup"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    WAIT = "wait"
    HANG = "hang"
    # These two take a second attempt to see.
    GAP = "gap"
    REPEATED = "repeated"
    OTHER = "other"


class Stretch(NamedTuple):
    """A time that went to one part, on a node's monotonic clock."""

    part: Part
    since: float
    until: float


@dataclass(frozen=True, slots=True)
class Account:
    """One attempt's time as one node saw it, from the start of its ranks' processes."""

    started_ns: int
    # The values of `Part`, each with its seconds.
    seconds: tuple[tuple[str, float], ...] = ()
    # The first and the last step that began. None unless the numbers are the job's own, and only rise.
    first_step: int | None = None
    last_step: int | None = None
    # A hang or a crash has been told, and has not cleared.
    went_wrong: bool = False


class Interruption(NamedTuple):
    """How the attempt before this one stopped short of a good end."""

    ended_ns: int
    went_wrong: bool
    last_step: int | None
