"""What `fr-otel inspect` and a node's agent say to each other."""

from dataclasses import dataclass

from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankSnapshot

CARD_SUFFIX = ".card"
SOCKET_SUFFIX = ".ask"

# How long a rank may take to answer each kind of question; for a profile, beyond the profile's own length.
TIMEOUTS_S = {"stacks": 3.0, "records": 3.0, "groups": 3.0, "counters": 3.0, "store": 8.0, "profile": 30.0}
# Not for a rank: the agent is to get all nodes' latest reports into the run's folder.
WHOLE_JOB, WHOLE_JOB_S = "job", 5.0
LONGEST_PROFILE_S = 30.0


@dataclass(frozen=True, slots=True)
class Card:
    """A file beside an agent's socket, so that a job can be chosen without disturbing any."""

    run: str
    attempt: str
    world_size: int
    # FR_OTEL_DIR as the job has it.
    dir: str
    pid: int
    rank_pids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Question:
    what: str
    # None: all of them.
    ranks: tuple[int, ...] | None = None
    seconds: float = 0.0
    gpu: bool = False
    # How many of each rank's finished records are wanted.
    last: int = 0

    @property
    def timeout_s(self) -> float:
        return TIMEOUTS_S.get(self.what, WHOLE_JOB_S) + self.seconds


@dataclass(frozen=True, slots=True)
class Thread:
    name: str
    # Innermost first.
    frames: tuple[Frame, ...]
    training: bool = False


@dataclass(frozen=True, slots=True)
class Reply:
    """One rank's answer to a question."""

    snapshot: RankSnapshot
    # "rank": as it is now. "py-spy": read from outside. "agent": as last reported. "saved": the run's folder.
    source: str
    threads: tuple[Thread, ...] = ()
    keys: tuple[str, ...] | None = None
    # Why the reply is not what was asked for, or not fresh.
    note: str | None = None
