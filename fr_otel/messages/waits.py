"""Says how a wait is judged: who is awaited, what moves, and what follows from that."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.judge import all_gpus_compute, place_of
from fr_otel.messages import other_worlds, wording
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.model.verdict import Activity, Excuse, ExcuseKind, Proof, Verdict, VerdictKind
from fr_otel.text import duration, printable

_MOST_SHOWN = 4
_PROOFS = {
    Proof.MISMATCH: "the ranks have issued different ops",
    Proof.CYCLE: "the ranks wait for each other",
    Proof.EXITED: "an awaited rank has ended",
    Proof.GPU_FAULT: "an awaited rank's GPU reports a fault",
    Proof.LINK_DEAD: "a link is dead",
    Proof.NODE_LOST: "a node is lost",
}


def described(verdict: Verdict) -> tuple[int, ...]:
    """Returns the ranks that the message's first row is about."""
    return verdict.awaited if verdict.kind is VerdictKind.PAUSED else verdict.culprits


def summary(indexed: IndexedJob, verdict: Verdict, waited_s: float | None) -> str:
    """Makes the headline of a pause."""
    waiting = [rank for rank in verdict.waiting if rank not in verdict.awaited] or verdict.waiting
    text = f"{wording.ranks(waiting)} {'has' if len(waiting) == 1 else 'have'} waited"
    text += "" if waited_s is None else f" {duration(waited_s)}"
    if all_gpus_compute(indexed, verdict):
        return f"{text}, while every GPU computes"
    if not verdict.awaited and (elsewhere := other_worlds.summary(indexed.job, verdict)):
        return f"{text} for {elsewhere}"
    if not verdict.awaited or set(verdict.awaited) >= set(verdict.waiting):
        return f"{text} in an op that has yet to finish"
    text += f" for {wording.ranks(verdict.awaited)}"
    if verdict.excuse:
        return f"{text}, as was declared"
    ranks = [indexed.ranks[rank] for rank in verdict.awaited if indexed.seen(rank)]
    verb = "is" if len(verdict.awaited) == 1 else "are"
    if not ranks:
        return f"{text}, which {verb} out of sight"
    if all(rank.working for rank in ranks):
        return f"{text}, which {verb} moving"
    return f"{text}, some of which are moving" if any(rank.working for rank in ranks) else text


def _declared(excuse: Excuse) -> str:
    reason = printable(excuse.reason, 100)
    doing = {
        ExcuseKind.COMPILING: "is compiling",
        ExcuseKind.FUNCTION: f"is in {reason}, where a wait is expected",
        ExcuseKind.EXPECTED: f"announced a wait: {reason}",
    }[excuse.kind]
    return f"{doing}; no alarm for another {duration(max(excuse.remaining_s, 1))}"


def _place(indexed: IndexedJob, rank: RankSnapshot) -> str:
    """Says where a rank is. One that issues other ops has no stack taken, but its last op shows it."""
    if rank.stack:
        return f"in {wording.stack(rank.stack)}"
    if not rank.records:
        return ""
    last = rank.records[-1]
    site = f", in {wording.frame(last.site)}" if last.site else ""
    return f"at {wording.op(indexed, last._replace(seq=0))}{site}"


def _doing(indexed: IndexedJob, rank: RankSnapshot) -> str:
    if indexed.computing(rank.rank):
        return "its GPU is in a kernel that comes before the op"
    if rank.working or rank.idle_s is None:
        return printable(rank.work, 200)
    return ": ".join(filter(None, (f"still for {duration(rank.idle_s)}", printable(rank.work, 200))))


def awaited(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    """Says where the awaited ranks of a pause are, and what moves. Those at one place go together."""
    excuse, ranks = verdict.excuse, [indexed.ranks[rank] for rank in verdict.awaited if indexed.seen(rank)]
    lines = [f"{wording.who(indexed, excuse.rank)} {_declared(excuse)}"] if excuse else []
    moving_first = sorted(ranks, key=lambda rank: not rank.working)
    alike = wording.grouped(moving_first, lambda rank: (_place(indexed, rank), rank.working))
    for (place, _), same in list(alike.items())[:_MOST_SHOWN]:
        where = f" {'is' if len(same) == 1 else 'are'} {place}" if place else ""
        doing = _doing(indexed, same[0])
        doing = f"rank {same[0].rank}: {doing}" if doing and len(same) > 1 else doing
        who = wording.who_all(indexed, [rank.rank for rank in same])
        lines.append("; ".join(filter(None, (who + where, doing))))
    if rest := [rank.rank for same in list(alike.values())[_MOST_SHOWN:] for rank in same]:
        lines.append(f"also awaited: {wording.ranks(rest)}")
    if unseen := [rank for rank in verdict.awaited if not indexed.seen(rank)]:
        lines.append(f"nothing is known here of {wording.ranks(unseen)}")
    if (
        not any(rank.working for rank in ranks)
        and verdict.activity is Activity.MOVING
        and not (excuse or verdict.outsiders)
    ):
        waiting = (indexed.ranks[rank] for rank in verdict.waiting if rank not in verdict.awaited)
        if busy := next((rank for rank in waiting if rank.working), None):
            lines.append(f"rank {busy.rank} is not blocked yet; {printable(busy.work, 200)}")
    return lines


def judgement(verdict: Verdict, is_over: bool) -> list[str]:
    """Says of a stall whether waiting can help. `is_over` means that the job has ended since."""
    if not (verdict.hangs and verdict.stalls):
        return []
    if verdict.proof:
        return [f"it cannot end, because {_PROOFS[verdict.proof]}"]
    if verdict.activity is Activity.MOVING:
        return ["something that is awaited still moves, but half of torch's timeout has passed"]
    if verdict.activity is Activity.STILL:
        # Metrics say that the wait is still, but not for how long.
        moved = "moves" if verdict.still_s is None else f"has moved for {duration(verdict.still_s)}"
        return [f"nothing that is awaited {moved}" + "; it may yet end" * (not is_over)]
    return []


def what_follows(indexed: IndexedJob, verdict: Verdict) -> str | None:
    """Gives the advice for a pause."""
    if verdict.kind is not VerdictKind.PAUSED or not verdict.stalls or verdict.excuse:
        return None
    limits = indexed.job.limits
    if verdict.activity is Activity.STILL:
        return f"nothing yet; it is a stall once it has been still for {duration(limits.still_limit_s)}"
    return "nothing yet; it becomes a stall if it stands still, or at half of torch's timeout"


def what_was_learned(indexed: IndexedJob, verdict: Verdict) -> list[str]:
    limits, notes = indexed.job.limits, []
    if limits.longest_still_s:
        notes.append(
            f"this run's longest still wait that cleared lasted {duration(limits.longest_still_s)}, "
            f"so a still wait is no stall, and is not ended, before {duration(limits.still_limit_s)}"
        )
    would_be_ended = limits.abort_s and verdict.hangs and not verdict.proof
    if would_be_ended and limits.ended_before == (place_of(indexed, verdict) or None):
        before = "the last attempt was ended at this step and place"
        notes.append(f"{before}, so this one is not: a restart did not help")
    return notes
