"""Finds the time that a moving job loses, and the rank that keeps it waiting.

Where steps are measured, `lost_time` says what each rank costs. Blocks of ops, which every source has, say
since when and where; without measured steps they alone name the rank.

Where all wait for all, the rank that waits least came last. It is the source only if it did not spend that
time waiting in another group, so ranks are compared by their waits in all groups together.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.walks import reach
from fr_otel.model.lost_time import NOTABLE_SHARE, LossCause, LostTime, Part, Place
from fr_otel.model.pace import SLOTS_SHOWN, Basis, Lag, Lane, Pace, Slot
from fr_otel.model.record import DurationSource
from fr_otel.model.verdict import Confidence, Verdict, VerdictKind
from fr_otel.performance.comparable_ranks import LEAST_DELAY_S, LEAST_SHARE, Peers, find_peers, least_share
from fr_otel.performance.lost_time import Loss, lost_time
from fr_otel.performance.significance import Late, late_ranks
from fr_otel.performance.slow_network import slow_links
from fr_otel.performance.steps import FEWEST_STEPS, StepTable, step_table

_RECENT_BLOCKS = 16
_UNTIMED = {DurationSource.UPPER_BOUND, DurationSource.UNKNOWN}
_NO_SLOT = Slot("", "", None, False, None, 0.0, 0.0, 0.0)


class _Finding(NamedTuple):
    lag: Lag
    # The ranks that it was compared with, and that are not late themselves.
    ahead: frozenset[int]
    sure: bool
    # 0 for the rank's busiest group, where a delay is felt first.
    distance: int


def with_stragglers(indexed: IndexedJob, healthy: Verdict) -> Verdict:
    """Adds lost time and stragglers to the verdict on a job that makes progress, or did until it ended."""
    groups = list(find_peers(indexed))
    findings = [finding for peers in groups for finding in _findings(indexed, peers)]
    # A rank that waits for a late rank only passes the delay on.
    victims = {rank for ahead in {finding.ahead for finding in findings} for rank in ahead}
    best: dict[int, _Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.distance, not finding.sure)):
        if finding.lag.rank not in victims:
            best.setdefault(finding.lag.rank, finding)
    table = step_table(indexed)
    loss = lost_time(indexed, table, best.keys()) if table and len(table.numbers) >= FEWEST_STEPS else None
    if loss:
        unmeasured = {rank: finding for rank, finding in best.items() if rank not in loss.table.steps}
        best = {rank: _by_steps(indexed, loss, rank, best.get(rank)) for rank in loss.slow} | unmeasured
    worst = max((finding.lag.share for finding in best.values()), default=0.0)
    # Nobody waits for a slow rank while another is far slower.
    least = max(worst / 2, NOTABLE_SHARE if loss else 0.0)
    named = [f for f in best.values() if f.lag.share >= least and indexed.excuse(f.lag.rank) is None]
    parts = loss.parts if loss else list(filter(None, [slow_links(indexed)]))
    if late := [f.lag for f in named if not (loss and f.lag.rank in loss.slow)]:
        cause = (
            LossCause.SLOW_INPUT if {lag.place for lag in late} == {Place.INPUT} else LossCause.SLOW_WORKER
        )
        part = Part(cause, tuple(sorted(lag.rank for lag in late)), max(lag.share for lag in late))
        parts = sorted((*parts, part), key=lambda part: -part.share)
    lost = LostTime(tuple(parts), len(loss.table.numbers) if loss else 0, _what_is_lacking(indexed, table))
    healthy = replace(healthy, lost_time=lost)
    if not named:
        return healthy
    culprits = tuple(sorted(finding.lag.rank for finding in named))
    waits_for = _who_waits_for_whom(indexed, groups, culprits, worst)
    return replace(
        healthy,
        kind=VerdictKind.STRAGGLER,
        confidence=Confidence.CERTAIN if all(finding.sure for finding in named) else Confidence.INFERRED,
        culprits=culprits,
        waiting=tuple(sorted(waits_for)),
        waits_for=tuple(sorted(waits_for.items())),
        lags=tuple(sorted((finding.lag for finding in named), key=lambda lag: (-lag.share, lag.rank))),
    )


def _what_is_lacking(indexed: IndexedJob, table: StepTable | None) -> str:
    paces = [rank.pace for rank in indexed.ranks.values() if rank.pace]
    if table and len(table.numbers) >= FEWEST_STEPS:
        whole = len(table.steps) >= indexed.world_size
        return "" if whole else f"only {len(table.steps)} of {indexed.world_size} ranks are measured"
    if table:
        return f"too few steps are measured on all ranks: {len(table.numbers)} of the {FEWEST_STEPS} needed"
    if len(indexed.ranks) < 2:
        return "it takes two ranks to compare"
    if any(rank.hides_p2p and not rank.sees_p2p for rank in indexed.ranks.values()):
        return "its sends and recvs are not recorded"
    if any(pace.basis is Basis.GPU and lane.exchanges for pace in paces for lane in pace.lanes):
        return "the work next to an all_to_all is not timed"
    sources = {record.source for rank in indexed.ranks.values() for record in rank.records}
    if any(pace.basis is Basis.ARRIVAL for pace in paces) or (sources and sources <= _UNTIMED):
        return "its ops are not timed, or not yet; on NCCL, TORCH_NCCL_ENABLE_TIMING=1 times them all"
    return f"that takes {FEWEST_STEPS} timed steps, and this data has none"


def _by_steps(indexed: IndexedJob, loss: Loss, rank: int, by_blocks: _Finding | None) -> _Finding:
    table, slow, pace = loss.table, loss.slow[rank], indexed.ranks[rank].pace
    assert pace
    step_s, inferred = fmean(table.elapsed) / 1e6, table.steps[rank].inferred
    if by_blocks:
        # Blocks reach further back than steps do.
        lag = by_blocks.lag
    else:
        group = next((lane.group for lane in pace.lanes), next((slot.group for slot in pace.slots), ""))
        others = [other for peer in slow.peers[:16] if (other := indexed.ranks[peer].pace)]
        lasted_s = step_s * (table.numbers[-1] - table.numbers[0] + 1)
        since = None if inferred else table.numbers[0]
        slot = None if table.basis is Basis.MARKS else _slot(group, pace, others)
        lag = Lag(rank, table.basis, 0.0, None, lasted_s, since, loss.from_start, group, slot)
    delay_s = None if inferred else slow.share * step_s
    lag = replace(lag, basis=table.basis, share=slow.share, step_delay_s=delay_s, place=slow.place)
    # Out of sight there may be a slower rank, for which this one waits too.
    return _Finding(lag, frozenset(slow.peers), len(table.steps) >= indexed.world_size, 0)


def _findings(indexed: IndexedJob, peers: Peers) -> Iterator[_Finding]:
    for waits, least in _comparisons(indexed, peers):
        found = late_ranks(waits, peers.elapsed_us, least)
        ahead = frozenset(waits.keys() - found.keys())
        if not found or not ahead:
            continue
        usual_here = median(_recent_wait(peers, rank) for rank in ahead)
        for rank, late in found.items():
            lag = _lag(peers, rank, late, ahead)
            if peers.basis is not Basis.ARRIVAL:
                # It must come last here. Waiting less in other groups may only mean faster links.
                if usual_here - _recent_wait(peers, rank) < late.share / 4 * _recent_us(peers):
                    continue
                if lag.step_delay_s is None and lag.slot and late.share < LEAST_DELAY_S * lag.slot.per_s:
                    continue
            elif _is_ahead_of_its_gpu(peers.paces[rank], peers.lanes[rank]):
                continue
            # Out of sight there may be a slower rank, for which this one waits too.
            sure = peers.whole and not indexed.job.partial and peers.basis is not Basis.ARRIVAL
            yield _Finding(lag, ahead, sure, peers.paces[rank].lanes.index(peers.lanes[rank]))


def _is_ahead_of_its_gpu(pace: Pace, lane: Lane) -> bool:
    """Whether the host issues its ops more than a step before they end. Then it holds nobody up."""
    blocks = list(zip(lane.here_us, pairwise(lane.steps), strict=False))[-_RECENT_BLOCKS:]
    leads_us = [here_us / (end - start) for here_us, (start, end) in blocks if end > start]
    if not (leads_us and pace.step_s and pace.tick_s):
        return False
    return median(leads_us) / 1e6 > pace.step_s + 2 * pace.tick_s


def _comparisons(indexed: IndexedJob, peers: Peers) -> Iterator[tuple[Mapping[int, Sequence[float]], float]]:
    """Yields sets of ranks with their waits in each block, and the least share that counts there."""
    pace = next(iter(peers.paces.values()))
    least = least_share(pace)
    if peers.basis is not Basis.ARRIVAL:
        yield {rank: peers.sums(rank, lane.waited_us) for rank, lane in peers.lanes.items()}, least or 0.0
        return
    # All see an op end at about the same moment, so even upper bounds compare ranks on different clocks.
    if least is not None and all(lane.here_s for lane in peers.lanes.values()):
        yield {rank: peers.sums(rank, lane.here_us) for rank, lane in peers.lanes.items()}, least
    if not pace.step_s:
        return
    nodes: dict[str, dict[int, Sequence[float]]] = {}
    for rank, lane in peers.lanes.items():
        if node := indexed.ranks[rank].node:
            after_us = (peers.paces[rank].origin_ns - pace.origin_ns) // 1000
            # One step of each block is sampled, and stands for the others.
            arrivals = zip(peers.at_ends(rank, lane.arrived_us), peers.elapsed_us, strict=True)
            waits = [-(at + after_us) * time / (pace.step_s * 1e6) for at, time in arrivals]
            nodes.setdefault(node, {})[rank] = waits
    for on_one_clock in nodes.values():
        if len(on_one_clock) > 1:
            yield on_one_clock, max(LEAST_SHARE, LEAST_DELAY_S / pace.step_s)


def _recent_us(peers: Peers) -> float:
    """Returns the time of the latest blocks, had none of them been unusual."""
    recent = peers.elapsed_us[-_RECENT_BLOCKS:]
    return median(recent) * len(recent)


def _recent_wait(peers: Peers, rank: int) -> float:
    """Returns the rank's wait in this group over the latest blocks, without its longest."""
    recent = sorted(peers.sums(rank, peers.lanes[rank].here_us)[-_RECENT_BLOCKS:])
    return sum(recent[:-1]) + recent[-2 if len(recent) > 1 else 0]


