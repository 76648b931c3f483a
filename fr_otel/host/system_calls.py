"""Which kind of system call a thread is blocked in, and what it waits on. This needs the right to ptrace."""

import contextlib
import os
import re
import struct
from enum import Enum

from fr_otel.host import proc

_MOST_POLLED = 64
LONG_TIMEOUT_S = 10.0
# Each call's number on x86-64 and on arm64.
_NUMBERS = {
    "transfer": (
        (0, 1, 17, 18, 19, 20, 40, 44, 45, 46, 47, 74, 75),
        (63, 64, 65, 66, 67, 68, 71, 82, 83, 206, 207, 211, 212),
    ),
    "sleep": ((35, 230), (101, 115)),
    "select": ((23, 270), (72,)),
    "poll": ((7,), ()),
    "ppoll": ((271,), (73,)),
    "epoll": ((232, 281), (22,)),
    "accept": ((43, 288), (202, 242)),
    "futex": ((202,), (98,)),
    "wait": ((61,), (260,)),
}
_NAMES = {
    machine: {str(number): name for name, numbers in _NUMBERS.items() for number in numbers[column]}
    for column, machine in enumerate(("x86_64", "aarch64"))
}


class Call(str, Enum):
    # It is running, or its call cannot be read.
    UNKNOWN = "unknown"
    SLEEP = "sleep"
    # A read or a write. It returns only when bytes have moved.
    TRANSFER = "transfer"
    # A wait for a lock or a condition, with no timeout. It returns only when another thread says so.
    LOCK = "lock"
    # A wait for files or sockets with a long timeout, or none. If it keeps returning, they keep being ready.
    LISTEN = "listen"
    # Any other wait, most often with a timeout.
    POLL = "poll"


def blocked_call(pid: int, thread: int) -> tuple[Call, tuple[str, ...]]:
    """The call, and what it waits on: files, pipes and sockets as /proc/PID/fd names them, or `pid:123`."""
    number, *words = proc.text(pid, "task", thread, "syscall").split() or [""]
    names = _NAMES.get(os.uname().machine)
    if names is None or len(words) < 6:
        return Call.UNKNOWN, ()
    name, (first, second, third, fourth) = names.get(number), (int(word, 16) for word in words[:4])
    # Before 3.11 Python sleeps in a select on nothing.
    if name == "sleep" or (name == "select" and not first):
        return Call.SLEEP, ()
    if name == "futex":
        return Call.POLL if fourth else Call.LOCK, ()
    if name == "wait":
        return Call.POLL, (f"pid:{first}",)
    if name == "accept":
        return Call.POLL, _files(pid, [first])
    if name == "transfer":
        return Call.TRANSFER, _files(pid, [first])
    if name == "epoll":
        descriptors = list(map(int, re.findall(r"tfd: +(\d+)", proc.text(pid, "fdinfo", first))))
    elif name in ("poll", "ppoll"):
        descriptors = [row[0] for row in _structs(pid, first, "=i4x", min(second, _MOST_POLLED))]
    else:
        return Call.POLL, ()
    if name == "ppoll":
        is_long = not third or any(seconds >= LONG_TIMEOUT_S for (seconds,) in _structs(pid, third, "=q", 1))
    else:
        # In milliseconds. No timeout is -1, which /proc shows unsigned.
        is_long = (third if name == "poll" else fourth) >= 1000 * LONG_TIMEOUT_S
    files = _files(pid, descriptors)
    # A timer among the files is a timeout too.
    return Call.LISTEN if is_long and "anon_inode:[timerfd]" not in files else Call.POLL, files


def _files(pid: int, descriptors: list[int]) -> tuple[str, ...]:
    return tuple(
        filter(None, (proc.link(pid, "fd", descriptor) for descriptor in descriptors[:_MOST_POLLED]))
    )


def _structs(pid: int, address: int, layout: str, count: int) -> list[tuple[int, ...]]:
    """Reads an argument of the call from the process's memory."""
    with (
        contextlib.suppress(OSError, OverflowError, struct.error),
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
    ):
        return list(
            struct.iter_unpack(layout, os.pread(memory.fileno(), count * struct.calcsize(layout), address))
        )
    return []
