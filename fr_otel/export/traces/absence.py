"""What the span of a rank that has not entered an op says about it."""

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.export.traces.spans import Member
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankState
from fr_otel.model.verdict import Verdict, VerdictKind

_DOING = {
    RankState.SILENT: "holds the GIL",
    RankState.STOPPED: "stopped",
    RankState.CRASHED: "crashed",
    RankState.CANCELLED: "cancelled",
    RankState.ENDED: "ended",
    RankState.LOST: "no data",
    RankState.NOT_STARTED: "not started",
}


def absence(
    indexed: IndexedJob, number: int, awaits: int | None, verdict: Verdict
) -> tuple[Member, str, tuple[Frame, ...]]:
    """Returns the rank, a word on its state, and its stack."""
    rank, cause = indexed.ranks.get(number), verdict.cause if number in verdict.culprits else None
    if rank is None:
        return Member(number, cause=cause), _DOING[RankState.LOST], ()
    member = Member(number, rank.host, rank.pid, cause=cause)
    if awaits is not None:
        # It is held up itself, and must not pass for the cause.
        return member, f"waits for rank {awaits}", rank.stack
    if verdict.kind is VerdictKind.MISMATCH and cause is None:
        return member._replace(cause=verdict.cause), "not at fault", rank.stack
    if indexed.computing(number):
        return member, "its GPU is stuck in an earlier kernel", rank.stack
    own = users_frames(rank.stack)
    doing = ", ".join(filter(None, (_DOING.get(rank.state), f"in {own[0].function}" if own else None)))
    return member, doing, rank.stack