def _lag(peers: Peers, rank: int, late: Late, ahead: Iterable[int]) -> Lag:
    pace, lane = peers.paces[rank], peers.lanes[rank]
    steps = dict(zip((lane.first_seq, *lane.seqs), lane.steps, strict=False))
    since_step = steps.get(peers.seqs[late.since], -1)
    # The median step leaves out hiccups, but also a delay that comes only now and then.
    step_s = pace.step_s
    if step_s and len(lane.steps) > _RECENT_BLOCKS:
        count = lane.steps[-1] - lane.steps[-_RECENT_BLOCKS - 1]
        mean_s = sum(lane.elapsed_us[-_RECENT_BLOCKS - 1 : -1]) / 1e6 / max(count, 1)
        step_s = mean_s if step_s < mean_s < 1.5 * step_s else step_s
    return Lag(
        rank,
        peers.basis,
        late.share,
        step_s and late.share * step_s,
        sum(peers.elapsed_us[late.since :]) / 1e6,
        since_step if since_step >= 0 else None,
        late.since <= 1,
        peers.group,
        _slot(peers.group, pace, [peers.paces[other] for other in sorted(ahead)[:16]]),
        Place.INPUT if pace.loading > late.share / 2 else None if peers.basis is Basis.GPU else Place.HOST,
    )


