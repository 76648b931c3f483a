"""What the kernel says of a rank's process. The agent is not its parent, so it cannot `wait` for it."""

import contextlib
import ctypes
import fcntl
import os
import re
import signal
import struct
import time
from typing import NamedTuple

from fr_otel.host import proc
from fr_otel.model.snapshot import KernelView

# conda's Pythons lack os.pidfd_open. The number is the same on every architecture.
_PIDFD_OPEN = 434
# PIDFD_GET_INFO, from Linux 6.15: the exit status of a process that its parent has already reaped.
_GET_INFO = 0xC040FF0B
_INFO_EXIT = 1 << 3
_CALLS = ("read", "write", "pread", "pwrite", "fstat", "fcntl", "flock", "fsync", "fdatasync", "getdents")
_CALLS_ON_FILES = {
    "x86_64": dict(zip(map(str, (0, 1, 17, 18, 5, 72, 73, 74, 75, 217)), _CALLS, strict=True)),
    "aarch64": dict(zip(map(str, (63, 64, 67, 68, 80, 25, 32, 82, 83, 61)), _CALLS, strict=True)),
}


class Death(NamedTuple):
    # As `os.wait` gives it. None if the process's parent was quicker.
    status: int | None
    at: float
    at_ns: int


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.death: Death | None = None
        self._oom_kills = oom_kills()
        self._born = proc.stat(pid)[19:20]
        # Readable once the process has ended. Old kernels and some sandboxes have none; then it is polled.
        descriptor = ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)
        self.descriptor: int | None = descriptor if descriptor >= 0 else None

    def _fields(self) -> list[bytes]:
        fields = proc.stat(self.pid)
        return fields if fields[19:20] == self._born else []

    @property
    def born_at(self) -> float | None:
        """When it started, on the monotonic clock. Some sandboxes say 0, which is no time."""
        if not (self._born and (ticks := int(self._born[0]))):
            return None
        return time.monotonic() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")

    @property
    def stopped(self) -> bool:
        return self._fields()[:1] in ([b"T"], [b"t"])

    @property
    def queued_s(self) -> float:
        """For how long its main thread has been ready to run and had no core; 0 where that is not kept."""
        return sum(map(int, proc.text(self.pid, "schedstat").split()[1:2])) / 1e9

    @property
    def gone(self) -> bool:
        return self._fields()[:1] in ([], [b"Z"], [b"X"])

    def _status(self) -> int | None:
        fields = self._fields()
        if fields[:1] == [b"Z"] and len(fields) > 49:
            return int(fields[49])
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                info = bytearray(struct.pack("Q56x", _INFO_EXIT))
                fcntl.ioctl(self.descriptor, _GET_INFO, info)
                mask, status = struct.unpack("Q52xi", info)
                return int(status) if mask & _INFO_EXIT else None
        return None

    @property
    def lacked_memory(self) -> bool | None:
        now = oom_kills()
        return None if now is None or self._oom_kills is None else now > self._oom_kills

    def note_death(self) -> None:
        self.death = Death(self._status(), time.monotonic(), time.time_ns())
        if self.descriptor is not None:
            os.close(self.descriptor)


def forbids_ptrace(pid: int) -> bool:
    """Whether py-spy would be refused. Opening a process's memory needs the same right."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def children_by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for pid in proc.numbers():
        if (fields := proc.stat(pid)) and fields[0] != b"Z":
            found.setdefault(int(fields[1]), []).append(pid)
    return found


def children_by_rank(
    launcher_pid: int, known_pids: tuple[int, ...], missing: tuple[int, ...]
) -> dict[int, int]:
    """The pids of the ranks that have not said hello, among a launcher's other children."""
    others = [pid for pid in children_by_parent().get(launcher_pid, ()) if pid not in known_pids]
    ranks = {pid: proc.environment(pid).get("RANK", "") for pid in others}
    # /proc lacks the variables that a forked process has set for itself.
    if len(missing) == 1 and list(ranks.values()) == [""]:
        return {missing[0]: others[0]}
    return {int(rank): pid for pid, rank in ranks.items() if rank.isdecimal() and int(rank) in missing}


def name_of(pid: int) -> str:
    return proc.text(pid, "comm")


def kernel_view(pid: int, thread: int) -> KernelView:
    """The system call can be read only with the right to ptrace."""
    task = f"{pid}/task/{thread}"
    number, _, arguments = proc.text(task, "syscall").partition(" ")
    call, file = _CALLS_ON_FILES.get(os.uname().machine, {}).get(number), ""
    if call:
        with contextlib.suppress(OSError, ValueError):
            file = proc.link(pid, "fd", int(arguments.split()[0], 16))
    state = proc.text(task, "stat").rpartition(") ")[2][:1]
    # A lock's waiters are listed below its holder, under the same number.
    held = re.search(
        rf"(?m)^(\d+): \w+ +\w+ +\w+ +(\d+) .*\n(?:\1: +->.*\n)*?\1: +-> \w+ +\w+ +\w+ +{pid} ",
        proc.text("locks") if call else "",
    )
    return KernelView(
        state, call or proc.text(task, "wchan").strip("0"), file, int(held[2]) if held else None
    )


def oom_kills() -> int | None:
    """How many processes of this cgroup, which is the ranks' too, were killed for lack of memory."""
    for line in proc.text("self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        root, name = ("/memory", "memory.oom_control") if "memory" in controllers else ("", "memory.events")
        # A container sees its own cgroup at the root.
        for folder in (path, "") if "memory" in controllers or not controllers else ():
            with contextlib.suppress(OSError), open(f"/sys/fs/cgroup{root}{folder}/{name}") as events:
                if found := re.search(r"oom_kill (\d+)", events.read()):
                    return int(found[1])
    return None
