"""One sample of what a process has used so far: by thread, by child process and by TCP connection."""

import mmap
import os
import re
import threading
import time
from functools import lru_cache
from typing import NamedTuple

from fr_otel.host import proc
from fr_otel.host.connections import Connection, connections
from fr_otel.host.processes import children_by_parent
from fr_otel.host.system_calls import Call, blocked_call

# The `Task.id` that stands for all threads and children that have ended.
ENDED = 0
# Most of a rank's threads are idle pools. They are left out until they have run for this long.
_LEAST_RUN_S = 0.002
_MOST_CHILDREN, _MOST_FILES = 256, 4096
_TICK_S = 1 / os.sysconf("SC_CLK_TCK")
_reading_host = threading.Lock()


class Counts(NamedTuple):
    ran_s: float = 0.0
    # Waiting for a core.
    queued_s: float = 0.0
    # How often it has been given a core.
    wakes: float = 0.0
    # Through read and write. The kernel does not count send and recv here, and does count reads of /proc.
    read_bytes: float = 0.0
    written_bytes: float = 0.0
    # Fetched from storage, also for a mapped file.
    fetched_bytes: float = 0.0


class Task(NamedTuple):
    """A thread of the process, or a process below it with all its threads."""

    id: int
    age_s: float
    counts: Counts
    # For a process, those of its main thread.
    call: Call = Call.UNKNOWN
    waits_on: tuple[str, ...] = ()
    # Only for a process: its name, and the pipes and sockets that it has open.
    name: str | None = None
    holds: tuple[str, ...] = ()
    # The pages that it has touched for the first time, and the memory of its whole process.
    faulted_bytes: int = 0
    resident_bytes: int = 0


class Usage(NamedTuple):
    tasks: tuple[Task, ...]
    # The process's own and its children's, by name. None where the kernel does not tell.
    connections: dict[str, Connection] | None = None
    # The pipes and sockets that the process itself has open.
    holds: tuple[str, ...] = ()


def usage(pid: int, thread: int) -> Usage | None:
    """Samples a process, or returns None if it cannot be read.

    `thread` is always among the tasks while it lives.
    """
    moment = int(time.monotonic() * 5)
    with _reading_host:
        by_parent, open_connections = _whole_host(moment)
    numbers = proc.numbers(pid, "task")
    below = list(by_parent.get(pid, ()))
    for child in below:
        below += by_parent.get(child, ()) if len(below) < _MOST_CHILDREN else ()
    threads = [task for number in numbers if (task := _thread(pid, number, number in (thread, pid)))]
    children = list(filter(None, map(_process, below)))
    whole = _process(pid)
    if whole is None:
        return None
    columns = zip(whole.counts, *(task.counts for task in threads), strict=True)
    rest = Counts(*(total - sum(parts) for total, *parts in columns))._replace(queued_s=0.0, wakes=0.0)
    held = {name for task in (whole, *children) for name in task.holds}
    return Usage(
        (*threads, *children, Task(ENDED, whole.age_s, rest)),
        open_connections and {name: open_connections[name] for name in held & open_connections.keys()},
        whole.holds,
    )


@lru_cache(maxsize=2)
def _whole_host(_moment: int) -> tuple[dict[int, list[int]], dict[str, Connection] | None]:
    """The ranks of a node are sampled at the same moment, and share one reading of the host."""
    try:
        return children_by_parent(), connections()
    except OSError:
        return children_by_parent(), None


def _thread(pid: int, number: int, always: bool) -> Task | None:
    ran_ns, queued_ns, wakes = map(int, proc.text(pid, "task", number, "schedstat").split() or "000")
    if wakes and ran_ns < _LEAST_RUN_S * 1e9 and not always:
        return None
    stat = proc.stat(pid, "task", number)
    if not stat:
        return None
    # Some kernels keep no scheduler statistics.
    ran_s = ran_ns / 1e9 if wakes else sum(map(int, stat[11:13])) * _TICK_S
    call, waits_on = blocked_call(pid, number)
    return Task(
        number,
        max(_TICK_S, time.clock_gettime(time.CLOCK_BOOTTIME) - int(stat[19]) * _TICK_S),
        Counts(ran_s, queued_ns / 1e9, wakes, *_bytes(pid, "task", number)),
        # D is a wait for storage, in whatever call or page fault.
        Call.TRANSFER if stat[0] == b"D" else call,
        waits_on,
        faulted_bytes=int(stat[7]) * mmap.PAGESIZE,
        resident_bytes=int(stat[21]) * mmap.PAGESIZE,
    )


def _process(pid: int) -> Task | None:
    """Samples a whole process. Its counts include those of its children that have ended."""
    main, stat = _thread(pid, pid, True), proc.stat(pid)
    if not (stat and main):
        return None
    files = {proc.link(pid, "fd", number) for number in proc.numbers(pid, "fd")[:_MOST_FILES]}
    return main._replace(
        counts=Counts(sum(map(int, stat[11:15])) * _TICK_S, *main.counts[1:3], *_bytes(pid)),
        name=proc.text(pid, "comm"),
        holds=(f"pid:{pid}", *sorted(name for name in files if name.startswith(("pipe:", "socket:")))),
    )


def _bytes(*folder: object) -> tuple[int, int, int]:
    found = dict(re.findall(r"(\w+): (\d+)", proc.text(*folder, "io")))
    return int(found.get("rchar", 0)), int(found.get("wchar", 0)), int(found.get("read_bytes", 0))
