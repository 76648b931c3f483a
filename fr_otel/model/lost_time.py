"""How much faster a job could be, and why."""

from dataclasses import dataclass
from enum import Enum

from fr_otel.model.network import BadLinks

# A job that loses more than this part of its time is told so, and a rank that costs as much is named.
NOTABLE_SHARE = 0.05


class LossCause(str, Enum):
    SLOW_WORKER = "slow_worker"
    SLOW_INPUT = "slow_input"
    SLOW_STAGE = "slow_stage"
    UNEVEN_WORK = "uneven_work"
    GC = "gc"
    SLOW_NETWORK = "slow_network"


class Place(str, Enum):
    """Where a slow rank's extra time goes."""

    INPUT = "input"
    HOST = "host"
    GPU = "gpu"


@dataclass(frozen=True, slots=True)
class Part:
    cause: LossCause
    ranks: tuple[int, ...]
    # The part of the job's time that would be saved without it.
    share: float
    # For a slow stage, whose `share` is that of spreading its extra work over all stages: of dropping it.
    share_if_removed: float | None = None
    # For a slow network, where the nodes have shown which links are slow.
    links: BadLinks | None = None


@dataclass(frozen=True, slots=True)
class LostTime:
    # The largest first.
    parts: tuple[Part, ...] = ()
    # How many steps it rests on. With none, only a late rank can be among the parts.
    steps: int = 0
    # What the data lacks, in plain words with no text of the job's.
    limit: str = ""

    @property
    def share(self) -> float:
        return min(sum(part.share for part in self.parts), 0.999)

    @property
    def is_notable(self) -> bool:
        return self.share > NOTABLE_SHARE

    @property
    def slowdown(self) -> float | None:
        """The job's time over its time without the parts. None where the data cannot tell."""
        return 1 / (1 - self.share) if self.steps or self.parts else None
