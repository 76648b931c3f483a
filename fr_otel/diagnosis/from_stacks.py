"""A verdict from the ranks' stacks, with no record of their ops. It is never more than inferred."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from fr_otel.diagnosis.blocked_on import what_holds
from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.explain import with_cause
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.ops import WAITS_FOR_ONE
from fr_otel.diagnosis.sides import Party
from fr_otel.diagnosis.stacks import blocking_call, in_distributed, is_leaving, users_frames, without_ours
from fr_otel.model.snapshot import BlockKind, RankSnapshot, RankState, Source
from fr_otel.model.verdict import Cause, Confidence, Verdict, VerdictKind

# Calls with no frame in torch.distributed that wait for an op, or for the GPU that runs it.
_WAITS_FOR_OPS = re.compile(
    r"torch/autograd/\w+\.py:(_engine_run_backward|backward)$|torch/cuda/\w+\.py:synchronize$"
    r"|torch/nn/parallel/distributed\.py:|torch/futures/"
)
_IN_PYTHON_ITSELF = re.compile(r"/lib/python3[.\dt]*/(?!site-packages|dist-packages)")
_MESSAGES = re.compile(r"send|recv|p2p|pipelin")
_OWN_CODE = "find what holds up the culprit's own code; the other ranks only wait"
_ALL_NODES = "run `fr-otel attach --save DIR` on every node, and then `fr-otel diagnose DIR`"
_NEXT_TIME = (
    "attach again in a minute to see whether anything moves; with FR_OTEL=1 the ops are on record too"
)


def from_stacks(indexed: IndexedJob, by_counts: Verdict) -> Verdict:
    """`by_counts` is the verdict on NCCL's counts of launched ops, where its RAS gave any."""
    counted = any(view.counted for rank in indexed.ranks.values() for view in rank.groups)
    verdict = by_stacks(indexed)
    # A rank that launches an op alone leaves all the others behind, so the counts would blame them.
    few = 0 < 2 * len(by_counts.culprits) <= indexed.world_size and verdict.kind is not VerdictKind.MISMATCH
    if counted and few and not _is_running(indexed.ranks.values()):
        verdict = replace(by_counts, confidence=Confidence.INFERRED)
    verdict = with_cause(indexed, verdict)
    if not verdict.cause or verdict.cause.name != Cause().name or verdict.kind is VerdictKind.UNRESPONSIVE:
        return verdict
    if verdict.culprits:
        return replace(verdict, cause=replace(verdict.cause, advice=_OWN_CODE))
    stuck = [what_holds(rank) for rank in indexed.ranks.values() if rank.stack_unchanged_s]
    if len(stuck) == len(indexed.ranks) and all(stuck):
        return replace(verdict, cause=stuck[0])
    return replace(
        verdict, cause=replace(verdict.cause, advice=_ALL_NODES if indexed.missing else _NEXT_TIME)
    )


def waits_for_others(rank: RankSnapshot) -> bool | None:
    """Whether it waits for other ranks. On a GPU any line can, so there a user's line does not tell."""
    stack = without_ours(rank.stack)
    if not stack:
        return None
    if what_holds(rank) or is_leaving(rank) or rank.state is RankState.STOPPED:
        return False
    if in_distributed(stack) or _WAITS_FOR_OPS.search(f"{stack[0].file}:{stack[0].function}"):
        return True
    if rank.in_distributed is not None:
        return rank.in_distributed
    on_gloo = rank.groups and all(view.backend == "gloo" for view in rank.groups)
    return False if on_gloo or _IN_PYTHON_ITSELF.search(stack[0].file) else None


def _place(rank: RankSnapshot) -> tuple[tuple[str, int], ...]:
    """Hosts may have the same code under different paths."""
    return tuple((frame.function, frame.line) for frame in without_ours(rank.stack))


