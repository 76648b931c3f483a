"""Has the words that differ for a job that is known only from its log or from its stacks."""

import os

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.messages import wording
from fr_otel.messages.message import Message, Row
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict
from fr_otel.text import printable

_MOST_QUOTES = 6


def retold(job: Job, verdict: Verdict) -> Message | None:
    """Returns the message that fr-otel wrote into the log, if that is the verdict."""
    if not (job.told and verdict.retold):
        return None
    title, _, summary = job.told.headline.partition(" ")
    source = f"this is what fr-otel wrote at the time, read from {printable(job.location or 'the log', 300)}"
    rows = (*(Row(*row) for row in job.told.rows), Row("log", (source,)))
    return Message(title, summary.strip(), rows)


def quoted(job: Job, verdict: Verdict) -> list[str]:
    """Quotes the log's lines of the named ranks, and of one rank for each op that is waited in."""
    by_rank = wording.grouped(job.quotes, lambda quote: quote.rank)
    sides = verdict.mismatch.sides if verdict.mismatch else ()
    witnesses = [side.ranks[0] for side in sides] or [stall.waiting[0] for stall in verdict.stalls[:2]]
    named = [rank for rank in verdict.culprits or verdict.suspects if rank in by_rank][:2]
    chosen = [quote for rank in (*named, *witnesses) for quote in by_rank.get(rank, [])[:2]]
    if not verdict.culprits:
        chosen += by_rank.get(None, [])[:2]
    shown = list(dict.fromkeys(chosen or job.quotes))[:_MOST_QUOTES]
    several = len({quote.file for quote in job.quotes}) > 1
    return [
        f"{_short(quote.file) + ':' if several else 'line '}{quote.line}: {printable(quote.text)}"
        for quote in shown
    ]


def _short(path: str) -> str:
    return printable(path if len(path) <= 40 else os.path.join("…", *path.split("/")[-2:]), 100)


def other_call(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    who, stack = wording.who_all(indexed, verdict.culprits), indexed.ranks[verdict.culprits[0]].stack
    return [f"{who} made a call that the others are not in", f"in {wording.stack(stack)}"]


def situation(indexed: IndexedJob, verdict: Verdict) -> str:
    count = len(verdict.waiting)
    if not count:
        return "the stacks cannot tell how the job is" if not verdict.culprits else "the job does not go on"
    return f"{count} of {indexed.world_size} ranks {'waits' if count == 1 else 'wait'} and did not move"
