"""Which TCP ports a process listens on or is connected to, and which of its threads wait for connections."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from fr_otel.host import proc
from fr_otel.host.system_calls import blocked_call

_ESTABLISHED, _LISTENING = "01", "0A"
_MOST_FILES = 4096
# A server's loop wakes now and then, and is in no call at that moment.
_LOOKS, _PAUSE_S = 3, 0.01


class Ports(NamedTuple):
    listening: tuple[int, ...] = ()
    # Those of this host's own listeners to which it is connected.
    connected: tuple[int, ...] = ()


def _rows(only_listeners: bool) -> Iterator[list[str]]:
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            # Listeners come first, and a training node has very many connections after them.
            rows = map(str.split, islice(lines, 1, None))
            yield from takewhile(lambda row: row[3] == _LISTENING or not only_listeners, rows)


def _port(address: str) -> int:
    return int(address.partition(":")[2], 16)


def _held(rows: list[list[str]], pids: Iterable[int]) -> list[list[str]]:
    names = {proc.link(pid, "fd", fd) for pid in pids for fd in proc.numbers(pid, "fd")[:_MOST_FILES]}
    return [row for row in rows if f"socket:[{row[9]}]" in names]


def _listening(rows: list[list[str]]) -> set[int]:
    return {_port(row[1]) for row in rows if row[3] == _LISTENING}


def ports_of(pids: tuple[int, ...], parent: int) -> Ports:
    """A server's requests may come to its ranks' parent. Not so on a port that these ranks use themselves."""
    every = list(_rows(only_listeners=False))
    here = {row[1].partition(":")[0] for row in every}
    own = _held(every, pids)
    connected = {_port(row[2]) for row in own if row[3] == _ESTABLISHED and row[2].partition(":")[0] in here}
    listening = _listening(own) | (_listening(_held(every, [parent])) - connected)
    return Ports(tuple(sorted(listening)), tuple(sorted(connected & _listening(every) - listening)))


def listening_threads(pid: int, threads: Iterable[int]) -> tuple[int, ...]:
    """Returns those of the threads that are in a call which waits for a new connection."""
    listeners = {f"socket:[{row[9]}]" for row in _rows(only_listeners=True)}
    found: set[int] = set()
    for _ in range(_LOOKS):
        found.update(thread for thread in threads if listeners.intersection(blocked_call(pid, thread)[1]))
        time.sleep(_PAUSE_S)
    return tuple(sorted(found))