def _by_place(ranks: Collection[RankSnapshot]) -> list[list[RankSnapshot]]:
    """The largest group first."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[_place(rank)].append(rank)
    return sorted(groups.values(), key=len, reverse=True)


def _is_running(ranks: Collection[RankSnapshot]) -> bool:
    """A culprit may loop where it is stuck, but then the others stand still."""
    moved = [rank for rank in ranks if rank.stack and rank.stack_unchanged_s == 0]
    launched = any(rank.quiet_s == 0 for rank in ranks)
    return launched or any(waits_for_others(rank) for rank in moved)


def _numbers(ranks: Collection[RankSnapshot]) -> tuple[int, ...]:
    return tuple(sorted(rank.rank for rank in ranks))


def by_stacks(indexed: IndexedJob) -> Verdict:
    ranks = [rank for rank in indexed.ranks.values() if without_ours(rank.stack)]
    gone = [rank for rank in indexed.ranks.values() if rank.state is RankState.ENDED]
    unread = tuple(sorted(set(range(indexed.world_size)) - set(_numbers([*ranks, *gone]))))
    waits = {rank.rank: waits_for_others(rank) for rank in ranks}
    usual = next(iter(_by_place(ranks)), [])
    still = all(rank.stack_unchanged_s != 0 for rank in usual)
    if len(usual) > max(1, len(ranks) / 2) and still and waits[usual[0].rank] is None:
        waits |= dict.fromkeys(_numbers(usual), True)
    waiting = [rank for rank in ranks if waits[rank.rank]]
    odd = [rank for rank in ranks if not waits[rank.rank]]

    def verdict(kind: VerdictKind, named: Collection[RankSnapshot], reason: str = "") -> Verdict:
        blamed = () if kind is VerdictKind.UNKNOWN else _numbers(named)
        others = tuple(rank for rank in _numbers(waiting) if rank not in blamed)
        suspects = () if blamed else _numbers(named) or unread
        return Verdict(
            kind, Confidence.INFERRED, blamed, others, indexed.missing, suspects=suspects, reason=reason
        )

    stopped = [rank for rank in indexed.ranks.values() if rank.state is RankState.STOPPED]
    if 0 < len(stopped) < len(indexed.ranks):
        return verdict(VerdictKind.UNRESPONSIVE, stopped)
    if _is_running(indexed.ranks.values()) or (ranks and all(rank.stack_unchanged_s == 0 for rank in ranks)):
        waiting, unread = [], ()
        return verdict(
            VerdictKind.UNKNOWN, (), "the ranks moved between the two looks, so the job may not be stuck"
        )
    lost = [rank for rank in indexed.ranks.values() if rank.state is RankState.LOST]
    if waiting and 0 < 2 * len(lost) <= indexed.world_size:
        return verdict(VerdictKind.UNRESPONSIVE, lost, "it does not answer NCCL's RAS")
    if not waiting:
        if gone and ranks and (all(map(is_leaving, ranks)) or len(ranks) < len(gone)):
            return verdict(VerdictKind.ABSENT, ranks, "the other ranks of its host have ended")
        unread = ()
        return verdict(VerdictKind.UNKNOWN, (), "no rank is seen to wait for another")
    if lone := _lone_call(waiting, odd):
        return replace(verdict(VerdictKind.MISMATCH, lone[0]), cause=lone[1])
    if not unread and (lock := _holds_their_lock(waiting, odd)):
        holder, waiting = waiting, odd
        return replace(verdict(VerdictKind.ABSENT, holder), cause=lock)
    if gone and not odd and len(gone) <= len(waiting):
        return verdict(VerdictKind.ABSENT, gone)
    if not odd:
        # A rank whose peer is late waits elsewhere than the rest, and so does one that took another path.
        few = [rank for group in _by_place(waiting)[1:] for rank in group]
        if not unread and len(_by_place(few)) == 1 and _other_call(few, usual):
            return replace(verdict(VerdictKind.MISMATCH, few), cause=_why_elsewhere(few, usual))
        reason = "every rank that was read waits" + (
            ", so the cause may be on another node" if unread else ""
        )
        return verdict(VerdictKind.UNKNOWN, few if len(few) < len(usual) and not unread else (), reason)
    # Ranks that may be waiting for their GPUs do not count against one that surely is not.
    away = [rank for rank in odd if waits[rank.rank] is False]
    named = away or odd
    alike = (
        len({users_frames(rank.stack)[0].function if users_frames(rank.stack) else "" for rank in named}) == 1
    )
    few_enough = len(named) < len(ranks) - len(named) or (len(named) == 1 and indexed.world_size == 2)
    # A Ctrl-C finds a healthy job anywhere, and a log has no second look.
    enough = indexed.job.source is Source.STACKS or (len(named) == 1 and not unread and len(waiting) > 1)
    if all(rank.stack_unchanged_s == 0 and not what_holds(rank) for rank in named) and all(
        blocking_call(rank.stack) in WAITS_FOR_ONE for rank in waiting
    ):
        reason = "the suspects are at work while the others wait for them, as for a checkpoint"
        return verdict(VerdictKind.UNKNOWN, named, reason)
    if alike and few_enough and enough and (away or not unread):
        return verdict(VerdictKind.ABSENT, named)
    return verdict(VerdictKind.UNKNOWN, odd, "the stacks do not single a rank out")


def _other_call(few: Sequence[RankSnapshot], usual: Sequence[RankSnapshot]) -> bool:
    """The few are in a collective that the many are not in, and no side may be one end of a message."""
    call, theirs = blocking_call(few[0].stack), blocking_call(usual[0].stack)
    inner = (f"{frame.file}:{frame.function}" for side in (few, usual) for frame in side[0].stack[:4])
    on_one_group = len(few) == 1 and len(usual) > 1 and not _may_be_in_a_subgroup(few[0])
    return on_one_group and bool(call) and call != theirs and not any(map(_MESSAGES.search, inner))


def _may_be_in_a_subgroup(rank: RankSnapshot) -> bool:
    """Then it may wait for one of the many, which has skipped that op. A library's source is not read."""
    caller = next(
        (frame for frame in without_ours(rank.stack) if "torch/distributed/" not in frame.file), None
    )
    if caller not in users_frames(rank.stack):
        return blocking_call(rank.stack) != "barrier"
    return any(block.kind is BlockKind.SUBGROUP and block.frame == caller for block in rank.blocks)


