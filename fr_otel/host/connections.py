"""The TCP connections and the interfaces of this network namespace, as `ss` and `ip` ask for them."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from fr_otel.host import proc

# From linux/netlink.h, rtnetlink.h, sock_diag.h, inet_diag.h, if_addr.h and if.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP, _INET_DIAG_INFO = 4, 20, 0x301, 2
_GET_LINK, _GET_ADDRESS, _FIRST_OF_DATA = 18, 22, 16
_LINK_NAME, _ADDRESS, _LOCAL_ADDRESS, _RUNNING = 3, 1, 2, 0x40
_SYN_SENT, _LISTEN, _RETRANSMIT_TIMER = 2, 10, 1
# ESTABLISHED, FIN_WAIT1, FIN_WAIT2 and CLOSE_WAIT: the states in which data can flow.
_FLOWING = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
_HEADER, _ENDS, _MESSAGE = (
    struct.Struct("=IHHII"),
    struct.Struct("!4xHH16s16s"),
    struct.Struct("=xBB49xIII4xI"),
)
# Of struct tcp_info. Older kernels give less of it: the times are then 0, and the peer's window is open.
_INFO, _COUNTS_END = struct.Struct("=2xBBB3xI32xI72xQQ32xQQ44xI"), 136
_ABSENT = bytes(_INFO.size - 4) + b"\xff" * 4


class Connection(NamedTuple):
    peer: str
    peer_port: int
    # Only what the peer has acknowledged.
    sent_bytes: int
    received_bytes: int
    local_ip: str = ""
    local_port: int = 0
    # How often in a row the peer's kernel has not answered, and about how long ago the first try was.
    tries: int = 0
    trying_s: float = 0.0
    # How long ago it last sent data, if all of that has been acknowledged.
    answered_s: float | None = None
    # For how long in all it has had data on its way, without the time in which the peer did not read.
    busy_s: float = 0.0
    # It listens and has no room for another connection, so that it answers none.
    is_full: bool = False

    @property
    def peer_ip(self) -> str:
        return self.peer.rpartition(":")[0].strip("[]")


class Sockets(NamedTuple):
    # With those that listen, whose peer's port is 0, and those that have yet to connect.
    connections: dict[str, Connection]
    # The interface of each of this host's addresses, and the interfaces that are off or have no carrier.
    interfaces: dict[str, str]
    down: frozenset[str] = frozenset()


def connections(states: int = _FLOWING) -> dict[str, Connection]:
    """Returns the TCP connections by their names in /proc/PID/fd, such as `socket:[1234]`. Raises OSError."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        request = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
        for message in _dump(_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, request):
            info = _attribute(message[_MESSAGE.size :], _INET_DIAG_INFO)
            if len(info) >= _COUNTS_END:
                name = f"socket:[{_MESSAGE.unpack_from(message)[-1]}]"
                found[name] = _connection(family, message, info + _ABSENT[len(info) :])
    return found


def sockets_of(pids: tuple[int, ...]) -> Sockets | None:
    """Returns the sockets of these processes, or None where the kernel does not tell."""
    held = {proc.link(pid, "fd", number) for pid in pids for number in proc.numbers(pid, "fd")}
    try:
        found = connections(_FLOWING | 1 << _SYN_SENT | 1 << _LISTEN)
        return Sockets({name: found[name] for name in held & found.keys()}, *_interfaces())
    except OSError:
        return None


def _connection(family: int, message: bytes, info: bytes) -> Connection:
    local_port, port, local, peer = _ENDS.unpack_from(message)
    state, timer, expires_ms, waiting, unacknowledged, _ = _MESSAGE.unpack_from(message)
    resent, probes, backoff, pause_us, quiet_ms, sent, received, busy_us, unread_us, window = (
        _INFO.unpack_from(info)
    )
    # A peer that does not read closes its window and may drop data, but its kernel answers each probe.
    tries = max(probes, resent if window or state == _SYN_SENT else 0)
    # The pauses double, and the timer shows how much of the present one is left.
    first_pause_s = pause_us / 1e6 / (2**backoff if timer == _RETRANSMIT_TIMER else 1)
    trying_s = first_pause_s * (2 ** (min(tries, backoff) + 1) - 1) - expires_ms / 1e3
    host = _ip(family, peer)
    return Connection(
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        port,
        sent,
        received,
        _ip(family, local),
        local_port,
        tries,
        max(0.0, trying_s) if tries else 0.0,
        # The kernel counts a connection's opening as one byte.
        quiet_ms / 1e3 if sent > 1 and not unacknowledged else None,
        (busy_us - unread_us) / 1e6,
        # For a listener the two queues are the connections that wait, and its limit for them.
        state == _LISTEN and waiting > unacknowledged,
    )


def _ip(family: int, packed: bytes) -> str:
    return socket.inet_ntop(family, packed if family == socket.AF_INET6 else packed[:4]).removeprefix(
        "::ffff:"
    )


def _interfaces() -> tuple[dict[str, str], frozenset[str]]:
    names, down, addresses = {}, set(), {}
    for message in _dump(socket.NETLINK_ROUTE, _GET_LINK, bytes(16)):
        index, flags = struct.unpack_from("=4xII", message)
        names[index] = _attribute(message[16:], _LINK_NAME).rstrip(b"\0").decode(errors="replace")
        if not flags & _RUNNING:
            down.add(names[index])
    for message in _dump(socket.NETLINK_ROUTE, _GET_ADDRESS, bytes(8)):
        family, index = struct.unpack_from("=B3xI", message)
        if family in (socket.AF_INET, socket.AF_INET6):
            packed = _attribute(message[8:], _LOCAL_ADDRESS) or _attribute(message[8:], _ADDRESS)
            addresses[_ip(family, packed)] = names.get(index, "")
    return addresses, frozenset(down)


def _dump(protocol: int, question: int, request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, protocol) as kernel:
        kernel.settimeout(5)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), question, _REQUEST_A_DUMP, 1, 0) + request)
        while True:
            data, at = kernel.recv(1 << 16), 0
            while at < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, at)
                if kind < _FIRST_OF_DATA:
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
