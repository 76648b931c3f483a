"""How long a step takes and where that time goes: what two stretches of a run, or two runs, differ in."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class OpTime(NamedTuple):
    """The ops of one kind that one line issues."""

    group: str
    op: str
    # As Frame.short; empty where it is not known.
    line: str
    # For how long they hold up one step, waiting for late peers included.
    seconds: float


@dataclass(frozen=True, slots=True)
class StepTime:
    seconds: float
    # The time in a DataLoader. None where the ops are not timed, and then only the whole is known.
    input_s: float | None = None
    ops: tuple[OpTime, ...] = ()
    # The size of all its ops' tensors together.
    traffic_bytes: float = 0.0

    @property
    def compute_s(self) -> float | None:
        """The time that is neither input nor a wait for an op."""
        if self.input_s is None:
            return None
        return max(0.0, self.seconds - self.input_s - sum(op.seconds for op in self.ops))


class StepPart(str, Enum):
    COMPUTE = "compute"
    INPUT = "input"
    COLLECTIVE = "collective"
    UNKNOWN = "unknown"


class Change(NamedTuple):
    """One part of a step, before and after. Only a collective has the last three."""

    part: StepPart
    before_s: float
    after_s: float
    group: str = ""
    op: str = ""
    line: str = ""

    @property
    def growth_s(self) -> float:
        return self.after_s - self.before_s


@dataclass(frozen=True, slots=True)
class Slowdown:
    """A rank's steps have become longer than they were, and have stayed so."""

    before_s: float
    after_s: float
    # None where the steps have no numbers of the job's.
    since_step: int | None
    lasted_s: float
    # The part that grew most.
    grew: Change
