"""Cuts a node's report down to what the leader needs of it. Pure."""

from dataclasses import replace

from fr_otel.diagnosis.waits import MOST_RANKS_IN_FULL
from fr_otel.model.record import Frame, Kind, Record, Stage, Status
from fr_otel.model.snapshot import RankSnapshot, RankState

# In a large job, so many runs of so many neighbouring ranks are still sent whole.
_SAMPLES, _SAMPLE_RANKS = 16, 8


def is_sent_whole(rank: int, world_size: int) -> bool:
    """Where a small group is split evenly over an op, the samples show what such groups did at that point."""
    every = world_size // (_SAMPLES * _SAMPLE_RANKS)
    return world_size <= MOST_RANKS_IN_FULL or rank // _SAMPLE_RANKS % every == 0


def for_calm(rank: RankSnapshot) -> RankSnapshot:
    """Returns a small snapshot. While no rank waits for long, the leader looks only for stragglers."""
    last = rank.records[-1:]
    records = tuple(record for record in rank.records if record in last or record.status is not Status.DONE)
    return replace(rank, records=records, calls=None, branches=())


def with_stack(rank: RankSnapshot, latest: tuple[Frame, ...]) -> RankSnapshot:
    """For somebody who is looking at the job, a rank that moves has a stack too."""
    lacks_one = not rank.stack and rank.state is RankState.RUNNING
    return replace(rank, stack=latest, stack_source="hook") if lacks_one else rank


def to_its_wait(rank: RankSnapshot) -> RankSnapshot:
    """A rank that merely waits, with only the ops that show for whom, and whether they disagree.

    Any other rank may be the cause of the hang, and is left whole.
    """
    unfinished = [record for record in rank.records if record.status is not Status.DONE]
    is_plain = (
        rank.state is RankState.RUNNING and rank.records_current and not (rank.handling or rank.threads)
    )
    if not is_plain or not unfinished or any(record.status is Status.FAILED for record in unfinished):
        return rank
    reached = [record for record in unfinished if record.stage is not Stage.QUEUED] or unfinished
    # Where a rank has left out a collective, the next that it has queued in the group shows that.
    first = {_lane(record): record for record in reversed(unfinished)}
    queued = [record for record in first.values() if record.kind is Kind.COLLECTIVE]
    # The last message shows a peer that its part is done. The last collective may have been a mismatch.
    latest = {_lane(record): record for record in rank.records if record.status is Status.DONE}
    groups = {record.group for record in reached}
    finished = [r for r in latest.values() if r.kind is not Kind.COLLECTIVE or r.group in groups]
    kept = set(map(id, (*(finished or latest.values()), *reached, *queued)))
    return replace(rank, records=tuple(record for record in rank.records if id(record) in kept))


def _lane(record: Record) -> object:
    return record.group, record.kind, record.peer, record.tag
