"""How attempts have failed, and what several failures say together that one alone cannot."""

from dataclasses import dataclass
from enum import Enum

# A host may have been mended since, so a failure that is older than this counts for nothing.
MEMORY_DAYS = 3


@dataclass(frozen=True, slots=True)
class FailedAttempt:
    """The facts of an attempt's hang or crash that later attempts are compared with."""

    run: str
    attempt: str
    time_ns: int
    cause: str
    domain: str
    # The first few culprits, and the hosts of all.
    culprits: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    step: int | None = None
    # `step` counts from the start of the attempt, since the job's own number is not known.
    step_is_counted: bool = False
    world_size: int = 1
    # The share of the job's ranks that ran on `hosts`. It is 1 unless another host was seen to be spared.
    hosts_share: float = 1.0
    # A bug and a bad machine can both cause this failure.
    is_ambiguous: bool = False
    # The UUIDs of the culprits' GPUs. A GPU may have another rank in the next attempt.
    gpus: tuple[str, ...] = ()


class Pattern(str, Enum):
    """What the failures point to."""

    MACHINE = "machine"
    CODE = "code"
    # They were on one host, but are too few to rule out chance. Another attempt may tell.
    SUSPECT = "suspect"
    NOTHING = "nothing"


@dataclass(frozen=True, slots=True)
class Recurrence:
    """What the earlier failures say about an ambiguous one."""

    pattern: Pattern
    # A sentence for the user, which may hold a host's name.
    reason: str
    # The latest few of the failures that it rests on, the oldest first.
    earlier: tuple[FailedAttempt, ...]


@dataclass(frozen=True, slots=True)
class Outcome:
    """An attempt's failure as its folder keeps it."""

    failure: FailedAttempt
    recurrence: Recurrence | None = None
