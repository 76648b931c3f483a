"""The verdict that came with a job's metrics or a node's folder, beside its ranks' ops. It judges nothing."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Stall, Verdict, VerdictKind


def as_reported(job: Job, said: Verdict) -> Verdict:
    """Returns the agents' verdict, with only what can be shown without the ranks that they saw."""
    indexed = IndexedJob(job)
    excuses = (rank.excuse for rank in job.ranks if rank.excuse and said.kind is VerdictKind.PAUSED)
    return Verdict(
        said.kind,
        said.confidence,
        said.culprits,
        said.waiting,
        indexed.missing,
        () if said.kind is VerdictKind.STRAGGLER else _stalls(indexed, said),
        excuse=next(excuses, None),
        suspects=said.suspects,
        reason=said.reason,
        cause=said.cause,
        awaited=said.awaited,
        proof=said.proof,
        activity=said.activity,
        severity=said.severity,
        waited_s=said.waited_s,
        out_of_step=said.out_of_step,
        links=said.links,
        outsiders=said.outsiders,
    )


def _stalls(indexed: IndexedJob, said: Verdict) -> tuple[Stall, ...]:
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
