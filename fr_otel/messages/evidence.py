"""Says what a verdict rests on, and what its data lacks."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.messages import (
    waits,
    wording,
)
from fr_otel.model.snapshot import Source
from fr_otel.model.verdict import Confidence, Verdict
from fr_otel.text import printable

_MOST_NOTES = 8


def _coverage(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Says how many of the ranks the data has, and which it lacks."""
    job, size, missing = indexed.job, indexed.world_size, verdict.missing
    lacking = [f"nothing from {wording.ranks(missing)}"] if missing else []
    if job.source is Source.LOG:
        return [f"lines of {len(indexed.ranks)} of {size} ranks", *lacking] if indexed.ranks else []
    if job.source is Source.STACKS:
        counted = sum(any(view.counted for view in rank.groups) for rank in job.ranks)
        stacks = f"stacks of {sum(bool(rank.stack) for rank in job.ranks)} of {size} ranks"
        return [stacks, *[f"NCCL's counts of {counted}"] * bool(counted), *lacking]
    if indexed.from_files:
        if 0 < len(empty := [rank.rank for rank in job.ranks if not rank.records]) < len(job.ranks):
            lacking.append(f"no op is recorded on {wording.ranks(empty)}")
        return [f"{size - len(missing)} of {size} ranks have a dump", *lacking]
    if indexed.remembered:
        return [f"0 of {size} ranks reporting", "this is their last report"]
    if job.partial and missing:
        is_alone = len({rank.node for rank in job.ranks if indexed.seen(rank.rank)}) <= 1
        lacking = ["only this node is seen" if is_alone else f"{wording.ranks(missing)} out of sight"]
    return [f"{size - len(missing)} of {size} ranks reporting", *lacking]


def describe(indexed: IndexedJob, verdict: Verdict, trace_id: str | None) -> str:
    job, parts = indexed.job, _coverage(indexed, verdict)
    if verdict.confidence is Confidence.INFERRED and verdict.culprits:
        parts.append("the blame is inferred")
    if trace_id:
        parts.append(f"trace {printable(trace_id, 32)}")
    if job.location:
        is_theirs = indexed.from_files or "://" in job.location
        was_read = job.source is Source.LOG or (job.source is Source.RECORDS and is_theirs)
        parts.append(f"{'read from' if was_read else 'saved in'} {printable(job.location, 300)}")
    return "; ".join(parts)


def notes(indexed: IndexedJob, verdict: Verdict, most: int | None = _MOST_NOTES) -> list[str]:
    found = [*indexed.job.notes, *waits.what_was_learned(indexed, verdict)]
    shared: dict[str, list[int]] = {}
    for rank in indexed.ranks.values():
        for note in rank.notes:
            shared.setdefault(note, []).append(rank.rank)
    for note, ranks in shared.items():
        found.append(note if len(ranks) == len(indexed.ranks) else f"{wording.ranks(ranks)}: {note}")
    if most is not None and len(found) > most:
        found[most - 1 :] = [f"and {len(found) - most + 1} more; --json lists them all"]
    if indexed.from_files and verdict.stalls and not indexed.job.quotes:
        found.append("dumps do not say when they were taken: this assumes that the job was stuck then")
    return [printable(note, 600) for note in found]
