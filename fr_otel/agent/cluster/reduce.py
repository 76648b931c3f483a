"""Cuts a node's report down to what the leader needs of it. Pure."""

from dataclasses import replace

from fr_otel.model.record import Frame, Kind, Record, Stage, Status
from fr_otel.model.snapshot import GroupView, RankSnapshot, RankState

# Up to this many ranks, the leader has the time for all their records.
MOST_RANKS_IN_FULL = 1024


def for_calm(rank: RankSnapshot) -> RankSnapshot:
    """While no rank waits for long, the leader looks only for stragglers."""
    last = rank.records[-1:]
    records = tuple(record for record in rank.records if record in last or record.status is not Status.DONE)
    return replace(rank, records=records, sites=None)


def with_stack(rank: RankSnapshot, latest: tuple[Frame, ...]) -> RankSnapshot:
    """For somebody who is looking at the job, a rank that moves has a stack too."""
    lacks_one = not rank.stack and rank.state is RankState.RUNNING
    return replace(rank, stack=latest, stack_source="hook") if lacks_one else rank


def to_its_wait(rank: RankSnapshot) -> RankSnapshot:
    """A rank that merely waits, with only the ops that its GPU is in and the last that it has finished.

    It has not arrived at the ops that its host has queued behind those, and so counts as not having entered
    them. Any other rank may be the cause of the hang, and is left whole.
    """
    unfinished = [record for record in rank.records if record.status is not Status.DONE]
    is_plain = (
        rank.state is RankState.RUNNING and rank.records_current and not (rank.handling or rank.threads)
    )
    if not is_plain or not unfinished or any(record.status is Status.FAILED for record in unfinished):
        return rank
    idle = {view.key for view in rank.groups if view.idle}
    head = next((record for record in unfinished if record.group not in idle), None)
    queued = {id(r) for r in unfinished if r.stage is Stage.QUEUED and head and head.stage is Stage.STARTED}
    latest = {_lane(record): id(record) for record in rank.records if record.status is Status.DONE}
    kept = {*latest.values(), *map(id, unfinished)} - queued
    return replace(
        rank,
        records=tuple(record for record in rank.records if id(record) in kept),
        groups=tuple(_before(view, [r for r in unfinished if id(r) in queued]) for view in rank.groups),
    )


def _lane(record: Record) -> object:
    return record.group, record.kind, record.peer, record.tag


def _before(view: GroupView, queued: list[Record]) -> GroupView:
    seqs = [r.seq for r in queued if r.group == view.key and r.kind is Kind.COLLECTIVE and r.seq]
    return replace(view, entered=min(seqs) - 1) if seqs else view
