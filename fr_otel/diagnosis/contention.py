"""Hangs in which ranks or threads get in each other's way over a group's name, a group or a lock."""

from collections.abc import Sequence
from typing import NamedTuple

from fr_otel.diagnosis.causes import cause
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import issues_an_op, users_frames
from fr_otel.model.record import Frame, Status
from fr_otel.model.verdict import Cause, Verdict
from fr_otel.text import members_in_words, ranks_in_words

_MOST_LISTS = 4


class Contention(NamedTuple):
    # Empty where no rank is more at fault than another.
    culprits: tuple[int, ...]
    cause: Cause
    sure: bool = True


def contention_in(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    return (
        _different_groups(indexed, verdict) or _two_threads(indexed, verdict) or _held_lock(indexed, verdict)
    )


def _different_groups(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    """torch numbers groups in the order in which each rank makes them."""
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


def _held_lock(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    """A rank waits in an op while it holds the file lock that the absent ranks need to get there."""
    absent = next((indexed.ranks[rank] for rank in verdict.culprits[:1] if rank in indexed.ranks), None)
    if absent is None or absent.kernel is None or not absent.kernel.holder:
        return None
    for rank in map(indexed.ranks.__getitem__, verdict.waiting):
        if (rank.host, rank.pid) == (absent.host, absent.kernel.holder):
            held = f"it holds the lock on {absent.kernel.file}, which rank {absent.rank} needs first"
            return Contention((rank.rank,), cause("lock", held, advice="release the lock before the op"))
    return None


def _two_threads(indexed: IndexedJob, verdict: Verdict) -> Contention | None:
    """Their ops reach the group in a different order on each rank."""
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
    """A thread that a library has started has no line of the user's."""
    started = [frame for frame in stack if not frame.file.endswith(("/threading.py", "/futures/thread.py"))]
    return next(iter(users_frames(started)), started[-1])
