"""Whom ranks wait for when their ops' members are not known: the ranks that do not wait, or wait elsewhere.

Stacks and logs often show no more than that. Nothing that follows from it is more than inferred.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fr_otel.diagnosis.blocked_on import what_holds
from fr_otel.diagnosis.branches import SourceOrder, singles_out
from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.graph import Chains
from fr_otel.diagnosis.indexed_job import STARTING, IndexedJob, has_timed_out, last_state
from fr_otel.diagnosis.stacks import (
    blocking_call,
    call_path,
    is_in_ddp,
    place_in_code,
    users_frames,
    without_ours,
)
from fr_otel.model.history import BranchKind
from fr_otel.model.record import UNKNOWN_GROUP, UNKNOWN_OP
from fr_otel.model.snapshot import BlockKind, RankSnapshot, RankState
from fr_otel.model.verdict import Cause, VerdictKind

_MESSAGES = re.compile(r"send|recv|p2p|pipelin|coalesced")
_UNRESPONSIVE = (RankState.SILENT, RankState.STOPPED)


class Guess(NamedTuple):
    kind: VerdictKind
    # The culprits; for an unknown verdict, the suspects.
    ranks: Collection[int]
    reason: str = ""
    cause: Cause | None = None
    # Where these are not the same ranks.
    awaited: Collection[int] = ()


def _numbers(ranks: Collection[RankSnapshot]) -> list[int]:
    return sorted(rank.rank for rank in ranks)


def by_elimination(chains: Chains) -> Guess:
    indexed = chains.indexed
    seen = [rank for rank in indexed.ranks.values() if indexed.seen(rank.rank)]
    waiting = [rank for rank in seen if rank.rank in chains.waits.of]
    free = [rank for rank in seen if rank.rank not in chains.waits.of]
    if halted := [rank for rank in free if last_state(rank) in (*_UNRESPONSIVE, *STARTING)]:
        silent = any(last_state(rank) in _UNRESPONSIVE for rank in halted)
        return Guess(VerdictKind.UNRESPONSIVE if silent else VerdictKind.ABSENT, _numbers(halted))
    by_stacks = all(rank.stack and rank.in_distributed for rank in waiting) and not indexed.on_record
    if by_stacks and (found := _by_stacks(indexed, waiting, free)):
        return found
    if len(free) == 1 and not (
        by_stacks or indexed.missing or indexed.moving(free[0].rank) or _is_an_excerpt(indexed)
    ):
        reason = "the data does not say whom the others wait for, but no other rank can be the cause"
        return Guess(VerdictKind.ABSENT, _numbers(free), reason)
    unread = () if indexed.job.partial and indexed.on_record else indexed.missing
    reason = "the data does not say which ranks the op needs"
    if unread and not indexed.on_record:
        reason = "a rank of which nothing is known here may be the cause"
    return Guess(
        VerdictKind.UNKNOWN, [*_numbers(free), *unread], reason if free or unread else "every rank waits"
    )


def _is_an_excerpt(indexed: IndexedJob) -> bool:
    return indexed.job.partial and not indexed.on_record


def in_different_ops(indexed: IndexedJob) -> Guess | None:
    """Finds ranks of one group that have timed out in different ops. Sends and recvs are numbered apart."""
    groups: dict[str, dict[tuple[str, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank in indexed.ranks.values():
        for record in rank.records[:1]:
            if has_timed_out(rank, record) and not _MESSAGES.search(record.op):
                # In a job of two ranks, every group has both.
                groups["" if indexed.world_size == 2 else record.group][record.op, record.seq].append(
                    rank.rank
                )
    for group, ops in groups.items():
        names, numbers = {op for op, _ in ops} - {"", UNKNOWN_OP}, {seq for _, seq in ops} - {0}
        if group != UNKNOWN_GROUP and max(len(names), len(numbers)) > 1:
            most = max(map(len, ops.values()))
            few = [rank for ranks in ops.values() if len(ranks) < most for rank in ranks]
            why = cause("op_mismatch", "ranks have timed out in different ops, so they have parted before")
            return Guess(VerdictKind.UNKNOWN, few, "the log does not show which side has left the path", why)
    return None


def _by_stacks(indexed: IndexedJob, waiting: list[RankSnapshot], free: list[RankSnapshot]) -> Guess | None:
    gone = [rank for rank in free if rank.state is RankState.ENDED]
    away = [rank for rank in free if without_ours(rank.stack)]
    lost = [rank for rank in indexed.ranks.values() if rank.state is RankState.LOST]
    whole = len(waiting) + len(gone) + len(away) == indexed.world_size
    if 0 < 2 * len(lost) <= indexed.world_size:
        return Guess(VerdictKind.UNRESPONSIVE, _numbers(lost), "it does not answer NCCL's RAS")
    if found := _lone_call(waiting, away) or (_holds_their_lock(waiting, away) if whole else None):
        return found._replace(awaited=_numbers(away))
    if not away:
        if 0 < len(gone) <= len(waiting):
            return Guess(VerdictKind.ABSENT, _numbers(gone))
        return _all_wait(waiting) if whole and not gone else None
    # Ranks that may be waiting for their GPUs do not count against one that surely is not.
    surely = [rank for rank in away if rank.in_distributed is False]
    named = surely or away
    alike = len({frame.function for rank in named for frame in users_frames(rank.stack)[:1]}) <= 1
    few = 2 * len(named) < len(waiting) + len(away) or (len(named) == 1 and indexed.world_size == 2)
    # A Ctrl-C finds a healthy job anywhere, so one look must be at the whole job.
    seen_twice = all(rank.stack_unchanged_s is not None for rank in named)
    by_py_spy = all(rank.stack_source == "py-spy" for rank in named)
    one_of_all = whole and (by_py_spy or (len(named) == 1 and not indexed.job.partial))
    if alike and few and ((seen_twice and (surely or whole)) or one_of_all):
        return Guess(VerdictKind.ABSENT, _numbers(named))
    return Guess(VerdictKind.UNKNOWN, _numbers(away), "the stacks do not single a rank out")


def _by_place(ranks: Collection[RankSnapshot]) -> list[list[RankSnapshot]]:
    """The largest group first."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[place_in_code(rank.stack)].append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def _all_wait(waiting: Sequence[RankSnapshot]) -> Guess:
    """Guesses where every rank waits.

    A rank whose peer is late waits elsewhere than the rest, and so does one that took another path.
    """
    usual, *others = _by_place(waiting)
    few = [rank for group in others for rank in group]
    if len(few) == 1 < len(usual) and _is_another_collective(few[0], usual[0]):
        theirs = next(iter(users_frames(usual[0].stack)), usual[0].stack[0]).short
        evidence = f"it waits in {blocking_call(few[0].stack)}, and the others at {theirs}"
        skipped = "torch/autograd/" in usual[0].stack[0].file
        why = (
            cause("skipped_step", f"{evidence}, in the backward pass")
            if skipped
            else cause("op_mismatch", evidence)
        )
        return Guess(VerdictKind.MISMATCH, _numbers(few), cause=why)
    return Guess(VerdictKind.UNKNOWN, _numbers(few) if len(few) < len(usual) else (), "every rank waits")


