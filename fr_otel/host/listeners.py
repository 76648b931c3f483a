"""Which processes listen on a TCP port of this machine, from /proc."""

import contextlib
import ipaddress
import os
import struct
from collections.abc import Collection

_LISTENING = "0A"


def listeners(port: int, pids: Collection[int]) -> dict[int, str]:
    """Those of `pids` that listen on the port, each with the address at which it is reached."""
    sockets = _listening_sockets(port)
    found = {}
    for pid in pids if sockets else ():
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError, KeyError):
                    found[pid] = sockets[os.readlink(f"/proc/{pid}/fd/{descriptor}")]
    return found


def _listening_sockets(port: int) -> dict[str, str]:
    """By the name that /proc/PID/fd has for each. Sockets of other network namespaces are not listed."""
    sockets = {}
    for table, loopback in (("tcp", "127.0.0.1"), ("tcp6", "::1")):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}") as lines:
            for fields in map(str.split, lines):
                if fields[3] == _LISTENING and fields[1].endswith(f":{port:04X}"):
                    address = _address(fields[1].partition(":")[0])
                    sockets[f"socket:[{fields[9]}]"] = loopback if address.is_unspecified else str(address)
    return sockets


def _address(digits: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """The kernel prints each four bytes as one number, in the machine's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
