"""Pure: a node's addresses and its routes to other hosts, from readings of its ranks' sockets."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from fr_otel.host.connections import Connection, Sockets
from fr_otel.model.network import FEWEST_TRIES, PROVING_TRIES, Address, Route
from fr_otel.text import printable

# Of each kind. A host with more dead routes than this is named by the hosts at their other ends.
_MOST = 8
_TRAFFIC_WINDOW_S = 20.0
_LEAST_BUSY = 0.0005
_NO_HOST = ("0.0.0.0", "::", "::1")

# The node's own address, and the peer's.
_Ends = tuple[str, str]


class _Seen(NamedTuple):
    connection: Connection
    # When the first of its unanswered tries was made, and when it last sent what was then acknowledged.
    trying_since: float | None
    answered_at: float


class Routes:
    """Holds the latest reading of each connection, and the recent traffic of each route."""

    def __init__(self, store_port: int | None) -> None:
        self.addresses: tuple[Address, ...] = ()
        self.read_at = -math.inf
        # The store is no part of the ops, and may be on another network.
        self._store_port = store_port
        self._seen: dict[str, _Seen] = {}
        # An IPv6 address goes away when its interface is turned off, so the earlier ones are kept.
        self._interfaces: dict[str, str] = {}
        # The start of each interval, and each route's seconds and bytes in it.
        self._traffic: deque[tuple[float, dict[_Ends, tuple[float, int]]]] = deque()

    def see(self, sockets: Sockets, now: float) -> None:
        self._interfaces |= sockets.interfaces
        own = {
            name: one
            for name, one in sockets.connections.items()
            if self._store_port not in (one.peer_port, one.local_port)
            and one.local_ip not in _NO_HOST
            and not one.local_ip.startswith("127.")
        }
        self.addresses = self._addresses(list(own.values()), sockets.down)
        remote = {n: one for n, one in own.items() if one.peer_port and one.peer_ip not in sockets.interfaces}
        self._add_traffic(remote, now)
        self._seen = {name: self._follow(self._seen.get(name), one, now) for name, one in remote.items()}
        self.read_at = now

    def _addresses(self, own: list[Connection], down: frozenset[str]) -> tuple[Address, ...]:
        """An address with a full listener is left out, since its silence says nothing of its link."""
        ports: dict[str, list[int]] = defaultdict(list)
        for one in own:
            ports[one.local_ip].append(one.local_port)
        found = []
        for ip in sorted(ports.keys() - {one.local_ip for one in own if one.is_full})[: 2 * _MOST]:
            name = self._interfaces.get(ip, "")
            found.append(Address(ip, printable(name, 20), name in down, (min(ports[ip]), max(ports[ip]))))
        return tuple(found)

    def _follow(self, before: _Seen | None, one: Connection, now: float) -> _Seen:
        answered_at, since = (before.answered_at, before.trying_since) if before else (-math.inf, None)
        if before and (one.sent_bytes != before.connection.sent_bytes or one.tries < before.connection.tries):
            answered_at, since = self.read_at, None
        if one.answered_s is not None:
            answered_at = now - one.answered_s
        if one.tries and since is None:
            since = max(now - one.trying_s, answered_at)
        return _Seen(one, since if one.tries else None, answered_at)

    def _add_traffic(self, remote: dict[str, Connection], now: float) -> None:
        """A route is as busy as its busiest connection, since they work side by side."""
        if not self._seen:
            return
        used: dict[_Ends, tuple[float, int]] = {}
        for name, one in remote.items():
            if before := self._seen.get(name):
                busy_s, sent = used.get((one.local_ip, one.peer_ip), (0.0, 0))
                used[one.local_ip, one.peer_ip] = (
                    max(busy_s, one.busy_s - before.connection.busy_s),
                    sent + one.sent_bytes - before.connection.sent_bytes,
                )
        self._traffic.append((self.read_at, used))
        while len(self._traffic) > 1 and self._traffic[1][0] < now - _TRAFFIC_WINDOW_S:
            self._traffic.popleft()

    def forget_traffic(self) -> None:
        """A link that was dead for a while must not pass for a slow one afterwards."""
        self._traffic.clear()

    def while_running(self) -> tuple[Route, ...]:
        """The busiest routes."""
        seconds = self.read_at - self._traffic[0][0] if self._traffic else 0.0
        totals: dict[_Ends, tuple[float, float]] = {}
        for _, used in self._traffic if seconds > 0 else ():
            for ends, (busy_s, sent) in used.items():
                busy, rate = totals.get(ends, (0.0, 0.0))
                totals[ends] = busy + busy_s / seconds, rate + sent / seconds
        found = (
            Route(*ends, busy=round(min(1.0, max(busy, _LEAST_BUSY)), 4), bytes_per_s=round(rate))
            for ends, (busy, rate) in totals.items()
            if rate > 0
        )
        return tuple(sorted(found, key=lambda route: -route.busy)[:_MOST])

    def in_a_wait(self, began_at: float) -> tuple[Route, ...]:
        """The routes that get no answer, and those that have carried data since the wait began."""
        by_ends: dict[_Ends, list[_Seen]] = defaultdict(list)
        for seen in self._seen.values():
            by_ends[seen.connection.local_ip, seen.connection.peer_ip].append(seen)
        silent, answered = [], []
        for ends, same in sorted(by_ends.items()):
            answered_at = max(seen.answered_at for seen in same)
            if stuck := [seen for seen in same if seen.connection.tries >= FEWEST_TRIES]:
                # While another connection gets through, the link is at worst lossy.
                since = max(answered_at, min(seen.trying_since or self.read_at for seen in stuck))
                tries = min(PROVING_TRIES, max(seen.connection.tries for seen in stuck))
                silent.append(
                    Route(*ends, max(s.connection.peer_port for s in stuck), tries, round(since, 1))
                )
            elif answered_at >= began_at:
                answered.append(Route(*ends, at=round(answered_at, 1)))
        return *silent[:_MOST], *sorted(answered, key=lambda route: -route.at)[:_MOST]