def _is_another_collective(one: RankSnapshot, usual: RankSnapshot) -> bool:
    """Whether one rank waits in another collective than the rest.

    It is not so if either may be one end of a message, or if the one may wait in a subgroup for one of the
    many.
    """
    call = blocking_call(one.stack)
    inner = (f"{frame.file}:{frame.function}" for rank in (one, usual) for frame in rank.stack[:4])
    if not call or call == blocking_call(usual.stack) or any(map(_MESSAGES.search, inner)):
        return False
    caller = next(
        (frame for frame in without_ours(one.stack) if "torch/distributed/" not in frame.file), None
    )
    if caller not in users_frames(one.stack):
        # A library's source is not read.
        return call == "barrier"
    return not any(block.kind is BlockKind.SUBGROUP and block.frame == caller for block in one.blocks)


def _holds_their_lock(waiting: Sequence[RankSnapshot], away: Sequence[RankSnapshot]) -> Guess | None:
    """Finds a rank that waits in an op, further down in the function in which all others wait for a lock."""
    if len(waiting) != 1 or not all((found := what_holds(rank)) and found.name == "lock" for rank in away):
        return None
    for lock in users_frames(away[0].stack)[:1] if away else ():
        if any(f.function == lock.function and f.line > lock.line for f in waiting[0].stack):
            advice = "release the lock before the op, or take it on one rank only"
            why = cause("lock", f"it waits in an op under the lock that {lock.short} takes", advice=advice)
            return Guess(VerdictKind.ABSENT, _numbers(waiting), cause=why)
    return None


def _is_in_a_collective(rank: RankSnapshot) -> bool:
    return is_in_ddp(rank.stack) or not _MESSAGES.search(blocking_call(rank.stack) or "send")


def _lone_call(waiting: Sequence[RankSnapshot], away: Sequence[RankSnapshot]) -> Guess | None:
    """Finds a few ranks in a collective under an `if` that has their number, or that the others are past."""
    few = _by_place(waiting)[-1] if waiting else []
    rest = [rank for rank in (*waiting, *away) if rank.rank not in _numbers(few)]
    if not 0 < len(few) < len(rest) or 0 < len(away) < len(waiting) or any(map(what_holds, away)):
        return None
    source, path, theirs = SourceOrder(few[0].branches), call_path(few[0].stack), call_path(rest[0].stack)
    tests = [branch for branch in few[0].branches if singles_out(branch, _numbers(few))]
    if not away and _is_another_collective(few[0], rest[0]) and source.comes_before(path, theirs):
        tests += (guard.branch for guard in source.deciders(path, theirs))
    test = next((branch for branch in tests if branch.kind is BranchKind.IF), None)
    if test is None or not _is_in_a_collective(few[0]):
        return None
    why = cause("lone_call", f"its call is under `{test.text}`, at {test.frame.short}")
    return Guess(VerdictKind.MISMATCH, _numbers(few), cause=why)
