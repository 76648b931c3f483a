"""How long a rank works and waits, by step and by block: the input for finding lost time and stragglers.

Blocks end at sequence numbers that all members of a group share, so they line up without a common clock.
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from fr_otel.model.lost_time import Place
from fr_otel.model.record import Frame
from fr_otel.model.step_time import Slowdown

# A Pace lists this many slots for the time before them, and as many for the time in them.
SLOTS_SHOWN = 5


class Basis(str, Enum):
    """What lateness is read from."""

    HOST = "host"  # durations that the host measured
    GPU = "gpu"  # durations that the device measured
    MARKS = "gpu_marks"  # the same, in the steps whose marks were timed
    ARRIVAL = "arrival"  # when the host issued its ops; durations are upper bounds, or unknown


@dataclass(frozen=True, slots=True)
class Lane:
    """A rank's time, cut at the collectives of one group in which all wait for all.

    The tuples are columns with a row for each block, oldest first. Old blocks are longer.
    """

    group: str
    # The collective that ends the block before the first, and those that end the blocks.
    first_seq: int
    seqs: tuple[int, ...]
    elapsed_us: tuple[int, ...]
    # The time spent waiting in any group. Empty where only arrivals are known.
    waited_us: tuple[int, ...]
    # Waiting in this group. By arrival: only in the first op of each step, and an upper bound.
    here_us: tuple[int, ...]
    # The step in which the block began; empty where steps are not known.
    steps: tuple[int, ...] = ()
    # By arrival only: when the step in which the block ends issued its first op, after `Pace.origin_ns`.
    arrived_us: tuple[int, ...] = ()
    # `here_us` since the lane began.
    here_s: float = 0.0
    # It carries all_to_all, as a group of experts does.
    exchanges: bool = False


class Slot(NamedTuple):
    """Ops that play the same part in a step."""

    group: str
    op: str
    size_bytes: int | None
    opens_step: bool
    site: Frame | None
    # The shares of the rank's time that pass just before these ops, and in them.
    before: float
    inside: float
    per_s: float


class Transfer(NamedTuple):
    """Ops of one kind, and how long they take when the rank has nobody to wait for."""

    group: str
    op: str
    size_bytes: int | None
    # The other end of a send or recv.
    peer: int | None
    per_step: int
    # The shortest in the latest steps, the shortest in the run, and the length of a step at that time.
    now_us: int
    best_us: int
    best_step_us: int


@dataclass(frozen=True, slots=True)
class Steps:
    """A rank's latest steps, and a sample of earlier ones that all ranks choose alike.

    The tuples are columns with a row for each step, oldest first. One that would hold only zeros is empty.
    """

    basis: Basis
    numbers: tuple[int, ...]
    elapsed_us: tuple[int, ...]
    waited_us: tuple[int, ...]
    # Before the step's first op, in a DataLoader, and in Python's garbage collector.
    opening_us: tuple[int, ...] = ()
    input_us: tuple[int, ...] = ()
    gc_us: tuple[int, ...] = ()
    # Between the step's last send or recv and the collective after it.
    closing_us: tuple[int, ...] = ()
    # With marks: the GPU had passed one mark, and the host had not yet issued the next.
    host_us: tuple[int, ...] = ()
    # By how much the stretches of work between ops differ from one step to the next, added up over a step.
    jitter_us: int = 0
    # The most sends to one rank, or recvs from one, in a step.
    microbatches: int = 0
    transfers: tuple[Transfer, ...] = ()
    # The numbers count passes through the job's loop, as its ops show them, and not the optimizer's steps.
    inferred: bool = False
    # In how many of the steps its loader's workers had no batch in reserve.
    dry_steps: int = 0


@dataclass(frozen=True, slots=True)
class Pace:
    basis: Basis
    # Only the rank's busiest groups.
    lanes: tuple[Lane, ...]
    # Those that take the most time.
    slots: tuple[Slot, ...] = ()
    # The median of the latest steps.
    step_s: float | None = None
    # All of `waited_us` so far.
    waited_s: float = 0.0
    # The ranks that it sends to or receives from; -1 for one that is not known.
    partners: tuple[int, ...] = ()
    # By arrival: how late the end of an op may be noticed; None where it may never be.
    tick_s: float | None = None
    # The wall clock of the rank's host at its first op.
    origin_ns: int = 0
    steps: Steps | None = None
    # The share of the latest looks at its stack that found it fetching data.
    loading: float = 0.0
    # Why its GPU runs below its usual clock, in NVML's terms.
    throttled: tuple[str, ...] = ()
    # The share of its latest steps' time in which it was ready to run and had no core.
    starved: float = 0.0
    slowdown: Slowdown | None = None


@dataclass(frozen=True, slots=True)
class Lag:
    """How one rank holds the others up."""

    rank: int
    basis: Basis
    # The part of the job's time that its peers lose to it.
    share: float
    # The same for one step; None where steps are not known.
    step_delay_s: float | None
    # For how long it had been so when last seen, and from which step.
    lasted_s: float
    since_step: int | None
    # It was late as far back as the data goes.
    from_start: bool
    # Where its peers wait for it, and the ops before which it loses the most.
    group: str
    slot: Slot | None
    # None where the data does not tell.
    place: Place | None = None
