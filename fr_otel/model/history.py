"""A rank's recent calls, and the branches of the source around them. They show where ranks parted."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from fr_otel.model.record import Frame

MOST_CALLS = 2000
# `CallHistory.order` spells call number n as the character FIRST_LETTER + n. All of these are printable.
FIRST_LETTER = 0x4E00


class Call(NamedTuple):
    """What the ops from one place in the code have in common."""

    op: str
    # Positions in `CallHistory.frames`, outermost first. torch's own frames are left out.
    path: tuple[int, ...] = ()
    # A position in `CallHistory.channels`, and by how much the op's number there exceeds the one before.
    channel: int = 0
    advance: int = 1
    # The position of the user's innermost line, with its phase.
    site: int | None = None
    # The module whose parameters or gradients FSDP moves, and how many modules of its size there are.
    module: str = ""
    modules: int = 1
    # As Record.called.
    called: str | None = None


@dataclass(frozen=True, slots=True)
class CallHistory:
    """Each frame and each call is held once, so that an op takes one character."""

    frames: tuple[Frame, ...] = ()
    calls: tuple[Call, ...] = ()
    # Oldest first.
    order: str = ""
    # Each group, and each direction between two ranks, with the number of the last op on it.
    channels: tuple[tuple[str, int], ...] = ()
    # False where the ring's stacks were not read, so that a path is at most the op's own line.
    has_paths: bool = True
    # Between nodes: the rank of the same report that has the frames, calls, order and branches of this one.
    same_as: int | None = None


class LineSamples(NamedTuple):
    """Some finished collectives of one group, with the lines that issued them."""

    group: str
    lines: tuple[Frame, ...]
    # Each op's number, and the position of its line.
    ops: tuple[tuple[int, int], ...]
    # The latest ops at which the rank came to a known line from another than ever before.
    shortcuts: tuple[int, ...] = ()


class Splits(NamedTuple):
    """How many rows a rank sends to each member in one all_to_all, and expects from each."""

    group: str
    seq: int
    sent: tuple[int, ...]
    received: tuple[int, ...]


class BranchKind(str, Enum):
    LOOP = "loop"
    IF = "if"
    ELSE = "else"
    # The lines after an `if` that holds such a statement.
    RETURN = "return"
    BREAK = "break"
    CONTINUE = "continue"


class Branch(NamedTuple):
    """Lines of one function that run, or run again, only as a condition says."""

    kind: BranchKind
    # Where the condition stands, and its source text with any secret hidden.
    frame: Frame
    text: str
    first_line: int
    last_line: int
    # The number with which the condition compares something, as in `x == 0` or `x != 0`.
    number: int | None = None
