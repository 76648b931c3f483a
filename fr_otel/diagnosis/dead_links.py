"""Finds the dead links that keep ranks inside their ops, from the nodes' TCP state.

A link is dead when TCP tries again and again and the peer's kernel answers nothing. A host at an end of all
dead links is the culprit. One pair, or two sides, leave open which end is at fault, so nobody is named.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.link_map import Link, LinkMap, Parties, Place
from fr_otel.model.network import PROVING_TRIES, End, Shape
from fr_otel.model.snapshot import BLOCKED, RankSnapshot, RankState
from fr_otel.model.verdict import Confidence, Verdict, VerdictKind

# What was sent this much later than the first unanswered try was sent after the link had died.
_CLEARLY_LATER_S = 2.0


def in_an_op_s(rank: RankSnapshot) -> float:
    """Returns for how long the rank has been in an op, or in init_process_group, where gloo connects."""
    return (rank.quiet_s or 0.0) if rank.state is RankState.INITIALIZING else rank.longest_wait_s


def _only_waits(indexed: IndexedJob, rank: RankSnapshot) -> bool:
    """A hook that falls silent for a moment does not change what holds its rank inside the op."""
    is_blocked = rank.state is RankState.RUNNING and rank.thread_state in BLOCKED
    is_inside = in_an_op_s(rank) >= indexed.skew_s and not indexed.computing(rank.rank)
    return is_inside and (is_blocked or rank.state is RankState.SILENT)


def _may_be_the_network(indexed: IndexedJob, finding: Verdict, held_up: Sequence[int]) -> bool:
    # A link of a node that is out of sight could change who is at fault.
    if indexed.job.partial or not finding.stalls or finding.mismatch:
        return False
    # A machine's own report of a fault says more.
    if any(signal.kind != "ras" for rank in indexed.ranks.values() for signal in rank.health):
        return False
    # An op ends for a sender once its kernel has the data. The receiver then seems to be left behind.
    return finding.kind is VerdictKind.ALL_WAITING or (
        finding.kind in (VerdictKind.ABSENT, VerdictKind.UNRESPONSIVE, VerdictKind.UNKNOWN)
        and all(indexed.seen(rank) and _only_waits(indexed, indexed.ranks[rank]) for rank in held_up)
    )


def with_dead_links(indexed: IndexedJob, finding: Verdict) -> Verdict:
    held_up = finding.awaited or finding.suspects
    if not _may_be_the_network(indexed, finding, held_up):
        return finding
    known = LinkMap(indexed)
    dead = list(known.links(lambda route: route.tries))
    # Under a short timeout the verdict is due before the threshold.
    stall_s = indexed.job.limits.stall_s
    least_s = min(stall_s, finding.stalls[0].record.age_s or stall_s) / 2
    lasting = [link for link in dead if link.age_s >= least_s]
    at_their_ends = known.ranks_at(place.end for link in lasting for place in (link.near, link.far))
    if set(at_their_ends).isdisjoint((*held_up, *finding.waiting)):
        return finding

    parties, living = Parties(dead), list(known.links(lambda route: not (route.tries or route.busy)))
    at_fault = _at_fault(parties, dead, lasting, living)
    found = replace(
        parties.summary(lasting, at_fault),
        dead_s=max(link.age_s for link in lasting),
        is_proven=any(
            link.route.tries >= PROVING_TRIES and link.age_s >= stall_s - indexed.skew_s for link in lasting
        ),
    )
    culprits = () if at_fault is None else known.ranks_at(parties.own_ends(lasting, at_fault))
    if not culprits and len(parties.in_all(lasting)) < 2:
        sides = map(known.ranks_at, _sides(parties, lasting, living) or _sides(parties, lasting, ()))
        if ranked := sorted(sides, key=lambda side: (len(side), side)):
            found = replace(found, shape=Shape.PARTITION, sides=tuple(ranked))
    return replace(
        finding,
        kind=VerdictKind.ALL_WAITING,
        confidence=Confidence.INFERRED,
        culprits=culprits,
        suspects=() if culprits else at_their_ends,
        waiting=tuple(sorted({*finding.waiting, *held_up}.difference(culprits))),
        awaited=held_up,
        reason="",
        links=found,
    )


def _at_fault(parties: Parties, dead: list[Link], lasting: list[Link], living: list[Link]) -> object:
    """The party at an end of all dead links. Of a pair, that is the only end whose interface is down."""
    candidates = parties.in_all(dead)
    if len(parties.in_all(lasting)) == 2:
        down = [one for one in candidates if any(end.is_down for end in parties.own_ends(lasting, one))]
        return down[0] if len(down) == 1 else None
    for party in candidates:
        # If others still reach it on that interface, the fault is somewhere between the two sides.
        ends, dead_s = parties.own_ends(lasting, party), min(link.age_s for link in lasting)
        cut = set(map(parties.ends, dead))
        later = (x for x in living if x.age_s < dead_s - _CLEARLY_LATER_S and parties.ends(x) not in cut)
        if not any(len(parties.ends(x)) == 2 and ends & {x.near.end, x.far.end} for x in later):
            return party
    return None


def _sides(parties: Parties, dead: Sequence[Link], living: Sequence[Link]) -> tuple[list[End], ...]:
    """Returns the two sides that the dead links lie between, if only one split fits all the links."""
    cut = set(map(parties.ends, dead))
    places: dict[object, set[Place]] = defaultdict(set)
    neighbours: dict[object, set[tuple[object, bool]]] = defaultdict(set)
    for link in (*dead, *living):
        for one, other in ((link.near, link.far), (link.far, link.near)):
            places[parties.of(one)].add(one)
            neighbours[parties.of(one)].add((parties.of(other), parties.ends(link) in cut))
    reached = [parties.of(dead[0].near)]
    side_of = {reached[0]: False}
    for party in reached:
        for neighbour, is_cut in neighbours[party]:
            if neighbour not in side_of:
                reached.append(neighbour)
            if side_of.setdefault(neighbour, side_of[party] ^ is_cut) != side_of[party] ^ is_cut:
                return ()
    if not all(ends <= side_of.keys() for ends in cut):
        return ()
    return tuple(
        [place.end for party in reached if side_of[party] is side for place in places[party]]
        for side in (False, True)
    )
