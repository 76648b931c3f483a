"""The sockets of a simulated job. Its nodes form a ring, as in an all_reduce, and node N has 10.2.0.N."""

import math

from fr_otel.host.connections import Connection, Sockets

_PORT, _TRACKERS_PORT = 40000, 5000


class Ring:
    """`nodes` has each node's ranks. The program's `cut` is dead during any op that takes over a second."""

    def __init__(self, trace, nodes):
        self._trace, self._nodes = trace, nodes
        # The ring follows the program's own numbers, so that renumbering does not change it.
        own = {number: rank for rank, number in enumerate(trace.numbers)}
        self._order = sorted(range(len(nodes)), key=lambda node: own[nodes[node][0]])
        self._sides = [
            {node for node, ranks in enumerate(nodes) if own[ranks[0]] in side} for side in trace.program.cut
        ]

    def _is_cut(self, one, other):
        return any(one in a and other in b for a, b in zip(self._sides, self._sides[::-1], strict=True))

    def sockets(self, node, now):
        place, ip = self._order.index(node), f"10.2.0.{node}"
        peers = {self._order[(place + step) % len(self._order)] for step in (-1, 1)} - {node}
        found = {f"socket:[{100 + peer}]": self._connection(node, peer, now) for peer in peers}
        if "logger" in self._trace.program.background:
            # Its server is on a node of the job and behind a firewall, which says nothing of the ops.
            server = f"10.2.0.{self._order[0]}:{_TRACKERS_PORT}"
            found["socket:[99]"] = Connection(server, _TRACKERS_PORT, 0, 0, ip, _PORT + 1, *_tries(now))
        return Sockets(found, {ip: "eth1"})

    def _connection(self, node, peer, now):
        ranks = self._trace.ranks
        calls = [
            (began_at, call)
            for call in ranks[self._nodes[node][0]].issued(now)
            if not call.in_background and len(call.parts) > 1
            if (began_at := max(part.reached_at for part in call.parts.values())) <= now
        ]
        sent_at, last = max(calls, key=lambda pair: pair[0], default=(0.0, None))
        one = Connection(f"10.2.0.{peer}:{_PORT}", _PORT, 1000 * len(calls), 0, f"10.2.0.{node}", _PORT)
        if last and last.op.transfer_s > 1 and now < last.ended_at and self._is_cut(node, peer):
            tries, trying_s = _tries(now - sent_at)
            return one._replace(sent_bytes=one.sent_bytes - 1000, tries=tries, trying_s=trying_s)
        # A peer that does not read leaves data unsent, and its kernel answers each probe at once.
        if any(ranks[rank].span_at(now).how == "stop" for rank in self._nodes[peer]):
            return one._replace(tries=int(now) % 2)
        return one._replace(answered_s=now - sent_at)


def _tries(seconds):
    return int(math.log2(1 + seconds / 0.2)), seconds
