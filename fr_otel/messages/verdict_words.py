"""A verdict in words, for the job's log, the terminal and the alert. Short at any number of ranks."""

from collections.abc import Sequence

from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.diagnosis.judge import wait_times
from fr_otel.diagnosis.ops import INIT
from fr_otel.messages import (
    culprits,
    lost_time_words,
    other_worlds,
    others,
    out_of_step,
    parting,
    recurrence_words,
    sides,
    step_time_words,
    straggler_words,
    waits,
    wording,
)
from fr_otel.messages import from_logs_and_stacks as unprepared
from fr_otel.messages.message import Message, Row
from fr_otel.model.lost_time import LostTime
from fr_otel.model.record import REPLAY, Kind, Stage
from fr_otel.model.snapshot import Job, RankSnapshot, RankState, Source
from fr_otel.model.step_time import Slowdown
from fr_otel.model.verdict import Cause, Confidence, OutOfStep, Verdict, VerdictKind
from fr_otel.text import duration, printable

_MOST_SHOWN = 4
_MOST_NOTES = 8
_FAILED = "the job has failed"
_TITLES = {
    VerdictKind.HEALTHY: "HEALTHY",
    VerdictKind.PAUSED: "PAUSED",
    VerdictKind.CRASHED: "CRASH",
    VerdictKind.STRAGGLER: "SLOW",
}


def explain(
    job: Job, verdict: Verdict, *, trace_id: str | None = None, abort_in_s: float | None = None
) -> Message:
    """`trace_id` is that of the first stall, where it was exported."""
    indexed = IndexedJob(job)
    if retold := unprepared.retold(job, verdict):
        return retold
    if verdict.out_of_step and verdict.kind is VerdictKind.HEALTHY:
        return desync(job, verdict.out_of_step)
    suspects = verdict.suspects if verdict.kind is not VerdictKind.MISMATCH else ()
    why = verdict.reason if verdict.alarming and verdict.kind is not VerdictKind.STRAGGLER else ""
    is_named = verdict.culprits or other_worlds.has_culprit(verdict)
    rows: dict[str, Sequence[str | None]] = {
        "culprit" if is_named else "problem" if verdict.alarming else "awaited": [
            *other_worlds.awaited(indexed, verdict),
            *_what(other_worlds.as_judged(indexed, verdict), verdict),
        ],
        "parted": parting.describe(verdict.parting),
        "cause": [_why(verdict.cause)],
        "history": recurrence_words.describe(verdict.cause.recurrence if verdict.cause else None, job.run),
        "why": [why and (why if is_named else f"no rank is named: {why}")],
        "wait": waits.judgement(verdict),
        "suspects": [wording.ranks(suspects)] if suspects else [],
        "next": [printable(verdict.cause.advice) if verdict.cause else waits.what_follows(indexed, verdict)],
        "lost time": lost_time_words.describe(verdict.lost_time, advised=bool(verdict.lags)),
        "others" if waits.described(verdict) and verdict.kind is not VerdictKind.DEADLOCK else "ranks": [
            *others.who_waits(indexed, verdict),
            *others.where_they_are(indexed, verdict),
        ],
        "worlds": other_worlds.where_they_are(indexed, verdict),
        "evidence": [_evidence(indexed, verdict, trace_id)],
        "log": unprepared.quoted(job, verdict),
        "note": notes(indexed, verdict),
    }
    situation = _situation(indexed, verdict)
    title = "CRASH" if situation == _FAILED else _title(verdict)
    situation = f"hung, then {printable(job.aftermath, 60)}; {situation}" if job.aftermath else situation
    if abort_in_s is not None:
        left = duration(max(abort_in_s, 1))
        situation += f"; fr-otel ends the job in {left}" + ("" if verdict.proof else " unless it moves")
    shown = (Row(label, tuple(filter(None, lines))) for label, lines in rows.items())
    return Message(
        title, _about(job, situation, _step(indexed, verdict)), tuple(row for row in shown if row.lines)
    )


def desync(job: Job, found: OutOfStep) -> Message:
    return Message("DESYNC", _about(job, out_of_step.SITUATION), out_of_step.rows(IndexedJob(job), found))


