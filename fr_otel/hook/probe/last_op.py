"""The op that a rank is in, kept where the agent can still read it when the rank has died.

gloo aborts the receiver of a wrong size at once, and the launcher ends the others before they can report. The
note is in anonymous shared memory, so writing it makes no system call and touches no file system.
"""

import mmap
import os
import struct
import time
from functools import lru_cache
from typing import Any

from fr_otel import wire
from fr_otel.runtime import anonymous_file

_write = struct.Struct(f"{wire.LAST_OP_BYTES}s").pack_into
_NO_OP = f"{wire.NO_OP}\0".encode()
# The operators that become one entry, and its name. The size of the others' tensors need not agree.
_SIZED = {
    "allreduce_": "all_reduce",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather",
}
_UNSIZED = {"alltoall_": "all_to_all", "alltoall_base_": "all_to_all", "barrier": "barrier"}


def entry_of(operator: str) -> tuple[str, bool]:
    """The op's name in the recorder, or nothing; and whether its input says how large it is."""
    return _SIZED.get(operator) or _UNSIZED.get(operator, ""), operator in _SIZED


@lru_cache(maxsize=1024)
def _line(key: str, name: str, site: int | None, dtype: object) -> bytes:
    """A note with gaps for its numbers."""
    return f"{key.replace('%', '%%')}\t{name}\t%d\t%d\t{site}\t%d\t{dtype or ''}\n".encode(errors="replace")


class LastOp:
    def __init__(self) -> None:
        with anonymous_file() as file:
            file.write(bytes(wire.LAST_OP_BYTES))
            self._memory = mmap.mmap(file.fileno(), wire.LAST_OP_BYTES)
            self._file = open(os.dup(file.fileno()), "rb", buffering=0)  # noqa: SIM115

    def fileno(self) -> int:
        return self._file.fileno()

    def note(self, key: str, name: str, seq: int, site: int | None, tensors: Any) -> None:
        """`tensors` is the op's input, where that says how large the op is."""
        tensor = tensors[0] if type(tensors) is list and len(tensors) == 1 else tensors
        elements, dtype = -1, None
        if tensor is not None and type(tensor) is not list:
            elements, dtype, name = tensor.numel(), tensor.dtype, "" if tensor.is_sparse else name
        line = _line(key, name, site, dtype)
        _write(self._memory, 0, line % (seq if name else 0, time.time_ns(), elements))

    def clear(self) -> None:
        self._memory[:2] = _NO_OP

    def close(self) -> None:
        # The memory stays mapped for as long as a thread may be inside an op.
        self._file.close()
