"""Waits that are no fault yet, though nobody has declared them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from fr_otel.diagnosis.blocked_on import what_holds
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import issues_an_op, users_frames
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Excuse, ExcuseKind, RankSnapshot, RankState
from fr_otel.model.verdict import Stall, Verdict, VerdictKind

# The ops in which ranks wait for one that works alone.
WAITS_FOR_ONE = ("barrier", "monitored_barrier", "broadcast")
# DDP's constructor and the exchanges of objects, as around a checkpoint, hold ranks in the same way.
_CALLS_THAT_WAIT_FOR_ONE = (
    "_verify_param_shape_across_processes",
    "all_gather_object",
    "gather_object",
    "scatter_object_list",
)
_DEFAULT_TIMEOUT_S = 600.0
# In any other op, a wait that has cleared before may last this many times as long.
_USUAL_FACTOR = 3
_AWAITS_REQUESTS = re.compile(
    r"/(queue|queues|selectors|socket|socketserver|connection|asyncio/\w+|zmq/.*)\.py$"
)


def _serves(rank: RankSnapshot, record: Record) -> bool:
    """It has never trained, waits for input, and has passed earlier input on through this very broadcast."""
    passed_on = any(
        r.status is Status.DONE and (r.op, r.site) == (record.op, record.site) for r in rank.records
    )
    waits = any(_AWAITS_REQUESTS.search(frame.file) for frame in rank.stack[:3])
    return record.op == "broadcast" and rank.step is None and waits and passed_on and not what_holds(rank)


def _is_in_a_call_that_waits_for_one(rank: RankSnapshot) -> bool:
    stacks = (rank.stack, *(stack for _, stack in rank.threads))
    return any(frame.function in _CALLS_THAT_WAIT_FOR_ONE for stack in stacks for frame in stack)


def _patience(rank: RankSnapshot, record: Record, for_one: bool, works: bool) -> tuple[ExcuseKind, float]:
    """`works`: in a way that excuses this wait."""
    limit_s = (record.timeout_s or _DEFAULT_TIMEOUT_S) / 2
    if rank.state not in (RankState.RUNNING, RankState.SILENT) or (rank.handling and not works):
        return ExcuseKind.WORKING, 0.0
    if works:
        return ExcuseKind.WORKING, limit_s
    if _serves(rank, record) or (rank.stood_before_s and for_one):
        return ExcuseKind.USUAL, limit_s
    return ExcuseKind.USUAL, min(limit_s, _USUAL_FACTOR * (rank.stood_before_s or 0.0))


def _excuses(
    indexed: IndexedJob, stall: Stall, awaited: Collection[int], is_majority: bool
) -> Iterator[Excuse]:
    def issues_ops(rank: RankSnapshot) -> bool:
        return rank.quiet_s is not None and rank.quiet_s < indexed.job.limits.stall_s / 2

    # An op that its own ranks have left behind is no wait for work. FR_OTEL_IDLE_GROUPS declares those.
    waiter = indexed.ranks[stall.waiting[0]]
    is_waited_in = not issues_ops(waiter) or any(issues_an_op(stack) for _, stack in waiter.threads)
    for_one = stall.record.op in WAITS_FOR_ONE or _is_in_a_call_that_waits_for_one(waiter)
    ranks = [indexed.ranks[number] for number in awaited]
    hosts_at_work = {rank.host for rank in ranks if rank.working}

    def trains_on(rank: RankSnapshot) -> bool:
        """Several ranks may train for longer in a group of their own. One alone is likely at fault."""
        others = (other for other in indexed.ranks.values() if other is not rank)
        return is_waited_in and issues_ops(rank) and (for_one or any(map(issues_ops, others)))

    for rank in ranks:
        # Ranks queue up behind a lock while one of them fills a cache.
        queues = rank.host in hosts_at_work and (held := what_holds(rank)) is not None and held.name == "lock"
        # In a step's own ops, a rank that computes for this long is as likely to be in an endless loop.
        works = ((rank.working or queues) and (for_one or is_majority)) or trains_on(rank)
        kind, limit_s = _patience(rank, stall.record, for_one, works)
        place = next((frame.function for frame in users_frames(rank.stack) if frame.function[:1] != "<"), "")
        yield Excuse(kind, place, rank.rank, limit_s - (stall.record.age_s or 0.0))


def _of_all_culprits(indexed: IndexedJob, verdict: Verdict) -> Excuse | None:
    culprits, excuses = set(verdict.culprits), list[Excuse]()
    for stall in verdict.stalls:
        is_majority = len(stall.absent) > len(stall.waiting)
        # A wait that torch does not record has no members.
        awaited = culprits.intersection(stall.absent) if stall.record.group or stall.absent else culprits
        excuses += _excuses(indexed, stall, awaited, is_majority)
    first = min(
        excuses,
        key=lambda one: (one.remaining_s, not indexed.ranks[one.rank].working, one.rank),
        default=None,
    )
    return first if culprits == {excuse.rank for excuse in excuses} else None


def _of_any_sender(indexed: IndexedJob, verdict: Verdict) -> Excuse | None:
    """A recv from any rank needs only one of them."""
    stall, senders = verdict.stalls[0], [rank for rank in verdict.suspects if rank in indexed.ranks]
    if stall.record.kind is not Kind.RECV or stall.record.peer is not None:
        return None
    excuses = _excuses(indexed, stall, senders, len(senders) > len(verdict.waiting))
    return max(excuses, key=lambda excuse: excuse.remaining_s, default=None)


def with_patience(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    excuse = None
    if verdict.kind in (VerdictKind.ABSENT, VerdictKind.UNRESPONSIVE):
        excuse = _of_all_culprits(indexed, verdict)
    elif verdict.kind is VerdictKind.UNKNOWN and verdict.stalls:
        excuse = _of_any_sender(indexed, verdict)
    if verdict.cause or excuse is None or excuse.remaining_s <= 0:
        return verdict
    return replace(verdict, kind=VerdictKind.PAUSED, culprits=(), suspects=(), reason="", excuse=excuse)
