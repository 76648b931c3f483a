"""The TCP connections of this network namespace, with the kernel's count of each one's bytes."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

# From linux/netlink.h, sock_diag.h and inet_diag.h. `ss` asks in the same way.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP, _INET_DIAG_INFO = 4, 20, 0x301, 2
# ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT: the states in which data can flow.
_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
_HEADER, _MESSAGE = struct.Struct("=IHHII"), struct.Struct("!6xH16x16s28x4s")
# tcpi_bytes_acked and tcpi_bytes_received in struct tcp_info.
_COUNTS = struct.Struct("=120xQQ")


class Connection(NamedTuple):
    peer: str
    peer_port: int
    # Only what the peer has acknowledged.
    sent_bytes: int
    received_bytes: int


def connections() -> dict[str, Connection]:
    """By the name that /proc/PID/fd has for each, such as `socket:[1234]`. Raises OSError."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _dump(family):
            port, address, inode = _MESSAGE.unpack_from(message)
            info = _attribute(message[_MESSAGE.size :], _INET_DIAG_INFO)
            if len(info) >= _COUNTS.size:
                host = socket.inet_ntop(family, address if family == socket.AF_INET6 else address[:4])
                host = host.removeprefix("::ffff:")
                peer = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
                name = f"socket:[{struct.unpack('=I', inode)[0]}]"
                found[name] = Connection(peer, port, *_COUNTS.unpack_from(info))
    return found


def _dump(family: int) -> Iterator[bytes]:
    request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        kernel.send(
            _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP, 1, 0) + request
        )
        while True:
            data, at = kernel.recv(1 << 16), 0
            while at < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, at)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield data[at + _HEADER.size : at + length]
                at += length + -length % 4


def _attribute(data: bytes, wanted: int) -> bytes:
    while len(data) >= 4:
        length, kind = struct.unpack_from("=HH", data)
        if kind == wanted:
            return data[4:length]
        data = data[max(4, length + -length % 4) :]
    return b""
