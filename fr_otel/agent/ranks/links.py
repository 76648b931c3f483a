"""Decides when to read the ranks' sockets and the counters of the node's RDMA ports. It sends nothing."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.movement import sample_after_s, sample_every_s
from fr_otel.agent.ranks.routes import Routes
from fr_otel.diagnosis.dead_links import in_an_op_s
from fr_otel.host.connections import Sockets, sockets_of
from fr_otel.host.infiniband import port_counts
from fr_otel.model.network import Network, PortCounts
from fr_otel.model.snapshot import RankSnapshot

_CALM_EVERY_S, _PORTS_EVERY_S = 4.0, 5.0
# A large gloo job has many thousands of sockets. The pause is at least this many times the last reading.
_CALM_REST, _ALERT_REST = 100, 4
# The hook's report of an op's age can be this old.
_OP_LAG_S = 1.0
# On a busy host a reading can be this late.
_LATE_S = 3.0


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
        # The last readings of the ports from before the wait was noticed, each with its time.
        self._calm_ports: deque[tuple[float, tuple[PortCounts, ...]]] = deque(maxlen=3)
        self._waits = False
        self._latest: Network | None = None

    def added_to(self, ranks: Sequence[RankSnapshot], now: float) -> list[RankSnapshot]:
        """The first rank carries it for the node. Once a rank has ended, it stays as it was before."""
        if ranks and not any(rank.ending for rank in ranks):
            waited_s = max(map(in_an_op_s, ranks))
            self._waits = waited_s >= sample_after_s(self._stall_s)
            self._read_sockets(tuple(rank.pid for rank in ranks if rank.pid), now)
            self._read_ports(now)
            self._latest = self._network(waited_s, now)
        return [*(replace(rank, network=self._latest) for rank in ranks[:1]), *ranks[1:]]

    def _network(self, waited_s: float, now: float) -> Network | None:
        routes, began_at = self._routes, now - waited_s - _OP_LAG_S
        # From half the threshold on, the leader looks for a stall and not for lost time.
        traffic = routes.while_running() if waited_s < self._stall_s / 2 else ()
        if not self._waits:
            return Network(routes.addresses, traffic) if routes.addresses else None
        # Time that no reading covers must not turn silence into a proof.
        is_current = now - routes.read_at < 2 * self._every_s() + _LATE_S
        waiting = routes.in_a_wait(began_at) if is_current else ()
        if any(route.tries and now - route.at >= self._stall_s / 2 for route in waiting):
            routes.forget_traffic()
        return Network(routes.addresses, traffic + waiting, now, self._risen_since(began_at))

    def _risen_since(self, began_at: float) -> tuple[PortCounts, ...]:
        earlier = [ports for at, ports in self._calm_ports if at <= began_at]
        before = {port.name: port for ports in earlier[-1:] for port in ports}
        risen = (
            PortCounts(port.name, max(0, port.timeouts - then.timeouts), max(0, port.errors - then.errors))
            for port in self._ports
            if (then := before.get(port.name))
        )
        return tuple(port for port in risen if port.timeouts or port.errors)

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

    def _read_ports(self, now: float) -> None:
        """A driver can hang, so this has a thread of its own."""

        def keep(found: tuple[PortCounts, ...] | None) -> None:
            # A host without ports is not asked again.
            self._ports, self._ports_at = found or (), now if found else math.inf
            if not self._waits:
                self._calm_ports.append((now, self._ports))

        if now >= self._ports_at + _PORTS_EVERY_S:
            self._ports_at = math.inf
            self._loop.in_background(lambda: self._loop.outside.call(port_counts), keep)
