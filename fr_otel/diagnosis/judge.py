"""Whether waiting can still help: a wait is proven, still or moving. Pure. No name decides anything here.

| the wait is | verdict | severity | FR_OTEL_ABORT_SECONDS |
|---|---|---|---|
| proven | a stall | critical | ends it |
| still | a stall | a warning; critical at the pause limit or half the timeout | ends it |
| moving | paused; a stall at half the timeout | a warning at the pause limit; critical as a stall | never |
"""

import os
from dataclasses import replace
from typing import NamedTuple

from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob, waited_s
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.record import Status
from fr_otel.model.snapshot import BLOCKED, RankSnapshot, RankState, Source, ThreadState
from fr_otel.model.verdict import Activity, Confidence, Excuse, Proof, Severity, Verdict, VerdictKind

# torch's for NCCL, for a wait whose own is not recorded.
_DEFAULT_TIMEOUT_S = 600.0
_FAULTS = ("gpu", "network")


class WaitTimes(NamedTuple):
    longest_s: float | None
    # Until the first op times out.
    left_s: float | None
    past_half_the_timeout: bool


def wait_times(indexed: IndexedJob, verdict: Verdict) -> WaitTimes:
    ranks = map(indexed.ranks.__getitem__, {rank for stall in verdict.stalls for rank in stall.waiting})
    waits = [
        (waited, record)
        for rank in ranks
        for record in rank.records
        if record.status is not Status.DONE and not indexed.idle(record.group)
        if (waited := waited_s(rank, record)) is not None
    ] or [(stall.record.age_s, stall.record) for stall in verdict.stalls if stall.record.age_s is not None]
    return WaitTimes(
        max((waited for waited, _ in waits), default=None),
        min(
            (r.timeout_s - waited for waited, r in waits if r.timeout_s and r.status is Status.OPEN),
            default=None,
        ),
        any(2 * waited >= (record.timeout_s or _DEFAULT_TIMEOUT_S) for waited, record in waits),
    )


def judge(indexed: IndexedJob, finding: Verdict) -> Verdict:
    """Adds the judgement to a finding of who waits for whom. A paused verdict blames nobody."""
    if not finding.alarming or finding.kind is VerdictKind.STRAGGLER:
        return finding
    finding = _with_faulty_machines(indexed, finding)
    times = wait_times(indexed, finding)
    verdict = replace(finding, proof=_proof(indexed, finding), waited_s=times.longest_s)
    if indexed.from_files or indexed.job.source is Source.LOG:
        return verdict
    if verdict.proof:
        verdict = replace(verdict, severity=Severity.CRITICAL if verdict.hangs else None)
    elif verdict.hangs and verdict.stalls:
        verdict = _by_movement(indexed, verdict, times)
    elif verdict.hangs:
        # No rank is in an op, and these have stood still for the pause limit.
        ranks = _seen(indexed, verdict.culprits) or [r for r in indexed.ranks.values() if r.state not in DEAD]
        activity = Activity.STILL if verdict.culprits else None
        still_s = min(map(_still_s, ranks), default=None)
        is_short = _has_not_begun(indexed) and (still_s or 0.0) < indexed.job.limits.pause_s
        severity = Severity.WARNING if is_short else Severity.CRITICAL
        verdict = replace(
            verdict, awaited=verdict.culprits, activity=activity, severity=severity, still_s=still_s
        )
    return replace(verdict, abort_in_s=_abort_in_s(indexed, verdict))


def _has_not_begun(indexed: IndexedJob) -> bool:
    """Whether no rank has reached init_process_group, so that these may be scripts that never will."""
    return all(rank.state is RankState.NOT_STARTED for rank in indexed.ranks.values())


def _seen(indexed: IndexedJob, numbers: tuple[int, ...]) -> list[RankSnapshot]:
    return [indexed.ranks[number] for number in numbers if indexed.seen(number)]


