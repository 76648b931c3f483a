"""The verdict on a world that is one of several, or that may be a server. Pure."""

from collections.abc import Callable
from dataclasses import replace

from fr_otel.diagnosis import roles
from fr_otel.diagnosis.explain import with_cause
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.joined_worlds import Joined, join, own_part
from fr_otel.diagnosis.judge import judge
from fr_otel.diagnosis.replicas import left_out, with_unrecorded_waits
from fr_otel.model.snapshot import Job, RankSnapshot, World
from fr_otel.model.verdict import Cause, Confidence, Outsider, Part, Verdict, VerdictKind

# The diagnosis of one world; and only its graph and its judge, which compare no paths through the code.
Diagnose = Callable[[Job], Verdict]

_MOST_ASKED = 16
_LEFT_OUT = "the other members of its group have gone on without it"
_IN_DOUBT = "another world stands still in the middle of its work too, and the culprit may be waiting for it"
_UNKNOWN = Cause(advice="look at the other members of that group; with FR_OTEL=1 there too, they are named")
_ASKED = Cause(advice="find why that world does not reply; none of its processes moves")


def is_one_of_several(job: Job) -> bool:
    return bool(job.others) or any(
        rank.listening or any(view.shared for view in rank.groups) for rank in job.ranks
    )


def diagnose_among_worlds(job: Job, alone: Diagnose, by_waits: Diagnose) -> Verdict:
    with_waits = with_unrecorded_waits(job, IndexedJob(job).skew_s)
    joined = join(IndexedJob(with_waits))
    if joined and (verdict := _of_shared_wait(job, with_waits, joined, alone, by_waits)):
        return verdict
    if behind := left_out(job):
        return _of_left_out(job, behind, alone(job))
    verdict = alone(roles.with_roles(job))
    if verdict.kind is VerdictKind.PAUSED and roles.only_await_requests(job, verdict.awaited):
        return replace(verdict, severity=None)
    return _with_asked_worlds(job, verdict)


def _of_shared_wait(
    job: Job, with_waits: Job, joined: Joined, alone: Diagnose, by_waits: Diagnose
) -> Verdict | None:
    """Gives the verdict on a wait in a shared group, or None where that is no concern of this world's."""
    lent = {rank.rank: rank for rank in roles.with_roles(with_waits, joined.worlds).ranks}

    def as_lent(rank: RankSnapshot) -> RankSnapshot:
        new = lent.get(rank.rank, rank)
        return replace(rank, idle_s=new.idle_s, working=new.working, work=new.work)

    whole = by_waits(replace(joined.job, ranks=tuple(map(as_lent, joined.job.ranks))))
    verdict = own_part(joined, whole)
    if not (verdict.stalls or (verdict.awaited and verdict.alarming)):
        return None
    # Where the cause is here, this world alone can compare its ranks' paths and links.
    own = alone(job)
    is_here = all(outsider.part is Part.WAITING for outsider in verdict.outsiders)
    if (is_here and whole.alarming and own.culprits) or (own.proof and own.hangs):
        return replace(own, outsiders=tuple(one for one in verdict.outsiders if one.part is Part.WAITING))
    return (
        verdict
        if is_here and verdict.kind is not VerdictKind.DEADLOCK
        else _with_cause_elsewhere(job, verdict)
    )


def _with_cause_elsewhere(job: Job, verdict: Verdict) -> Verdict:
    if verdict.kind is VerdictKind.DEADLOCK:
        # Different programs have no common order that one side could have left.
        outsiders = (
            replace(o, part=Part.AWAITED) if o.part is Part.CULPRIT else o for o in verdict.outsiders
        )
        return replace(verdict, culprits=(), suspects=verdict.culprits, outsiders=tuple(outsiders))
    culprits = [one for one in verdict.outsiders if one.part is Part.CULPRIT]
    if not culprits:
        is_blind = all(one.rank is None or one.part is Part.WAITING for one in verdict.outsiders)
        if is_blind and verdict.alarming and not verdict.culprits:
            return replace(verdict, kind=VerdictKind.UNKNOWN, reason="", cause=_UNKNOWN)
        return verdict
    if verdict.culprits:
        return verdict
    names = {(one.run, one.attempt) for one in culprits}
    theirs = [world for world in job.others if (world.run, world.attempt) in names]
    # Alerts have only this world's ranks in their labels, but they do pass the advice on.
    cause = verdict.cause or Cause()
    advice = f"look at rank {culprits[0].rank} of the run {culprits[0].run}: {cause.advice}"
    return replace(verdict, cause=replace(cause, advice=advice), abort_in_s=_abort_in_s(job, theirs, verdict))


def _abort_in_s(job: Job, at_fault: list[World], verdict: Verdict) -> float | None:
    """A replica is built to go on without another. Any other world gets its chance once that one is ended."""
    are_replicas = roles.trains(job.ranks) and all(roles.trains(world.ranks) for world in at_fault)
    if verdict.abort_in_s is None or are_replicas:
        return None
    return verdict.abort_in_s + (job.limits.abort_s or 0.0) * all(world.aborts for world in at_fault)


def _of_left_out(job: Job, culprits: tuple[int, ...], verdict: Verdict) -> Verdict:
    indexed = IndexedJob(job)
    if verdict.stalls or verdict.culprits or any(map(indexed.excuse, culprits)):
        return verdict
    finding = Verdict(
        VerdictKind.ABSENT, Confidence.INFERRED, culprits, missing=indexed.missing, reason=_LEFT_OUT
    )
    return with_cause(indexed, judge(indexed, finding))


def _with_asked_worlds(job: Job, verdict: Verdict) -> Verdict:
    """A rank that waits for a reply from another world is not at fault."""
    asked = [roles.asked_world(job, rank) for rank in job.ranks if rank.rank in verdict.culprits]
    if not (verdict.kind is VerdictKind.ABSENT and verdict.stalls and asked):
        return verdict
    if not all(asked):
        is_in_doubt = roles.may_await_a_still_role(job, verdict.culprits)
        return replace(verdict, confidence=Confidence.INFERRED, reason=_IN_DOUBT) if is_in_doubt else verdict
    outsiders = [
        Outsider(Part.AWAITED, run=world.run, attempt=world.attempt, rank=rank.rank)
        for world in {id(world): world for world in asked if world}.values()
        for rank in roles.live(world.ranks)
        if roles.is_in_no_op(rank)
    ]
    return replace(
        verdict,
        kind=VerdictKind.ALL_STUCK,
        confidence=Confidence.INFERRED,
        culprits=(),
        parting=None,
        cause=_ASKED,
        outsiders=tuple(outsiders[:_MOST_ASKED]),
    )
