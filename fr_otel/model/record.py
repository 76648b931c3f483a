"""One operation on one rank.

These are named tuples, not dataclasses: an agent makes thousands a second.
"""

from enum import Enum
from typing import NamedTuple

# An op of which only the number is known.
UNKNOWN_OP = "unknown"
# The group of an op that only a stack shows.
UNKNOWN_GROUP = "(unknown)"
# The description of a group that a log's line leaves out.
UNNAMED_GROUP = "an unnamed group"
# Waits that the recorder has no entry for: a first send or recv that needs the whole group's communicator,
# the split of a communicator, and the replay of a CUDA graph.
CONNECT, SPLIT, REPLAY = "connect", "split", "graph_replay"


class Kind(str, Enum):
    COLLECTIVE = "collective"
    SEND = "send"
    RECV = "recv"


class Status(str, Enum):
    OPEN = "open"
    DONE = "done"
    FAILED = "failed"


class Stage(str, Enum):
    """How far an open op has come on its rank."""

    CONNECTING = "connecting"  # the host is blocked until the peers have connected
    QUEUED = "queued"  # the host has queued it, and the GPU has not reached it
    STARTED = "started"  # the GPU has reached it


class DurationSource(str, Enum):
    GPU = "gpu"  # the device's own events
    MARKS = "gpu_marks"  # our own timed events around the op, in a sample of the steps
    HOST = "host"  # from the call until the host saw it end
    UPPER_BOUND = "upper_bound"  # the end was noticed on a later tick
    UNKNOWN = "unknown"


class Frame(NamedTuple):
    function: str
    file: str
    line: int
    # Only for the line that issues an op: the phase of the step, where the stack shows one.
    phase: str = ""

    @property
    def short(self) -> str:
        name = "/".join(self.file.split("/")[-2 if self.file.endswith("/__init__.py") else -1 :])
        return f"{self.function[:80]} ({name[:80]}:{self.line})"

    def as_json(self) -> dict[str, str | int]:
        return {"function": self.function, "file": self.file, "line": self.line}


class Payload(NamedTuple):
    """The tensors of an op. `size_bytes` is the whole message: the larger of input and output."""

    input_shapes: tuple[tuple[int, ...], ...] = ()
    output_shapes: tuple[tuple[int, ...], ...] = ()
    input_dtypes: tuple[str, ...] = ()
    output_dtypes: tuple[str, ...] = ()
    size_bytes: int | None = None


class Record(NamedTuple):
    # The group's key (see GroupView.key).
    group: str
    # Without the back end's prefix, one spelling for each op: all_reduce, all_gather, barrier, send, ...
    op: str
    # A collective: its number in the group, from 1, the same on every member (`new_group` itself is 0).
    # A send or recv: its place among those between the same two ranks with the same tag, from 1;
    # 0 where that is not known.
    seq: int
    kind: Kind = Kind.COLLECTIVE
    status: Status = Status.DONE
    # The wall clock of the rank's own host when the op was issued.
    start_ns: int = 0
    duration_ns: int | None = None
    source: DurationSource = DurationSource.UNKNOWN
    payload: Payload = Payload()
    backend: str = ""
    timeout_s: float | None = None
    # The global rank at the other end of a send or recv; None for any source, or where not recorded.
    peer: int | None = None
    tag: int = 0
    # What the user called, where the back end ran another op for it: gloo's reduce_scatter is an all_reduce.
    # Known only on some ranks, so never compare it between them.
    called: str | None = None
    # A block of coalesced collectives folded into one record. Its payload may differ between members.
    coalesced: bool = False
    error: str | None = None
    step: int | None = None
    # The user's own line that issued it.
    site: Frame | None = None
    # How long an open op had waited when the snapshot was taken. None in dump files, which hold no time.
    # On a GPU it counts from when the last op before it finished, and `timeout_s` is shortened to match.
    age_s: float | None = None
    # The same number for all that one backward pass of the rank issued; None outside one, or where not known.
    backward: int | None = None
    # None where that is not known, and for the ops that gloo runs on the host.
    stage: Stage | None = None
    # In place of `peer` on a shared group: the other end's number in that group, which is no rank.
    peer_member: int | None = None

    @property
    def name(self) -> str:
        return self.called or self.op


def channel_of(record: Record, rank: int) -> str:
    """What `record.seq` counts in, spelled the same by all who take part. Empty where that is not known."""
    if record.kind is Kind.COLLECTIVE:
        return record.group
    if record.peer is None or not record.seq:
        return ""
    sender, receiver = (rank, record.peer) if record.kind is Kind.SEND else (record.peer, rank)
    return f"{record.group} {sender}>{receiver} {record.tag}"


class Totals(NamedTuple):
    """Ops that are alike, where their records are not held."""

    group: str
    # As Record.name.
    name: str
    status: Status
    source: DurationSource
    ops: int
    size_bytes: int
    durations_ns: tuple[int, ...]
