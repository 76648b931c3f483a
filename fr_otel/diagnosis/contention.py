"""Hangs in which ranks or threads get in each other's way over a group's name, a group, a lock or splits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import issues_an_op, users_frames
from fr_otel.model.record import Frame, Status
from fr_otel.model.verdict import Cause, Confidence, Verdict, VerdictKind
from fr_otel.text import members_in_words, ranks_in_words

_MOST_LISTS = 4
_SAME_SPLITS = "give each all_to_all the splits of its own exchange of counts, in the same order on all ranks"


class Contention(NamedTuple):
    # Empty where no rank is more at fault than another.
    culprits: tuple[int, ...]
    cause: Cause
    sure: bool = True


def contention_in(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    if found := _different_groups(indexed, verdict) or _different_splits(indexed, verdict):
        return found
    if verdict.kind in (VerdictKind.CRASHED, VerdictKind.UNRESPONSIVE):
        return None
    return _two_threads(indexed, verdict) or _held_lock(indexed, verdict)


def _different_groups(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    """Finds groups that have one name and different members.

    torch numbers groups in the order in which each rank makes them.
    """
    for key in dict.fromkeys(stall.record.group for stall in verdict.stalls if stall.record.seq <= 1):
        makers: dict[tuple[int, ...], list[int]] = {}
        for rank, view in indexed.views.get(key, {}).items():
            if view.ranks and not indexed.from_files:
                makers.setdefault(view.ranks, []).append(rank)
        if len(makers) > 1:
            sides = sorted(makers.items(), key=lambda side: len(side[1]))
            lists = "; ".join(
                f"{ranks_in_words(ranks)} made it of [{members_in_words(members)}]"
                for members, ranks in sides[:_MOST_LISTS]
            )
            has_majority = 2 * len(sides[-1][1]) > sum(len(ranks) for _, ranks in sides)
            odd = sorted(rank for _, ranks in sides[:-1] for rank in ranks) if has_majority else []
            why = cause("group_mismatch", f"different groups have the name {key}: {lists}")
            return Contention(tuple(odd), why, sure=not odd)
    return None


def _different_splits(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    """What one rank sends to another in an all_to_all must be what that one expects."""
    stall = next((stall for stall in verdict.stalls if stall.record.op == "all_to_all"), None)
    if stall is None or verdict.mismatch or (verdict.culprits and verdict.confidence is Confidence.CERTAIN):
        return None
    group, members = stall.record.group, indexed.members(stall.record.group)
    ranks = [indexed.ranks[rank] for rank in members if rank in indexed.ranks]
    # gloo aborts only the ranks that get too much, and the others may have gone on to the next op.
    died_in = [r.splits.seq for r in ranks if r.splits and r.splits.group == group and not r.records_current]
    op = group, min([stall.record.seq, *(seq for seq in died_in if seq == stall.record.seq - 1)])
    splits = {
        members.index(rank.rank): own
        for rank in ranks
        if (own := rank.splits) and own[:2] == op and len(own.sent) == len(own.received) == len(members)
    }
    wrong = [(a, b) for a in splits for b in splits if splits[a].sent[b] != splits[b].received[a]]
    if wrong:
        in_all = set(wrong[0]).intersection(*wrong)
        a, b = wrong[0]
        seen = (
            f"the splits of all_to_all #{op[1]} differ: rank {members[a]} sends {splits[a].sent[b]} rows "
            f"to rank {members[b]}, which expects {splits[b].received[a]}"
        )
        odd = tuple(members[at] for at in in_all) if len(in_all) == 1 else ()
        seen += (
            f"; rank {odd[0]} differs so with several ranks, and those agree with each other" if odd else ""
        )
        return Contention(odd, cause("op_mismatch", seen, advice=_SAME_SPLITS), len(splits) == len(members))
    # The recorder has no splits, but the elements that all send must add up to those that all expect.
    records = [r for rank in ranks for r in rank.records if (r.group, r.seq) == op and r.op == "all_to_all"]
    payloads = [
        r.payload for r in records if r.payload.input_shapes and r.payload.output_shapes and not r.coalesced
    ]
    sent = sum(math.prod(shape) for payload in payloads for shape in payload.input_shapes)
    expected = sum(math.prod(shape) for payload in payloads for shape in payload.output_shapes)
    if len(payloads) < len(members) or sent == expected or not indexed.knows_members(op[0]):
        return None
    seen = f"the splits of all_to_all #{op[1]} differ: the ranks send {sent} elements, and expect {expected}"
    return Contention((), cause("op_mismatch", seen, advice=_SAME_SPLITS))


def _held_lock(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    """Finds a rank that waits in an op while it holds a file lock that the absent ranks need first."""
    absent = next((indexed.ranks[rank] for rank in verdict.culprits[:1] if rank in indexed.ranks), None)
    if absent is None or absent.kernel is None or not absent.kernel.holder:
        return None
    for rank in map(indexed.ranks.__getitem__, verdict.waiting):
        if (rank.host, rank.pid) == (absent.host, absent.kernel.holder):
            held = f"it holds the lock on {absent.kernel.file}, which rank {absent.rank} needs first"
            return Contention((rank.rank,), cause("lock", held, advice="release the lock before the op"))
    return None


def _two_threads(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    """Finds two threads of a rank that use one group, so that their ops reach it in any order."""
    if verdict.mismatch is None:
        return None
    group = verdict.mismatch.sides[0].record.group
    for rank in (indexed.ranks[number] for side in verdict.mismatch.sides for number in side.ranks[:8]):
        stacks = [
            stack for stack in (rank.stack, *(stack for _, stack in rank.threads)) if issues_an_op(stack)
        ]
        unfinished = [r for r in rank.records if r.group == group and r.status is not Status.DONE]
        if len(stacks) > 1 and len(unfinished) > 1:
            places = (f"{stack[0].function} from {_caller(stack).short}" for stack in stacks)
            seen = f"two threads of rank {rank.rank} use one group: {', and '.join(places)}"
            return Contention((), cause("op_mismatch", seen, advice="give each thread a group of its own"))
    return None


def _caller(stack: Sequence[Frame]) -> Frame:
    """Returns the user's innermost line, or the outermost line of a thread that a library has started."""
    started = [frame for frame in stack if not frame.file.endswith(("/threading.py", "/futures/thread.py"))]
    return next(iter(users_frames(started)), started[-1])
