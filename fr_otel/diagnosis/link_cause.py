"""The cause `link` in words, and what the nodes have seen of the network where that singles out no link."""

from collections.abc import Iterable
from dataclasses import replace

from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.link_map import LinkMap
from fr_otel.diagnosis.rdma import with_rdma_signs
from fr_otel.model.network import BadLinks, End, Shape
from fr_otel.model.verdict import Cause, Verdict, VerdictKind
from fr_otel.text import duration, listed, ranks_in_words

_BOTH_ENDS = (
    "check both ends of each dead link and the switches between them; no host is shown to be at fault"
)
_BETWEEN = "check the switches, routes and firewalls between the two sides; no host is shown to be at fault"


def end_in_words(end: End) -> str:
    known = ", ".join(filter(None, (end.interface, end.address)))
    return f"{end.host} ({known})" if known else end.host


def pairs_in_words(links: BadLinks) -> str:
    shown = [f"between {end_in_words(one)} and {end_in_words(other)}" for one, other in links.pairs[:3]]
    return "; ".join(shown) + (f"; and {links.count - 3} more" if links.count > 3 else "")


def hosts_of_ranks(indexed: IndexedJob, ranks: Iterable[int]) -> list[str]:
    found = (indexed.ranks[rank].host for rank in ranks if rank in indexed.ranks)
    return list(dict.fromkeys(filter(None, found)))


def with_link_cause(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    """Adds the network's cause, after the others.

    A dead link replaces those, and weaker signs only fill a gap.
    """
    if verdict.links and verdict.alarming:
        return replace(verdict, cause=_of_dead_links(indexed, verdict.links))
    if verdict.links:
        return replace(verdict, links=None)
    found = verdict.cause
    is_open = verdict.kind in (VerdictKind.ALL_WAITING, VerdictKind.UNKNOWN, VerdictKind.CRASHED)
    if not (found and is_open and found.name in ("link", Cause().name)) or verdict.culprits:
        return verdict
    known = LinkMap(indexed)
    if by_rdma := with_rdma_signs(indexed, known, verdict):
        return by_rdma
    evidence = "; ".join(filter(None, (found.evidence, _silences(indexed, known) if verdict.stalls else "")))
    return replace(verdict, cause=replace(found, evidence=evidence))


def _of_dead_links(indexed: IndexedJob, links: BadLinks) -> Cause:
    lasted = f"for {duration(links.dead_s or 0.0)}"
    if links.shape is Shape.HOST:
        own = list(dict.fromkeys(pair[0] for pair in links.pairs))
        others = listed(dict.fromkeys(pair[1].host for pair in links.pairs), links.count - len(links.pairs))
        down = ", and its interface is down" if own[0].is_down else ""
        where = " and ".join(map(end_in_words, own[:2]))
        return cause("link", f"TCP has had no answer {lasted} between {where} and {others}{down}")
    if links.shape is Shape.PAIRS:
        return cause("link", f"TCP has had no answer {lasted} {pairs_in_words(links)}", advice=_BOTH_ENDS)
    one, other = (f"{listed(hosts_of_ranks(indexed, side))} ({ranks_in_words(side)})" for side in links.sides)
    seen = f"the network is split, with {one} on one side and {other} on the other"
    return cause("link", f"{seen}; TCP has had no answer {lasted} {pairs_in_words(links)}", advice=_BETWEEN)


def _silences(indexed: IndexedJob, known: LinkMap) -> str:
    """The routes that have had no answer for long, whether or not they lead to a node of the job."""
    least_s, found = indexed.job.limits.stall_s / 2, []
    for node, network in known.networks.items():
        for route in network.routes:
            if route.tries and network.now - route.at >= least_s:
                far = known.owner(route.peer, route.port)
                peer = (
                    end_in_words(far.end)
                    if far
                    else f"{route.peer} port {route.port}, which is no known rank's"
                )
                found.append(f"{known.host_of(node)} gets no answer from {peer}")
    return "; ".join(found[:3]) + (f"; and {len(found) - 3} more" if len(found) > 3 else "")
