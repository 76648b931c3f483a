"""Makes a message's first line: its first word, the run that it is about, and how the job is."""

from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.diagnosis.judge import wait_times
from fr_otel.messages import (
    from_logs_and_stacks,
    lost_time_words,
    straggler_words,
    waits,
    wording,
)
from fr_otel.model.snapshot import Job, RankSnapshot, RankState, Source
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.text import duration, printable

FAILED = "the job has failed"
_TITLES = {
    VerdictKind.HEALTHY: "HEALTHY",
    VerdictKind.PAUSED: "PAUSED",
    VerdictKind.CRASHED: "CRASH",
    VerdictKind.STRAGGLER: "SLOW",
}


def title(verdict: Verdict) -> str:
    hangs = verdict.stalls or verdict.kind is not VerdictKind.UNKNOWN
    return _TITLES.get(verdict.kind, "STALL" if hangs else "UNKNOWN")


def step(indexed: IndexedJob, verdict: Verdict) -> str | None:
    """Names the step in which the trouble began."""
    if not (verdict.alarming or verdict.awaited) or verdict.kind is VerdictKind.STRAGGLER:
        return None
    for numbers in (verdict.culprits or verdict.awaited, verdict.waiting or indexed.ranks):
        ranks = [rank for number in numbers if (rank := indexed.ranks.get(number)) and rank.step is not None]
        if first := min(ranks, key=lambda rank: rank.step or 0, default=None):
            return f"step {first.step}" + " of this attempt" * first.step_is_counted
    return None


def about(job: Job, text: str, at_step: str | None = None) -> str:
    """Puts the run, its attempt and the step before a text."""
    names = [printable(job.run, 100)] if job.run else []
    names += [f"attempt {printable(job.attempt.partition('-')[0], 20)}"] if job.attempt else []
    # Such as a rank's subprocess makes, whose messages must not pass for the job's.
    names += ["a world of one rank"] if job.world_size == 1 and names and not job.others else []
    names += [at_step] if at_step else []
    return f"{', '.join(names)}: {text}" if names else text


def situation(indexed: IndexedJob, verdict: Verdict) -> str:
    """Says how the job is."""
    if verdict.kind is VerdictKind.HEALTHY:
        text, lost = verdict.reason or "the job is making progress", verdict.lost_time
        return f"{text}, but {lost_time_words.largest_part(lost)}" if lost and lost.is_notable else text
    if verdict.kind is VerdictKind.CRASHED:
        has_first = verdict.culprits and not verdict.links
        return f"{wording.ranks(verdict.culprits)} failed first" if has_first else FAILED
    if verdict.kind is VerdictKind.STRAGGLER:
        return straggler_words.situation(indexed, verdict)
    if indexed.job.source is Source.STACKS and verdict.kind is not VerdictKind.PAUSED:
        return from_logs_and_stacks.situation(indexed, verdict)
    if indexed.job.source is Source.LOG and not (verdict.stalls or verdict.mismatch):
        has_failed = indexed.job.failure or indexed.ranks
        return "the log does not show what went wrong" if has_failed else "the log shows no failure"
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
        return FAILED
    text = "no progress" if waited is None else f"no progress for {duration(waited)}"
    text = waits.summary(indexed, verdict, waited) if verdict.kind is VerdictKind.PAUSED else text
    if indexed.job.aftermath:
        return text
    if over:
        return f"{text}, until {'its last report' if indexed.remembered else 'the job ended'}"
    if left is None:
        return text
    return f"{text}; the timeout " + (f"comes in {duration(max(left, 1))}" if left > 0 else "has passed")


def _standstill(indexed: IndexedJob, verdict: Verdict) -> str:
    numbers = verdict.culprits or [rank for rank in indexed.ranks if indexed.seen(rank)]
    known = filter(None, map(indexed.ranks.get, numbers))
    ranks = [rank for rank in known if rank.state is not RankState.ENDED or rank.exiting]

    def still_s(rank: RankSnapshot) -> float:
        return (rank.idle_s if verdict.alarming or rank.state in DEAD else rank.quiet_s) or 0.0

    lasted = duration(min(map(still_s, ranks), default=0.0))
    if all(rank.exiting for rank in ranks):
        return f"the job has been ending for {lasted}"
    if all(rank.state is RankState.NOT_STARTED for rank in ranks):
        return f"no progress for {lasted}, and no rank has reached init_process_group"
    if all(rank.state in DEAD for rank in ranks):
        return f"every rank stood still for {lasted}" + ", and was then killed" * (not indexed.job.aftermath)
    return f"{'no progress' if verdict.alarming else 'no rank has been in a collective'} for {lasted}"
