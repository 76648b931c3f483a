"""A verdict's graph, rank by rank: the op that each rank waits in, and the ranks that it waits for there.

The message, the report and `top` all read this, so that none of them can show a wait that another does not.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from fr_otel.model.verdict import Outsider, Part, Stall, Verdict, VerdictKind


class RankWait(NamedTuple):
    # None where the verdict has no op for it, as for a rank that a slow one keeps waiting in every step.
    stall: Stall | None
    # Empty where no rank is seen to hold it up.
    targets: tuple[int, ...]
    # The data does not show that its op needs the targets. They follow from the rest of the verdict.
    is_inferred: bool = False
    # The processes of other worlds that it waits for.
    outsiders: tuple[Outsider, ...] = ()


def _with_outsiders(verdict: Verdict, wait: RankWait) -> RankWait:
    """Adds the processes of other worlds that its op lacks, or else those at which the waiting ends."""
    op = wait.stall and wait.stall.record[:3]
    absent = tuple(one for one in verdict.outsiders if one.absent_from and one.absent_from[:3] == op)
    ends = tuple(one for one in verdict.outsiders if one.part is not Part.WAITING)
    absent_ends = tuple(one for one in absent if one in ends)
    if wait.targets or not (absent or ends):
        return wait._replace(outsiders=absent_ends)
    return wait._replace(outsiders=absent_ends or absent or ends, is_inferred=not absent)


def wait_graph(verdict: Verdict) -> dict[int, RankWait]:
    """Returns the wait of each waiting rank. Those in the op that is nearest to the cause come first."""
    stalls, next_ranks = verdict.stalls, dict(verdict.waits_for)
    culprits, ends = set(verdict.culprits), {*verdict.culprits, *verdict.awaited}
    holders = [frozenset(stall.holders) for stall in stalls]
    indexes_of: dict[int, list[int]] = defaultdict(list)
    for index, stall in enumerate(stalls):
        for rank in stall.waiting:
            indexes_of[rank].append(index)

    def in_stall(index: int, next_rank: int | None, is_culprit: bool, is_queued: bool) -> RankWait:
        stall, holding = stalls[index], frozenset[int]() if is_queued else holders[index]
        if next_rank in ends & holding:
            return RankWait(stall, tuple(sorted(ends & holding)))
        if next_rank is not None:
            return RankWait(stall, (next_rank,), is_inferred=next_rank not in holders[index])
        if holding:
            return RankWait(stall, tuple(sorted(holding & culprits or holding & ends or holding)))
        if not is_culprit and (named := culprits.intersection(stall.members)):
            # They issued another op, left no data, or are named for their machine.
            return RankWait(stall, tuple(sorted(named)), is_inferred=verdict.mismatch is None)
        return RankWait(stall, tuple(sorted(ends.intersection(stall.unseen))), is_inferred=True)

    # A thousand ranks in one op share one answer.
    @cache
    def shared_wait(index: int, next_rank: int | None, is_culprit: bool, is_queued: bool) -> RankWait:
        wait = in_stall(index, next_rank, is_culprit, is_queued)
        return _with_outsiders(verdict, wait) if verdict.outsiders else wait

    def without_stall(rank: int) -> RankWait:
        if rank in next_ranks:
            return RankWait(None, (next_ranks[rank],))
        is_behind = rank not in ends and verdict.kind is not VerdictKind.DEADLOCK
        return RankWait(None, verdict.culprits or verdict.awaited if is_behind else (), is_inferred=True)

    waits = {}
    for rank, indexes in indexes_of.items():
        # A rank may have several ops open. The one that counts leads on to the cause, and is not queued.
        next_rank, reached = next_ranks.get(rank), [i for i in indexes if rank not in holders[i]]
        if next_rank is None:
            leading = [i for i in reached if holders[i] and not verdict.mismatch]
        else:
            leading = [i for i in (*reached, *indexes) if next_rank in holders[i]]
        index = (leading or reached or indexes)[0]
        waits[rank] = shared_wait(index, next_rank, rank in culprits, rank in holders[index])
    if verdict.kind is VerdictKind.ALL_STUCK and verdict.outsiders:
        # These are in no op, but wait for a reply.
        waits |= dict.fromkeys(verdict.awaited, _with_outsiders(verdict, RankWait(None, ())))
    return waits | {rank: without_stall(rank) for rank in verdict.waiting if rank not in waits}


class MissedOp(NamedTuple):
    """A stalled op, as seen from one of its members that does not wait in it."""

    stall: Stall
    is_absent: bool = False


def missed_ops(verdict: Verdict) -> dict[int, MissedOp]:
    """Returns for each rank the nearest stalled op that lacks it, or else one in which it has a part."""
    found: dict[int, MissedOp] = {}
    nearest_last = verdict.stalls[::-1]
    for stall in nearest_last:
        found |= dict.fromkeys(stall.members, MissedOp(stall))
    for stall in nearest_last:
        is_the_last_member = len(stall.waiting) + 1 == len(stall.members)
        found |= dict.fromkeys(
            (*stall.behind, *(stall.unseen if is_the_last_member else ())), MissedOp(stall)
        )
    for stall in nearest_last:
        found |= dict.fromkeys(stall.absent, MissedOp(stall, is_absent=True))
    return found