def _slot(group: str, pace: Pace, others: Sequence[Pace]) -> Slot | None:
    """Finds the ops before which the rank works longest, compared with its peers."""
    if pace.basis is Basis.ARRIVAL:
        return next((slot for slot in pace.slots if slot.opens_step), None)
    if pace.basis is Basis.GPU:
        # The device's work is not timed, but the peers' waits show it. Its own short ones may not be listed.
        theirs = [slot for slot in others[0].slots if slot.group == group]
        return max(theirs, key=lambda s: s.inside - (_counterpart(s, pace) or _NO_SLOT).inside, default=None)

    def before(slot: Slot, other: Pace) -> float:
        # One that a peer does not list takes it no longer than the last of its longest.
        unlisted = sorted((listed.before for listed in other.slots), reverse=True)[SLOTS_SHOWN - 1 :]
        return same.before if (same := _counterpart(slot, other)) else next(iter(unlisted), 0.0)

    def extra(slot: Slot) -> float:
        return slot.before - median(before(slot, other) for other in others)

    return max(pace.slots, key=extra, default=None)


def _counterpart(slot: Slot, pace: Pace) -> Slot | None:
    """Finds the peer's slot that plays the same part, perhaps in a group of its own."""
    same = [other for other in pace.slots if other[1:5] == slot[1:5]]
    return min(same, key=lambda other: other.group != slot.group, default=None)


def _who_waits_for_whom(
    indexed: IndexedJob, groups: Sequence[Peers], culprits: Sequence[int], share: float
) -> dict[int, int]:
    """Returns each waiting rank's next rank on the way to a culprit.

    The delay is followed along the culprits' pipelines, then through the groups in which the waits show,
    and then through any group.
    """
    groups_of: dict[int, list[Peers]] = {}
    for peers in sorted(groups, key=lambda peers: len(peers.lanes)):
        for rank in peers.lanes:
            groups_of.setdefault(rank, []).append(peers)
    partners = {
        rank.rank: [other for other in rank.pace.partners if indexed.seen(other)]
        for rank in indexed.ranks.values()
        if rank.pace
    }
    waits_for = {rank: source for rank, source in reach(partners, culprits).items() if source is not None}
    reached, sources = [*culprits, *waits_for], set(culprits)
    for least in (share * 0.6, share / 4, -math.inf):
        done: set[int] = set()
        for source in reached:
            for peers in groups_of.get(source, ()):
                if id(peers) in done:
                    continue
                done.add(id(peers))
                bar = _recent_wait(peers, source) + least * _recent_us(peers)
                for rank in peers.lanes:
                    if rank not in waits_for and rank not in sources and _recent_wait(peers, rank) >= bar:
                        waits_for[rank] = source
                        reached.append(rank)
    return waits_for