def bare_message(job: Job, verdict: Verdict) -> Message:
    """For when `explain` has failed."""
    rows = (Row("culprit", (wording.ranks(verdict.culprits),)),) if verdict.culprits else ()
    return Message(_title(verdict), _about(job, f"the verdict is {verdict.kind.value}"), rows)


def cleared(job: Job, before: Verdict, lasted_s: float | None) -> Message:
    what = "no rank keeps the others waiting" if before.kind is VerdictKind.STRAGGLER else "the job goes on"
    after = "" if lasted_s is None else f", {duration(lasted_s)} after the message above"
    return Message("CLEARED", _about(job, what + after))


def aborted(job: Job, verdict: Verdict) -> Message:
    limit = duration(job.limits.abort_s or 0.0)
    why = f"no progress for {limit} (FR_OTEL_ABORT_SECONDS), so fr-otel ends the job"
    return Message("ABORT", _about(job, why), explain(job, verdict).rows)


def ended(job: Job, before: Verdict) -> Message:
    return Message("ENDED", _about(job, "the job has ended" + " while it hung" * before.hangs))


def slower(job: Job, slowdown: Slowdown) -> Message:
    return Message("SLOWER", _about(job, step_time_words.in_one_line(slowdown)))


def lost_at_the_end(job: Job, lost: LostTime) -> Message:
    return Message("LOST", _about(job, lost_time_words.in_one_line(lost)))


def _title(verdict: Verdict) -> str:
    hangs = verdict.stalls or verdict.kind is not VerdictKind.UNKNOWN
    return _TITLES.get(verdict.kind, "STALL" if hangs else "UNKNOWN")


def _step(indexed: IndexedJob, verdict: Verdict) -> str | None:
    """The step in which the trouble began."""
    if not (verdict.alarming or verdict.awaited) or verdict.kind is VerdictKind.STRAGGLER:
        return None
    for numbers in (verdict.culprits or verdict.awaited, verdict.waiting or indexed.ranks):
        ranks = [rank for number in numbers if (rank := indexed.ranks.get(number)) and rank.step is not None]
        if first := min(ranks, key=lambda rank: rank.step or 0, default=None):
            return f"step {first.step}" + " of this attempt" * first.step_is_counted
    return None


def _about(job: Job, text: str, step: str | None = None) -> str:
    names = [printable(job.run, 100)] if job.run else []
    names += [f"attempt {printable(job.attempt.partition('-')[0], 20)}"] if job.attempt else []
    # Such as a rank's subprocess makes, whose messages must not pass for the job's.
    names += ["a world of one rank"] if job.world_size == 1 and names and not job.others else []
    names += [step] if step else []
    return f"{', '.join(names)}: {text}" if names else text


def _situation(indexed: IndexedJob, verdict: Verdict) -> str:
    if verdict.kind is VerdictKind.HEALTHY:
        text, lost = verdict.reason or "the job is making progress", verdict.lost_time
        return f"{text}, but {lost_time_words.largest_part(lost)}" if lost and lost.is_notable else text
    if verdict.kind is VerdictKind.CRASHED:
        return (
            f"{wording.ranks(verdict.culprits)} failed first"
            if verdict.culprits and not verdict.links
            else _FAILED
        )
    if verdict.kind is VerdictKind.STRAGGLER:
        return straggler_words.situation(indexed, verdict)
    if indexed.job.source is Source.STACKS and verdict.kind is not VerdictKind.PAUSED:
        return unprepared.situation(indexed, verdict)
    if indexed.job.source is Source.LOG and not (verdict.stalls or verdict.mismatch):
        return (
            "the log does not show what went wrong"
            if indexed.job.failure or indexed.ranks
            else "the log shows no failure"
        )
    if not verdict.stalls:
        if verdict.kind is VerdictKind.UNKNOWN or verdict.mismatch:
            return "the data cannot tell how the job is" if verdict.mismatch is None else "ranks disagree"
        return _standstill(indexed, verdict)
    if indexed.from_files:
        count = len({*verdict.waiting, *(rank for stall in verdict.stalls for rank in stall.waiting)})
        return f"{count} of {indexed.world_size} ranks {'waits' if count == 1 else 'wait'} in unfinished ops"
    waited, left, _ = wait_times(indexed, verdict)
    ranks = [indexed.ranks[rank] for stall in verdict.stalls for rank in stall.waiting]
    over = all(rank.state in DEAD for rank in ranks) or indexed.remembered
    # Another node may show its ranks as they were just before the crash took them.
    crashed = any(rank.state is RankState.CRASHED for rank in indexed.ranks.values())
    if (over or (crashed and waited is not None)) and (waited or 0.0) < indexed.skew_s:
        return _FAILED
    text = "no progress" if waited is None else f"no progress for {duration(waited)}"
    text = waits.summary(indexed, verdict, waited) if verdict.kind is VerdictKind.PAUSED else text
    if indexed.job.aftermath:
        return text
    if over:
        return f"{text}, until {'its last report' if indexed.remembered else 'the job ended'}"
    if left is None:
        return text
    return (
        f"{text}; the timeout comes in {duration(max(left, 1))}"
        if left > 0
        else f"{text}; the timeout has passed"
    )