def _with_faulty_machines(indexed: IndexedJob, finding: Verdict) -> Verdict:
    """Where the waits single out no rank, a machine's own report of a fault does."""
    if finding.culprits or finding.mismatch or not finding.stalls:
        return finding
    faulty = tuple(r.rank for r in indexed.ranks.values() if any(s.kind in _FAULTS for s in r.health))
    if not faulty:
        return finding
    waiting = tuple(rank for rank in finding.waiting if rank not in faulty)
    return replace(finding, culprits=faulty, awaited=faulty, waiting=waiting, confidence=Confidence.INFERRED)


def _proof(indexed: IndexedJob, finding: Verdict) -> Proof | None:
    if finding.mismatch and any(side.record.status is not Status.DONE for side in finding.mismatch.sides):
        return Proof.MISMATCH
    if not finding.stalls:
        return None
    if finding.links and finding.links.is_proven:
        return Proof.LINK_DEAD
    awaited = [indexed.ranks[number] for number in finding.awaited if number in indexed.ranks]
    if finding.kind is VerdictKind.DEADLOCK and all(
        rank.thread_state in (None, *BLOCKED) for rank in awaited
    ):
        return Proof.CYCLE
    # A recv from any rank, or a wait with no record, need not be for each of the awaited ranks.
    needed = [rank for rank in awaited if rank.rank in finding.culprits]
    # When a job is cancelled, its ranks end together, and none is left waiting.
    outlived = any(rank.state not in DEAD for rank in _seen(indexed, finding.waiting))
    ended = (RankState.ENDED, *(DEAD if outlived or finding.kind is VerdictKind.CRASHED else ()))
    for rank in needed:
        if rank.state in ended:
            return Proof.EXITED
        if rank.state is RankState.LOST and not rank.excuse and indexed.on_record:
            return Proof.NODE_LOST
    faults = {signal.kind for rank in needed if not rank.working for signal in rank.health}
    if "gpu" in faults:
        return Proof.GPU_FAULT
    # A port that is down does not keep a rank from entering an op.
    return Proof.LINK_DEAD if "network" in faults and finding.kind is VerdictKind.ALL_WAITING else None


def _still_s(rank: RankSnapshot) -> float:
    return (rank.quiet_s or 0.0) if rank.idle_s is None else rank.idle_s


def _is_working_on(rank: RankSnapshot) -> bool:
    """Whether it moves and is not blocked. A rank may issue an op, and work on before it waits."""
    return rank.working and rank.thread_state not in BLOCKED


def _declared(indexed: IndexedJob, finding: Verdict) -> Excuse | None:
    """The longest declared wait of a rank that others wait for, or of the waiting ranks if all have one."""
    holding = {*finding.awaited, *(rank for stall in finding.stalls for rank in stall.absent)}
    found = [indexed.excuse(rank) for rank in sorted(holding)]
    own = [indexed.excuse(rank) for rank in finding.waiting]
    return max(filter(None, found + (own if all(own) else [])), key=lambda one: one.remaining_s, default=None)


def all_gpus_compute(indexed: IndexedJob, finding: Verdict) -> bool:
    """Whether no GPU has reached an op. One that stays behind while another has arrived is still."""
    return all(map(indexed.computing, finding.waiting)) and all(
        number in indexed.ranks
        and (indexed.computing(number) or indexed.ranks[number].thread_state is ThreadState.WAITS_FOR_GPU)
        for number in finding.awaited
    )


def _shows_movement(indexed: IndexedJob, finding: Verdict, number: int) -> bool:
    if not indexed.seen(number):
        return False
    rank, head = indexed.ranks[number], indexed.head(number)
    if rank.state is RankState.NOT_STARTED:
        return rank.pid is not None
    # Of a rank on another host, `attach` knows only NCCL's counts.
    if not (indexed.on_record or rank.stack):
        return False
    # Without marks, a GPU that computes looks like one that is inside the op.
    return not (finding.kind is VerdictKind.ALL_WAITING and head and head.stage is None)


