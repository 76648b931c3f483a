"""The verdict that came with a job's metrics or a node's folder, beside its ranks' ops. It judges nothing."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Job, Reported
from fr_otel.model.verdict import (
    Activity,
    Cause,
    Confidence,
    Domain,
    OutOfStep,
    Proof,
    Severity,
    Stall,
    Verdict,
    VerdictKind,
)


def to_report(verdict: Verdict) -> Reported:
    cause = verdict.cause
    return Reported(
        verdict.kind.value,
        verdict.confidence.value,
        verdict.culprits,
        verdict.awaited,
        verdict.waiting,
        verdict.suspects,
        verdict.proof.value if verdict.proof else "",
        verdict.activity.value if verdict.activity else "",
        verdict.severity.value if verdict.severity else "",
        verdict.waited_s,
        verdict.reason,
        *((cause.name, cause.domain.value, cause.evidence, cause.advice) if cause else ("", "", "", "")),
    )


def as_reported(job: Job, said: Reported) -> Verdict:
    indexed, kind = IndexedJob(job), VerdictKind(said.kind)
    excuses = (rank.excuse for rank in job.ranks if rank.excuse and kind is VerdictKind.PAUSED)
    return Verdict(
        kind,
        Confidence(said.confidence),
        said.culprits,
        said.waiting,
        indexed.missing,
        () if kind is VerdictKind.STRAGGLER else _stalls(indexed, said),
        excuse=next(excuses, None),
        suspects=said.suspects,
        reason=said.reason,
        cause=Cause(said.cause, Domain(said.domain), said.evidence, said.advice) if said.cause else None,
        awaited=said.awaited,
        proof=Proof(said.proof) if said.proof else None,
        activity=Activity(said.activity) if said.activity else None,
        severity=Severity(said.severity) if said.severity else None,
        waited_s=said.waited_s,
        out_of_step=None if said.out_of_step is None else OutOfStep(said.out_of_step, ""),
    )


def _stalls(indexed: IndexedJob, said: Reported) -> tuple[Stall, ...]:
    """The unfinished ops of the ranks that the verdict speaks of. Those that need a named rank come first."""
    named = {*said.culprits, *said.awaited}
    ops: dict[tuple[str, str, int, int | None], tuple[Record, list[int]]] = {}
    for rank in sorted({*named, *said.waiting} & indexed.ranks.keys()):
        for record in indexed.ranks[rank].records:
            if record.status is not Status.DONE and not indexed.idle(record.group):
                ops.setdefault((record.group, record.op, record.seq, record.peer), (record, []))[1].append(
                    rank
                )
    stalls = []
    for record, inside in ops.values():
        members = indexed.members(record.group)
        if record.kind is not Kind.COLLECTIVE:
            members = (*inside, *([] if record.peer is None else [record.peer]))
        absent = sorted(named.intersection(members).difference(inside))
        stalls.append(Stall(record, tuple(inside), tuple(filter(indexed.seen, absent)), members))
    return tuple(sorted(stalls, key=lambda stall: named.isdisjoint(stall.members)))
