"""The op that a rank is in, kept where the agent can still read it when the rank has died.

gloo aborts the receiver of a wrong size at once, and the launcher ends the others before they can report. The
note is in anonymous shared memory, so writing it makes no system call and touches no file system.
"""

import mmap
import os
from collections.abc import Sequence
from typing import Any

from fr_otel import wire
from fr_otel.runtime import anonymous_file

# The operators that become one entry, and its name. The size of the others' tensors need not agree.
_SIZED = {
    "allreduce_": "all_reduce",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
}
_MOST_SPLITS = 16
_UNSIZED = {"alltoall_": "all_to_all", "alltoall_base_": "all_to_all", "barrier": "barrier"}


def entry_of(operator: str) -> tuple[str, bool]:
    """The op's name in the recorder, or nothing; and whether its input says how large it is."""
    return _SIZED.get(operator) or _UNSIZED.get(operator, ""), operator in _SIZED


def what_of(key: str, name: str, dtype: object) -> bytes:
    return f"{key}\t{name}\t{dtype or ''}\n".encode(errors="replace")


def splits_of(arguments: Sequence[Any]) -> bytes:
    """Returns the splits of an all_to_all_single as text, where the note has room for them."""
    received, sent = arguments[3:5]
    return f"{sent}{received}".encode() if 0 < len(sent) <= _MOST_SPLITS else b""


class LastOp:
    def __init__(self) -> None:
        with anonymous_file() as file:
            file.write(bytes(wire.LAST_OP.size))
            self.memory = mmap.mmap(file.fileno(), wire.LAST_OP.size)
            self._file = open(os.dup(file.fileno()), "rb", buffering=0)  # noqa: SIM115

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        # The memory stays mapped for as long as a thread may be inside an op.
        self._file.close()