def _by_movement(indexed: IndexedJob, finding: Verdict, times: WaitTimes) -> Verdict:
    limits, waited = indexed.job.limits, times.longest_s or 0.0
    awaited = _seen(indexed, finding.awaited)
    in_store = any(rank.waits_in_store for rank in awaited)
    others = filter(_is_working_on, _seen(indexed, tuple(indexed.ranks) if in_store else finding.waiting))
    still_s = min(map(_still_s, (*awaited, *others)), default=None)
    excuse = _declared(indexed, finding)
    # Under a short timeout the verdict is due before the threshold.
    needed_s = min(limits.stall_s, waited - indexed.skew_s) if times.past_half_the_timeout else limits.stall_s

    activity = None
    if excuse or all_gpus_compute(indexed, finding):
        activity, still_s = Activity.MOVING, 0.0
    elif still_s is not None and still_s < needed_s:
        activity = Activity.MOVING
    elif awaited and all(_shows_movement(indexed, finding, number) for number in finding.awaited):
        activity = Activity.STILL
    verdict = replace(finding, activity=activity, still_s=still_s, excuse=excuse)

    is_long = waited >= limits.pause_s
    if times.past_half_the_timeout and not excuse:
        return replace(verdict, severity=Severity.CRITICAL)
    out_of_sight = indexed.on_record and indexed.job.partial and len(awaited) < max(1, len(finding.awaited))
    is_usual = still_s is not None and still_s < limits.still_limit_s
    if activity is Activity.MOVING or out_of_sight or is_usual:
        return replace(
            verdict,
            kind=VerdictKind.PAUSED,
            culprits=(),
            suspects=(),
            waiting=tuple(
                sorted({*finding.waiting, *(r for stall in finding.stalls for r in stall.waiting)})
            ),
            mismatch=None,
            reason="",
            severity=Severity.WARNING if is_long and not excuse else None,
        )
    return replace(verdict, severity=Severity.CRITICAL if is_long else Severity.WARNING)


def place_of(indexed: IndexedJob, verdict: Verdict) -> str:
    """The step and the lines at which the first awaited rank stands. The next attempt compares its own."""
    ranks = _seen(indexed, verdict.awaited[:1]) or list(indexed.ranks.values())[:1]
    frames = [frame for rank in ranks for frame in users_frames(rank.stack)[:8]]
    if not frames:
        return ""
    # A loop that polls is seen at several lines of its function. py-spy adds a method's class.
    callers = (f"{os.path.basename(frame.file)}:{frame.line}" for frame in frames[1:])
    return " < ".join((f"step {ranks[0].step} in {frames[0].function.rpartition('.')[2]}", *callers))[:1000]


def _abort_in_s(indexed: IndexedJob, verdict: Verdict) -> float | None:
    job, limits = indexed.job, indexed.job.limits
    at_exit = bool(verdict.culprits) and not verdict.stalls
    if limits.abort_s is None or (job.partial and not at_exit) or _has_not_begun(indexed):
        return None
    if verdict.proof:
        waits = any(rank.state not in DEAD for rank in _seen(indexed, (*verdict.waiting, *verdict.awaited)))
        # A link can come back, so it gets the whole limit, however long the op had run before it died.
        waited_s = verdict.links.dead_s if verdict.links else verdict.waited_s
        return limits.abort_s - waited_s if waits and waited_s is not None else None
    if (
        not verdict.hangs
        or verdict.still_s is None
        or (verdict.stalls and verdict.activity is not Activity.STILL)
    ):
        return None
    # An awaited rank may itself be polling for the work of one that nobody is seen to wait for.
    if any(_is_working_on(rank) or indexed.excuse(rank.rank) for rank in job.ranks if rank.state not in DEAD):
        return None
    if limits.ended_before and limits.ended_before == place_of(indexed, verdict):
        return None
    return max(limits.abort_s, limits.still_limit_s) - verdict.still_s
