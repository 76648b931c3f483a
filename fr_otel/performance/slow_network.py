"""The time that is lost to the network, and the links that lose it.

There are two signs. Ops take longer than they did in this run, even for the rank that comes last and waits
for nobody. Or some links have data on its way for much longer than others that carry as much.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.link_map import Link, LinkMap, Parties
from fr_otel.model.lost_time import LossCause, Part
from fr_otel.model.pace import Transfer
from fr_otel.performance.steps import StepTable

_SLOWER = 1.5
# A busy host adds this much to a small op, and so to a step.
_LEAST_US, _LEAST_SHARE = 2000, 0.05
_RECENT_STEPS = 8
# A link is slow if it is this many times as busy as its like, and for this much more of the time.
_BUSIER, _LEAST_BUSY = 3.0, 0.05


def slow_network(indexed: IndexedJob, table: StepTable) -> Part:
    by_ops = Part(LossCause.SLOW_NETWORK, *_slowed_ops(indexed, table))
    by_links = slow_links(indexed)
    if by_links is None or by_links.share < by_ops.share / 4:
        return by_ops
    return replace(by_links, share=max(by_links.share, by_ops.share))


def slow_links(indexed: IndexedJob) -> Part | None:
    """Names the host at an end of all slow links, or else the one slow pair.

    It needs no table of steps, which loss can leave empty by making the ranks' steps end at different times.
    """
    known = LinkMap(indexed)
    links = [link for link in known.links(lambda route: route.busy) if link.near.node != link.far.node]
    if not links or indexed.job.partial:
        return None
    parties, busiest = Parties(links), max(links, key=lambda link: link.route.busy)
    found = [
        (party, *_slow_at(parties, links, party))
        for party in (parties.of(busiest.near), parties.of(busiest.far))
    ]
    party, slow, usual = max(found, key=lambda one: len(one[1]))
    # A kernel puts off its acknowledgements while its rank is late. That slows only what goes to it.
    if len({parties.of(link.near) == party for link in slow}) < 2:
        return None
    # The rank that waits least still waits for the transfers.
    measured = (rank.pace.steps for rank in indexed.ranks.values() if rank.pace and rank.pace.steps)
    in_transfers = min((sum(one.waited_us) / max(1, sum(one.elapsed_us)) for one in measured), default=0.0)
    share = min(in_transfers - usual, sum(link.route.busy - usual for link in slow), 0.99)
    at_fault = party if len(parties.in_all(slow)) == 1 else None
    ends = parties.own_ends(slow, party) if at_fault is not None else {busiest.near.end, busiest.far.end}
    part = Part(LossCause.SLOW_NETWORK, known.ranks_at(ends), share, links=parties.summary(slow, at_fault))
    return part if share >= _LEAST_SHARE else None


def _slow_at(parties: Parties, links: list[Link], party: object) -> tuple[list[Link], float]:
    """Returns the party's links that are busier than others that carry as much, and those others' share."""
    own = [link for link in links if party in parties.ends(link)]
    least_bytes = max(link.route.bytes_per_s for link in own) / 2
    alike = [
        x.route.busy for x in links if party not in parties.ends(x) and x.route.bytes_per_s >= least_bytes
    ]
    if not alike:
        return [], 0.0
    usual = median(alike)
    return [link for link in own if link.route.busy >= max(_BUSIER * usual, usual + _LEAST_BUSY)], usual


def _shared(indexed: IndexedJob, table: StepTable) -> Iterator[tuple[Sequence[int], list[Transfer]]]:
    """Each kind of op that all its members have measured. One that has not may be the last to come."""
    kinds: dict[tuple[str, str, int | None, tuple[int, ...]], dict[int, Transfer]] = {}
    for rank, steps in table.steps.items():
        for one in steps.transfers:
            ends: tuple[int, ...] = (
                () if one.peer is None else (rank, one.peer) if one.op == "send" else (one.peer, rank)
            )
            kinds.setdefault((one.group, "" if ends else one.op, one.size_bytes, ends), {})[rank] = one
    for (group, _, _, pair), found in kinds.items():
        members = pair or indexed.members(group)
        if len(found) >= len(members) > 1:
            yield members, list(found.values())


def _slowed_ops(indexed: IndexedJob, table: StepTable) -> tuple[tuple[int, ...], float]:
    """The members of the ops that have slowed, and the share of the latest steps that this costs."""
    step_us = median(table.elapsed[-_RECENT_STEPS:])
    lost: dict[int, float] = {}
    grown_us = 0.0
    for members, transfers in _shared(indexed, table):
        now_us = min(one.now_us for one in transfers)
        best = min(transfers, key=lambda one: one.best_us)
        if now_us > max(_SLOWER * best.best_us, best.best_us + _LEAST_US):
            grown_us = max(grown_us, step_us - best.best_step_us)
            for rank in members:
                lost[rank] = lost.get(rank, 0.0) + (now_us - best.best_us) * best.per_step
    worst_us = max(lost.values(), default=0.0)
    # An op that runs beside the work may be slower at no cost.
    share = max(0.0, min(worst_us, grown_us)) / step_us
    if share < _LEAST_SHARE:
        return (), 0.0
    return tuple(sorted(rank for rank, us in lost.items() if 2 * us >= worst_us)), min(share, 0.99)
