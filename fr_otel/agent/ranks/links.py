"""Decides when to read the ranks' sockets and the counters of the node's RDMA ports. It sends nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.movement import sample_after_s, sample_every_s
from fr_otel.agent.ranks.routes import Routes
from fr_otel.host.connections import Sockets, sockets_of
from fr_otel.host.infiniband import port_counts
from fr_otel.model.network import Network, PortCounts
from fr_otel.model.snapshot import RankSnapshot

_CALM_EVERY_S, _PORTS_EVERY_S = 4.0, 5.0
# A large gloo job has many thousands of sockets. The pause is at least this many times the last reading.
_CALM_REST, _ALERT_REST = 100, 4
# The hook's report of an op's age can be this old.
_OP_LAG_S = 1.0


class Links:
    """Holds the latest readings, and when the next are due. Only the loop's thread calls it."""

    def __init__(self, loop: Loop, stall_s: float, store_port: int | None) -> None:
        self._loop = loop
        self._stall_s = stall_s
        self._routes = Routes(store_port)
        # When the last reading of each kind began. It is infinite while one is under way.
        self._sockets_at = self._ports_at = -math.inf
        self._took_s = 0.0
        self._ports: tuple[PortCounts, ...] = ()
        self._ports_before: dict[str, PortCounts] = {}
        self._waits = False
        self._latest: Network | None = None

    def added_to(self, ranks: Sequence[RankSnapshot], now: float) -> list[RankSnapshot]:
        """The first rank carries it for the node. Once a rank has ended, it stays as it was before."""
        if ranks and not any(rank.ending for rank in ranks):
            waited_s = max(rank.longest_wait_s for rank in ranks)
            waited, self._waits = self._waits, waited_s >= sample_after_s(self._stall_s)
            if waited and any(route.tries for route in (self._latest or Network()).routes):
                self._routes.forget_traffic()
            self._read_sockets(tuple(rank.pid for rank in ranks if rank.pid), now)
            self._read_ports(is_calm=waited_s < _OP_LAG_S, now=now)
            self._latest = self._network(now - waited_s - _OP_LAG_S, now)
        return [*(replace(rank, network=self._latest) for rank in ranks[:1]), *ranks[1:]]

    def _network(self, wait_began_at: float, now: float) -> Network | None:
        routes = self._routes
        if not self._waits:
            return Network(routes.addresses, routes.while_running()) if routes.addresses else None
        risen = (
            PortCounts(
                port.name, max(0, port.timeouts - before.timeouts), max(0, port.errors - before.errors)
            )
            for port in self._ports
            if (before := self._ports_before.get(port.name))
        )
        ports = tuple(port for port in risen if port.timeouts or port.errors)
        # Time that no reading covers must not turn silence into a proof.
        is_current = now - routes.read_at < 2 * self._every_s() + 1
        return Network(routes.addresses, routes.in_a_wait(wait_began_at) if is_current else (), now, ports)

    def _every_s(self) -> float:
        if self._waits:
            return max(sample_every_s(self._stall_s) / 2, _ALERT_REST * self._took_s)
        return max(min(_CALM_EVERY_S, self._stall_s / 2), _CALM_REST * self._took_s)

    def _read_sockets(self, pids: tuple[int, ...], now: float) -> None:
        outside = self._loop.outside

        def keep(found: tuple[Sockets | None, float] | None) -> None:
            self._sockets_at = now
            if found and found[0]:
                # One reading that a busy host has held up does not put off the next by much.
                self._took_s = min(found[1] - now, 2 * self._took_s + 0.01)
                self._routes.see(found[0], found[1])

        if now >= self._sockets_at + self._every_s():
            self._sockets_at = math.inf
            self._loop.in_background(lambda: (outside.call(sockets_of, pids), outside.now()), keep)

    def _read_ports(self, is_calm: bool, now: float) -> None:
        """A driver can hang, so this has a thread of its own."""

        def keep(found: tuple[PortCounts, ...] | None) -> None:
            # A host without ports is not asked again.
            self._ports, self._ports_at = found or (), now if found else math.inf
            if is_calm or not self._ports_before:
                self._ports_before = {port.name: port for port in self._ports}

        if now >= self._ports_at + _PORTS_EVERY_S:
            self._ports_at = math.inf
            self._loop.in_background(lambda: self._loop.outside.call(port_counts), keep)
