"""Another node's report, as it stands some time after it was made. Pure."""

from collections.abc import Sequence
from dataclasses import fields, replace
from operator import attrgetter
from typing import Any

from fr_otel.model.record import Record, Status
from fr_otel.model.snapshot import Limits, RankSnapshot, RankState
from fr_otel.runfolder.layout import WRITE_EVERY_S, NodeReport, Peer

_PLACES = {field.name: place for place, field in enumerate(fields(RankSnapshot))}
_values_of = attrgetter(*_PLACES)
_AGE = Record._fields.index("age_s")


def lost_after_s(limits: Limits) -> float:
    """Returns for how long a node may be silent before it counts as lost."""
    return min(4 * WRITE_EVERY_S, max(2 * WRITE_EVERY_S, limits.stall_s))


def shows_sharing(reports: Sequence[NodeReport]) -> bool:
    """Returns whether a folder that has these is evidently one that all nodes can reach."""
    return len({report.host for report in reports}) > 1 or (
        len(reports) > 1 and all(r.one_host for r in reports)
    )


def _with(rank: RankSnapshot, changes: dict[str, Any]) -> RankSnapshot:
    """Does what `replace` does, in half the time. The leader does this to every rank at each merge."""
    values = list(_values_of(rank))
    for name, value in changes.items():
        values[_PLACES[name]] = value
    return RankSnapshot(*values)


def _older(record: Record, seconds: float) -> Record:
    if record.age_s is None or record.status is not Status.OPEN:
        return record
    values: list[Any] = list(record)
    values[_AGE] += seconds
    return tuple.__new__(Record, values)


def _after(rank: RankSnapshot, seconds: float) -> dict[str, Any]:
    """Returns the fields that change while the rank stands still for that long."""
    if rank.ending or not seconds:
        return {}
    excuse = rank.excuse and replace(rank.excuse, remaining_s=rank.excuse.remaining_s - seconds)
    return {
        "records": tuple([_older(record, seconds) for record in rank.records]),
        "quiet_s": None if rank.quiet_s is None else rank.quiet_s + seconds,
        "stack_unchanged_s": None if rank.stack_unchanged_s is None else rank.stack_unchanged_s + seconds,
        "idle_s": None if rank.idle_s is None else rank.idle_s + seconds,
        "excuse": excuse if excuse and excuse.remaining_s > 0 else None,
        "network": rank.network and replace(rank.network, now=rank.network.now + seconds),
    }


def _unheard(rank: RankSnapshot, seconds: float, lost: bool) -> dict[str, Any]:
    if rank.ending or not (seconds or lost):
        return {}
    return {"state": RankState.LOST if lost else rank.state, "data_age_s": (rank.data_age_s or 0.0) + seconds}


def aged(rank: RankSnapshot, seconds: float) -> RankSnapshot:
    """Returns the rank after it has stood still for that much longer."""
    return _with(rank, _after(rank, seconds))


def unheard_for(rank: RankSnapshot, seconds: float, lost: bool) -> RankSnapshot:
    changes = _unheard(rank, seconds, lost)
    return _with(rank, changes) if changes else rank


def as_seen(report: NodeReport, peer: Peer) -> list[RankSnapshot]:
    """Returns the report's ranks as their node last confirmed them. It assumes nothing of the time since."""
    still_s, motions = (peer.still_s, peer.motions) if report.written_ns == peer.written_ns else (0.0, ())
    moved = {motion.rank: motion._asdict() for motion in motions}
    # A node is not given up while a wait that it has declared runs.
    lost: dict[str, Any] = {"excuse": None} if peer.lost else {}

    def seen(rank: RankSnapshot) -> RankSnapshot:
        changes = _after(rank, still_s) | moved.get(rank.rank, {}) | lost
        return _with(rank, changes | _unheard(rank, peer.unheard_s, peer.lost))

    return list(map(seen, report.job.ranks))
