"""Which processes listen on a TCP port of this machine, from /proc."""

import contextlib
import ipaddress
import struct
from collections.abc import Collection, Iterator
from itertools import islice, takewhile

from fr_otel.host import proc

_LISTENING = "0A"


def sole_listeners(port: int, pids: Collection[int]) -> dict[int, str]:
    """Returns those of `pids` that listen on the port, each with the address at which it is reached.

    It is empty if another process listens there too, since the kernel could then give a connection to that
    one.
    """
    sockets = {}
    for row, loopback in _listening(port):
        address = _address(row[1].partition(":")[0])
        sockets[f"socket:[{row[9]}]"] = loopback if address.is_unspecified else str(address)
    links = ((pid, proc.link(pid, "fd", fd)) for pid in pids if sockets for fd in proc.numbers(pid, "fd"))
    held = [(pid, link) for pid, link in links if link in sockets]
    return {pid: sockets[link] for pid, link in held} if {link for _, link in held} == set(sockets) else {}


def users_listening(port: int) -> set[int]:
    return {int(row[7]) for row, _ in _listening(port)}


def _listening(port: int) -> Iterator[tuple[list[str], str]]:
    """Yields each listener's row, with its family's loopback address.

    Other network namespaces are not listed.
    """
    for table, loopback in (("tcp", "127.0.0.1"), ("tcp6", "::1")):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            # Listeners come first, and a training node has very many connections after them.
            for row in takewhile(lambda row: row[3] == _LISTENING, map(str.split, islice(lines, 1, None))):
                if row[1].endswith(f":{port:04X}"):
                    yield row, loopback


def _address(digits: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel prints each four bytes as one number, in the machine's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
