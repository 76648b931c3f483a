"""Joins the nodes' routes into links between the job's hosts, and says what such links have in common."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.network import Address, BadLinks, End, Network, Route, Shape

_MOST_PAIRS = 8


class Place(NamedTuple):
    """An end of a link. `node` is the first rank of the first node that has this address on this host."""

    end: End
    node: int


class Link(NamedTuple):
    near: Place
    far: Place
    route: Route
    # How long ago the route's `at` was.
    age_s: float


class LinkMap:
    """The links that the nodes have reported. A route that leads to no single node of the job is a stray."""

    def __init__(self, indexed: IndexedJob) -> None:
        self._indexed = indexed
        self.networks: dict[int, Network] = {
            rank.rank: rank.network
            for rank in indexed.ranks.values()
            if rank.network and indexed.seen(rank.rank)
        }
        # Launchers that share a host's network have the same addresses. So may containers on different hosts.
        self._owners: dict[str, dict[str, list[tuple[int, Address]]]] = defaultdict(dict)
        for node, network in self.networks.items():
            for address in network.addresses:
                self._owners[address.ip].setdefault(self.host_of(node), []).append((node, address))

    def host_of(self, node: int) -> str:
        return self._indexed.ranks[node].host or f"the host of rank {node}"

    def owner(self, ip: str, port: int = 0) -> Place | None:
        """Returns the one node that has this address.

        With a port, it does so only if that can be a rank's.
        """
        hosts = self._owners.get(ip, {})
        if len(hosts) != 1:
            return None
        ((host, owners),) = hosts.items()
        if port and not any(address.ports[0] <= port <= address.ports[1] for _, address in owners):
            return None
        return self._place(host, *owners[0])

    def _place(self, host: str, node: int, address: Address) -> Place:
        return Place(End(host, address.ip, address.interface, address.is_down), node)

    def links(self, is_wanted: Callable[[Route], object]) -> Iterator[Link]:
        for node, network in self.networks.items():
            for route in network.routes:
                if is_wanted(route) and (far := self.owner(route.peer, route.port)):
                    host = self.host_of(node)
                    owners = self._owners.get(route.local, {}).get(host) or [(node, Address(route.local))]
                    yield Link(self._place(host, *owners[0]), far, route, network.now - route.at)

    def ranks_at(self, ends: Iterable[End]) -> tuple[int, ...]:
        """The ranks of the nodes that have these addresses."""
        ranks = self._indexed.ranks
        owners = (self._owners.get(end.address, {}).get(end.host, ()) for end in set(ends))
        nodes = {(ranks[node].host, ranks[node].node) for found in owners for node, _ in found}
        return tuple(number for number, rank in ranks.items() if (rank.host, rank.node) in nodes)


class Parties:
    """What the ends of some links stand for: hosts, or nodes if any of the links is within one host."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._by_host = all(link.near.end.host != link.far.end.host for link in links)

    def of(self, place: Place) -> object:
        return place.end.host if self._by_host else place.node

    def ends(self, link: Link) -> frozenset[object]:
        return frozenset((self.of(link.near), self.of(link.far)))

    def in_all(self, links: Sequence[Link]) -> frozenset[object]:
        """Returns the parties that are at an end of every link, which are two for a single pair."""
        return frozenset.intersection(*map(self.ends, links))

    def summary(self, links: Sequence[Link], at_fault: object = None) -> BadLinks:
        pairs = set()
        for link in links:
            near, far = sorted((link.near, link.far), key=lambda end: (self.of(end) != at_fault, end.node))
            pairs.add((near.end, far.end))
        shape = Shape.PAIRS if at_fault is None else Shape.HOST
        return BadLinks(shape, tuple(sorted(pairs))[:_MOST_PAIRS], len(pairs))

    def own_ends(self, links: Sequence[Link], party: object) -> set[End]:
        return {place.end for link in links for place in (link.near, link.far) if self.of(place) == party}
