"""Adds the records that nodes have saved to the latest, which their reports hold."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fr_otel.model.record import Record, Status, Totals
from fr_otel.model.snapshot import Job
from fr_otel.runfolder import files, layout
from fr_otel.runfolder.allowance import Allowance
from fr_otel.runfolder.finder import Attempt


def _totals(records: Iterable[Record]) -> Iterator[Totals]:
    alike: dict[object, list[Record]] = {}
    for record in records:
        alike.setdefault((record.group, record.name, record.status, record.source), []).append(record)
    for same in alike.values():
        one, size = same[0], sum(record.payload.size_bytes or 0 for record in same)
        durations = [r.duration_ns for r in same if r.duration_ns is not None and one.status is Status.DONE]
        yield Totals(one.group, one.name, one.status, one.source, len(same), size, tuple(durations))


def with_history(
    attempt: Attempt, job: Job, most_records: int | None, notes: list[str], allowance: Allowance
) -> Job:
    """Adds the saved records. Beyond a rank's share of `most_records`, older ones are only summed up."""
    ranks = {rank.rank: rank for rank in job.ranks}
    # The history can be newer than the snapshot, whose view of the last ops the verdict rests on.
    until_ns = {rank.rank: max((r.start_ns for r in rank.records), default=0) for rank in job.ranks}
    latest = most_records // max(len(ranks), 1) + 1 if most_records else None
    earlier: list[Totals] = []
    # A rank is in several files where its agent was restarted, or the folder was copied twice.
    summed_until_ns: dict[int, int] = {}
    nodes = files.load_all(attempt.paths(layout.HISTORY), layout.NodeHistory, notes, allowance)
    for saved in (saved for node in nodes for saved in node.ranks):
        if (rank := ranks.get(saved.rank)) is None:
            continue
        since_ns = summed_until_ns.get(rank.rank, -1)
        kept = [record for record in saved.records if since_ns < record.start_ns <= until_ns[rank.rank]]
        unique = {(r.start_ns, r.group, r.seq, r.kind, r.peer): r for r in (*kept, *rank.records)}
        records = sorted(unique.values(), key=lambda record: record.start_ns)
        if latest and len(records) > latest:
            held = set(map(id, (*rank.records, *records[-latest:])))
            earlier += _totals(record for record in records if id(record) not in held)
            summed_until_ns[rank.rank] = records[-latest - 1].start_ns
            records = [record for record in records if id(record) in held]
        ranks[rank.rank] = replace(rank, records=tuple(records))
    return replace(job, ranks=tuple(ranks.values()), earlier=tuple(earlier))
