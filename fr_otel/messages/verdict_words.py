"""Puts a verdict's message together, for the job's log, the terminal and the alert."""

from collections.abc import Sequence

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.messages import (
    evidence,
    from_logs_and_stacks,
    headline,
    lost_time_words,
    other_worlds,
    others,
    out_of_step,
    parting,
    problem,
    recurrence_words,
    step_time_words,
    waits,
    wording,
)
from fr_otel.messages.message import Message, Row
from fr_otel.model.lost_time import LostTime
from fr_otel.model.snapshot import Job
from fr_otel.model.step_time import Slowdown
from fr_otel.model.verdict import Cause, OutOfStep, Verdict, VerdictKind
from fr_otel.text import duration, printable


def explain(
    job: Job, verdict: Verdict, *, trace_id: str | None = None, abort_in_s: float | None = None
) -> Message:
    """Makes the verdict's message. `trace_id` is that of the first stall, where it was exported."""
    indexed = IndexedJob(job)
    if retold := from_logs_and_stacks.retold(job, verdict):
        return retold
    if verdict.out_of_step and verdict.kind is VerdictKind.HEALTHY:
        return desync(job, verdict.out_of_step)
    suspects = verdict.suspects if verdict.kind is not VerdictKind.MISMATCH else ()
    why = verdict.reason if verdict.alarming and verdict.kind is not VerdictKind.STRAGGLER else ""
    is_named = verdict.culprits or other_worlds.has_culprit(verdict)
    rows: dict[str, Sequence[str | None]] = {
        "culprit" if is_named else "problem" if verdict.alarming else "awaited": [
            *other_worlds.awaited(indexed, verdict),
            *problem.describe(other_worlds.as_judged(indexed, verdict), verdict),
        ],
        "parted": parting.describe(verdict.parting),
        "cause": [_why(verdict.cause)],
        "history": recurrence_words.describe(verdict.cause.recurrence if verdict.cause else None, job.run),
        "why": [why and (why if is_named else f"no rank is named: {why}")],
        "wait": waits.judgement(verdict, is_over=bool(job.aftermath)),
        "suspects": [wording.ranks(suspects)] if suspects else [],
        "next": [printable(verdict.cause.advice) if verdict.cause else waits.what_follows(indexed, verdict)],
        "lost time": lost_time_words.describe(verdict.lost_time, advised=bool(verdict.lags)),
        "others" if waits.described(verdict) and verdict.kind is not VerdictKind.DEADLOCK else "ranks": [
            *others.who_waits(indexed, verdict),
            *others.where_they_are(indexed, verdict),
        ],
        "worlds": other_worlds.where_they_are(indexed, verdict),
        "evidence": [evidence.describe(indexed, verdict, trace_id)],
        "log": from_logs_and_stacks.quoted(job, verdict),
        "note": evidence.notes(indexed, verdict),
    }
    situation = headline.situation(indexed, verdict)
    title = "CRASH" if situation == headline.FAILED else headline.title(verdict)
    situation = f"hung, then {printable(job.aftermath, 60)}; {situation}" if job.aftermath else situation
    if abort_in_s is not None:
        left = duration(max(abort_in_s, 1))
        situation += f"; fr-otel ends the job in {left}" + ("" if verdict.proof else " unless it moves")
    shown = (Row(label, tuple(filter(None, lines))) for label, lines in rows.items())
    return Message(
        title,
        headline.about(job, situation, headline.step(indexed, verdict)),
        tuple(row for row in shown if row.lines),
    )


def desync(job: Job, found: OutOfStep) -> Message:
    return Message(
        "DESYNC", headline.about(job, out_of_step.SITUATION), out_of_step.rows(IndexedJob(job), found)
    )


def bare_message(job: Job, verdict: Verdict) -> Message:
    """Makes the least message that names the culprits, for when `explain` has failed."""
    rows = (Row("culprit", (wording.ranks(verdict.culprits),)),) if verdict.culprits else ()
    return Message(headline.title(verdict), headline.about(job, f"the verdict is {verdict.kind.value}"), rows)


def cleared(job: Job, before: Verdict, lasted_s: float | None) -> Message:
    what = "no rank keeps the others waiting" if before.kind is VerdictKind.STRAGGLER else "the job goes on"
    after = "" if lasted_s is None else f", {duration(lasted_s)} after the message above"
    return Message("CLEARED", headline.about(job, what + after))


def aborted(job: Job, verdict: Verdict) -> Message:
    limit = duration(job.limits.abort_s or 0.0)
    why = f"no progress for {limit} (FR_OTEL_ABORT_SECONDS), so fr-otel ends the job"
    return Message("ABORT", headline.about(job, why), explain(job, verdict).rows)


def ended(job: Job, before: Verdict) -> Message:
    return Message("ENDED", headline.about(job, "the job has ended" + " while it hung" * before.hangs))


def slower(job: Job, slowdown: Slowdown) -> Message:
    return Message("SLOWER", headline.about(job, step_time_words.in_one_line(slowdown)))


def lost_at_the_end(job: Job, lost: LostTime) -> Message:
    return Message("LOST", headline.about(job, lost_time_words.in_one_line(lost)))


def _why(cause: Cause | None) -> str | None:
    if cause is None or not cause.evidence:
        return None
    name = "" if cause.name == Cause().name else f"{cause.name.replace('_', ' ')}: "
    return printable(name + cause.evidence, 600)
