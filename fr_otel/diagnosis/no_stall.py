"""The verdict when no rank waits too long: healthy, paused, or too little data to say either."""

from dataclasses import replace

from fr_otel.diagnosis.endings import Endings
from fr_otel.diagnosis.indexed_job import DEAD, STARTING, IndexedJob, last_state, waited_s
from fr_otel.diagnosis.roles import all_stand_still
from fr_otel.diagnosis.stacks import is_leaving, waits_for_commands
from fr_otel.diagnosis.waits import Waits
from fr_otel.model.record import Status
from fr_otel.model.snapshot import RankSnapshot, RankState
from fr_otel.model.verdict import Confidence, Stall, Verdict, VerdictKind


def without_a_stall(waits: Waits, endings: Endings) -> Verdict:
    indexed = waits.indexed

    def verdict(kind: VerdictKind, reason: str = "", sure: bool = True) -> Verdict:
        confidence = Confidence.CERTAIN if sure and kind is not VerdictKind.UNKNOWN else Confidence.INFERRED
        return Verdict(kind, confidence, missing=indexed.missing, reason=reason)

    ranks = [rank for rank in indexed.ranks.values() if indexed.seen(rank.rank)]
    alive = [rank for rank in ranks if rank.state not in DEAD]
    whole = indexed.job.partial or not indexed.missing
    if not ranks:
        return verdict(VerdictKind.UNKNOWN, "no rank has left any data")
    if (still := _standing_still(waits, whole)) is not None:
        return still
    if endings.all_killed:
        reason = "every rank was killed at the same moment, so from outside: a scheduler or a memory limit"
        return verdict(VerdictKind.CRASHED, reason, sure=False)
    if left_behind := _left_behind(waits):
        return left_behind
    if indexed.remembered:
        return verdict(
            VerdictKind.UNKNOWN, "every node stopped reporting, with no stall and no ending on record"
        )
    if not alive:
        cancelled = any(rank.state is not RankState.ENDED for rank in ranks)
        ending = "the job is ending" if any(rank.exiting for rank in ranks) else "the job has ended"
        return verdict(VerdictKind.HEALTHY, "the job was cancelled" if cancelled else ending, whole)
    if _recorder_off(indexed):
        reason = "the Flight Recorder was off or has recorded nothing; set TORCH_FR_BUFFER_SIZE=2000"
        return verdict(VerdictKind.UNKNOWN, reason)
    if indexed.from_files:
        if 2 * len(indexed.missing) >= indexed.world_size:
            return verdict(
                VerdictKind.UNKNOWN, "nothing is open in these files, but too many ranks left none"
            )
        if indexed.missing and not all(rank.sees_p2p for rank in ranks):
            reason = "some ranks left no dump, and in the others gloo records a timed-out op as finished"
            return replace(verdict(VerdictKind.UNKNOWN, reason), suspects=indexed.missing)
        if any(rank.hides_p2p for rank in ranks):
            reason = "no collective is open; a hang in a send or recv would not show in these files"
            return verdict(VerdictKind.HEALTHY, reason, sure=False)
        return verdict(VerdictKind.HEALTHY, "no op is unfinished", whole)
    if any(rank.state in STARTING for rank in alive):
        return verdict(VerdictKind.HEALTHY, "the job is starting", whole)
    if not waits.of and all((rank.quiet_s or 0.0) >= indexed.job.limits.stall_s for rank in alive):
        return verdict(VerdictKind.PAUSED, sure=whole)
    return verdict(VerdictKind.HEALTHY, sure=whole)


def _standing_still(waits: Waits, whole: bool) -> Verdict | None:
    """Gives the verdict if no rank is in an op, and none has moved or worked for a long time."""
    indexed, limits = waits.indexed, waits.indexed.job.limits
    ranks = [
        rank
        for rank in indexed.ranks.values()
        if indexed.seen(rank.rank) and (rank.state is not RankState.ENDED or rank.exiting)
    ]
    confidence = Confidence.CERTAIN if whole else Confidence.INFERRED
    run_is_still = all_stand_still(indexed.job)

    def stands_for(rank: RankSnapshot, limit_s: float) -> bool:
        may_idle = indexed.excuse(rank.rank) or (waits_for_commands(rank) and not run_is_still)
        return (rank.idle_s or 0.0) >= limit_s and not may_idle

    if leaving := tuple(r.rank for r in ranks if is_leaving(r) and stands_for(r, limits.pause_s)):
        return Verdict(VerdictKind.ABSENT, Confidence.CERTAIN, leaving, missing=indexed.missing)
    # A rank may still list an op that its peers have just finished. Its report is late, and it is not stuck.
    unfinished = (r for rank in ranks if not rank.ending for r in rank.records if r.status is Status.OPEN)
    in_an_op = bool(waits.of) or not all(indexed.idle(record.group) for record in unfinished)
    if ranks and all(rank.state is RankState.NOT_STARTED for rank in ranks):
        if not all(stands_for(rank, max(limits.init_s, limits.stall_s)) for rank in ranks):
            return None
        # A rank that is out of sight may be building what these wait for.
        kind = VerdictKind.PAUSED if indexed.missing else VerdictKind.ALL_STUCK
        return Verdict(kind, confidence, missing=indexed.missing)
    if in_an_op or not ranks or any(last_state(rank) in STARTING for rank in ranks):
        return None
    if not all(stands_for(rank, limits.stall_s) for rank in ranks):
        return None
    # Ranks that are out of sight may be working, and the recorder may be off.
    if all(stands_for(rank, limits.pause_s) for rank in ranks) and not (
        indexed.missing or _recorder_off(indexed)
    ):
        return Verdict(VerdictKind.ALL_STUCK, confidence)
    if all(rank.state in DEAD and not (rank.ending and rank.ending.out_of_memory) for rank in ranks):
        return Verdict(VerdictKind.PAUSED, confidence, missing=indexed.missing)
    return None


def _recorder_off(indexed: IndexedJob) -> bool:
    ranks = indexed.ranks.values()
    if any(rank.records or any(view.entered is not None for view in rank.groups) for rank in ranks):
        return False
    return indexed.from_files or all(rank.groups for rank in ranks)


def _left_behind(waits: Waits) -> Verdict | None:
    """Gives the verdict on ranks that never finish what their peers have, while nobody waits for them yet."""
    indexed = waits.indexed
    stalls = []
    for rank in sorted(waits.frozen):
        snapshot = indexed.ranks[rank]
        record = next(record for record in snapshot.records if record.status is Status.OPEN)
        overdue = indexed.from_files or (waited_s(snapshot, record) or 0.0) >= indexed.job.limits.stall_s
        # On a slow link the last of an op's data arrives long after its senders have finished.
        if overdue and indexed.excuse(rank) is None and not snapshot.working:
            stalls.append(Stall(record, (rank,), (), indexed.members(record.group)))
    if not stalls:
        return None
    stuck = tuple(stall.waiting[0] for stall in stalls)
    reason = "their peers have finished an op that these ranks still list as open"
    return Verdict(
        VerdictKind.UNKNOWN,
        Confidence.INFERRED,
        (),
        stuck,
        indexed.missing,
        tuple(stalls),
        suspects=stuck,
        reason=reason,
    )