def _standstill(indexed: IndexedJob, verdict: Verdict) -> str:
    numbers = verdict.culprits or [rank for rank in indexed.ranks if indexed.seen(rank)]
    ranks = [
        rank
        for rank in map(indexed.ranks.get, numbers)
        if rank and (rank.state is not RankState.ENDED or rank.exiting)
    ]

    def still_s(rank: RankSnapshot) -> float:
        return (rank.idle_s if verdict.alarming or rank.state in DEAD else rank.quiet_s) or 0.0

    lasted = duration(min(map(still_s, ranks), default=0.0))
    if all(rank.exiting for rank in ranks):
        return f"the job has been ending for {lasted}"
    if all(rank.state is RankState.NOT_STARTED for rank in ranks):
        return f"no progress for {lasted}, and no rank has reached init_process_group"
    if all(rank.state in DEAD for rank in ranks):
        return f"every rank stood still for {lasted}" + (
            "" if indexed.job.aftermath else ", and was then killed"
        )
    return (
        f"no progress for {lasted}" if verdict.alarming else f"no rank has been in a collective for {lasted}"
    )


def _why(cause: Cause | None) -> str | None:
    if cause is None or not cause.evidence:
        return None
    name = "" if cause.name == Cause().name else f"{cause.name.replace('_', ' ')}: "
    return printable(name + cause.evidence, 600)