def _holds_their_lock(waiting: Sequence[RankSnapshot], odd: Sequence[RankSnapshot]) -> Cause | None:
    """One rank waits in an op further down in the function in which all the others wait for a lock."""
    if len(waiting) != 1 or not all((found := what_holds(rank)) and found.name == "lock" for rank in odd):
        return None
    for lock in users_frames(odd[0].stack)[:1] if odd else ():
        if any(f.function == lock.function and f.line > lock.line for f in waiting[0].stack):
            advice = "release the lock before the op, or take it on one rank only"
            return cause("lock", f"it waits in an op under the lock that {lock.short} takes", advice=advice)
    return None


def _why_elsewhere(few: Sequence[RankSnapshot], usual: Sequence[RankSnapshot]) -> Cause:
    odd, rest = Party(tuple(few), None), Party(tuple(usual), None)
    if loop := odd.left_loop_of(rest):
        return cause("skipped_step", f"it has left the loop at {loop}, as when its data runs out")
    if "torch/autograd/" in rest.stack[0].file:
        return cause(
            "skipped_step", f"it has gone on while the others are in the backward pass at {rest.place}"
        )
    return cause("op_mismatch", f"it waits in {blocking_call(odd.stack)}, and the others at {rest.place}")


def _is_in_a_collective(rank: RankSnapshot) -> bool:
    in_ddp = any(frame.file.endswith("torch/nn/parallel/distributed.py") for frame in rank.stack[:1])
    return in_ddp or not _MESSAGES.search(blocking_call(rank.stack) or "send")


def _lone_call(
    waiting: Sequence[RankSnapshot], odd: Sequence[RankSnapshot]
) -> tuple[list[RankSnapshot], Cause] | None:
    """A few ranks wait in a collective that the source shows to be under a test of the rank."""
    tests = {
        rank.rank: block
        for rank in waiting
        for block in rank.blocks
        if block.kind is BlockKind.RANK_TEST and _is_in_a_collective(rank)
    }
    callers = [rank for rank in waiting if rank.rank in tests]
    if not callers or 2 * len(callers) >= len(waiting) + len(odd) or any(map(what_holds, odd)):
        return None
    if 0 < len(odd) < len(waiting) or len(_by_place(callers)) > 1:
        return None
    test = tests[callers[0].rank]
    where = test.frame._replace(line=test.first_line).short
    return callers, cause("lone_call", f"its call is under the test of the rank at {where}")