def _what(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    kind = verdict.kind
    if kind is VerdictKind.PAUSED:
        return waits.awaited(indexed, verdict)
    if kind is VerdictKind.DEADLOCK and verdict.outsiders:
        return ["the worlds wait for each other: they issued ops in different orders, or one skipped an op"]
    if kind is VerdictKind.MISMATCH and not (verdict.stalls or verdict.mismatch):
        return unprepared.other_call(indexed, verdict) if indexed.job.source is not Source.RECORDS else []
    if kind in (VerdictKind.MISMATCH, VerdictKind.DEADLOCK):
        return sides.describe(indexed, verdict)
    if kind is VerdictKind.ALL_STUCK:
        return [] if verdict.stalls else ["no rank is in an op, and none moves or works"]
    is_a_link = verdict.cause is not None and verdict.cause.name == "link"
    if verdict.culprits and (verdict.links or (is_a_link and kind is VerdictKind.ALL_WAITING)):
        return [f"{wording.who_all(indexed, verdict.culprits)}: the host is cut off from the others"]
    if kind is VerdictKind.ALL_WAITING and verdict.culprits:
        return [f"{wording.who_all(indexed, verdict.culprits)}: the host reports a fault while all wait"]
    if kind is VerdictKind.ALL_WAITING:
        return [_all_waiting(indexed, verdict)] if verdict.stalls else []
    if kind is VerdictKind.STRAGGLER:
        return straggler_words.describe(indexed, verdict)
    if verdict.failed_alike:
        return culprits.failed_alike(indexed, verdict)
    lines = culprits.describe(indexed, verdict)
    if kind is VerdictKind.CRASHED and not lines:
        ended = [
            (r.ending.at_ns, r.rank)
            for r in indexed.ranks.values()
            if r.state is RankState.CRASHED and r.ending
        ]
        if ended and verdict.stalls:
            rank = min(ended)[1]
            lines.append(f"{wording.who(indexed, rank)} {culprits.how_it_ended(indexed.ranks[rank].ending)}")
    if not (verdict.culprits or other_worlds.has_culprit(verdict)) and verdict.stalls:
        inside: dict[str, set[int]] = {}
        for stall in verdict.stalls:
            inside.setdefault(wording.op(indexed, stall.record), set()).update(stall.waiting)
        shown = list(inside.items())[: 1 if indexed.on_record else _MOST_SHOWN]
        lines += [f"{op} does not finish on {wording.ranks(ranks)}" for op, ranks in shown]
    return lines


def _all_waiting(indexed: IndexedJob, verdict: Verdict) -> str:
    """The network is the suspect only when every rank is known to have started the op."""
    stall = verdict.stalls[0]
    op = wording.op(indexed, stall.record)
    everyone = "every member" if stall.record.kind is Kind.COLLECTIVE else "both ends"
    end = "not all have finished" if verdict.suspects else "none has finished"
    heads = [indexed.head(rank) for rank in stall.waiting]
    stages = {head and head.stage for head in heads}
    if verdict.links and stall.absent:
        return f"{op} waits for {wording.ranks(stall.absent)}, where an earlier op has not finished"
    if verdict.links or (verdict.cause and verdict.cause.name not in ("unknown", "link")):
        return f"{everyone} entered {op} and {end}"
    if stages == {Stage.CONNECTING}:
        return f"{everyone} came to {op}, but they cannot connect: suspect the network or its settings"
    if indexed.backend(stall.record) == "gloo" or stall.record.op == INIT:
        return f"{everyone} entered {op} and {end}: suspect the network or a device"
    if stages == {Stage.STARTED} and stall.record.op == REPLAY:
        return f"every GPU is inside {op}: any kernel of the graph may be stuck, on any GPU, or the network"
    if stages == {Stage.STARTED}:
        return f"every GPU has reached {op} and {end}: suspect the network or a device"
    if stages == {Stage.QUEUED}:
        return f"{everyone} queued {op}, but no GPU has reached it: all are still computing"
    hint = "; TORCH_NCCL_ENABLE_TIMING=1 would show it" if indexed.from_files else ""
    return f"{everyone} queued {op} and {end}; whether every GPU has reached it is not known{hint}"


def _evidence(indexed: IndexedJob, verdict: Verdict, trace_id: str | None) -> str:
    job = indexed.job
    if job.source is not Source.RECORDS:
        return unprepared.evidence(indexed, verdict)
    seen = 0 if indexed.remembered else indexed.world_size - len(verdict.missing)
    parts = [f"{seen} of {indexed.world_size} ranks {'have a dump' if indexed.from_files else 'reporting'}"]
    if indexed.remembered:
        parts.append("this is their last report")
    elif job.partial and verdict.missing and not indexed.from_files:
        one = len({rank.node for rank in job.ranks if indexed.seen(rank.rank)}) <= 1
        parts.append("only this node is seen" if one else f"{wording.ranks(verdict.missing)} out of sight")
    elif verdict.missing:
        parts.append(f"nothing from {wording.ranks(verdict.missing)}")
    if 0 < len(empty := [r.rank for r in job.ranks if not r.records]) < len(job.ranks) and indexed.from_files:
        parts.append(f"no op is recorded on {wording.ranks(empty)}")
    if verdict.confidence is Confidence.INFERRED and verdict.culprits:
        parts.append("the blame is inferred")
    if trace_id:
        parts.append(f"trace {printable(trace_id, 32)}")
    if job.location:
        verb = "read from" if indexed.from_files or "://" in job.location else "saved in"
        parts.append(f"{verb} {printable(job.location, 300)}")
    return "; ".join(parts)


def notes(indexed: IndexedJob, verdict: Verdict, most: int | None = _MOST_NOTES) -> list[str]:
    found = list(indexed.job.notes)
    found += waits.what_was_learned(indexed, verdict)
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
