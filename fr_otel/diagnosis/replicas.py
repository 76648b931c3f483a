"""What the members of a shared group show of each other while none of them is in an op of it. Pure.

Replicas that tolerate faults meet outside torch before each step, and give a group up when one of them does
not come. So neither the wait for a replica nor its end leaves an open record.
"""

from collections.abc import Sequence
from dataclasses import replace

from fr_otel.diagnosis.joined_worlds import latest_shared
from fr_otel.diagnosis.roles import is_in_no_op, live, live_worlds
from fr_otel.model.record import UNKNOWN_OP, Frame, Kind, Record, Status
from fr_otel.model.snapshot import GroupView, Job, RankSnapshot, RankState, ThreadState

_Member = tuple[RankSnapshot, GroupView]


def _members(job: Job) -> dict[str, list[_Member]]:
    """Returns, by id, the live members of each shared group that a rank of this world still has."""
    found: dict[str, list[_Member]] = {
        one: []
        for rank in live(job.ranks)
        for one, (view, shared) in latest_shared(rank).items()
        if not (shared.destroyed or view.idle)
    }
    for ranks in (job.ranks, *(world.ranks for world in live_worlds(job))) if found else ():
        for rank in live(ranks):
            for one, (view, _) in latest_shared(rank).items():
                found.get(one, []).append((rank, view))
    return found


def _is_in(rank: RankSnapshot, view: GroupView) -> bool:
    return any(record.group == view.key and record.status is Status.OPEN for record in rank.records)


def _failed_at(rank: RankSnapshot, view: GroupView) -> int:
    """Returns the number of the group's last collective that has failed on the process, or 0."""
    ops = (r for r in rank.records if r.group == view.key and r.kind is Kind.COLLECTIVE)
    return max((record.seq for record in ops if record.status is Status.FAILED), default=0)


def _has_a_successor(rank: RankSnapshot, view: GroupView) -> bool:
    """Whether the process has destroyed that group, and has since made another shared one."""
    later = rank.groups[rank.groups.index(view) + 1 :]
    return bool(view.shared and view.shared.destroyed) and any(other.shared for other in later)


def left_out(job: Job) -> tuple[int, ...]:
    """Returns this world's ranks that stand still, while the other members of a group have gone on."""
    missed, dropped = set(), set()
    own = set(map(id, job.ranks))
    for members in _members(job).values():
        others = [(rank, view) for rank, view in members if id(rank) not in own]
        failed_at = max((_failed_at(*member) for member in others), default=0)
        is_given_up = bool(others) and all(_has_a_successor(*member) for member in others)
        for rank, view in members:
            if id(rank) in own and view.entered is not None and view.shared and not view.shared.destroyed:
                if view.entered < failed_at:
                    missed.add(rank.rank)
                # A server may keep the group of an earlier update, and loses nothing by that.
                elif is_given_up and rank.step is not None:
                    dropped.add(rank.rank)
    still = {rank.rank for rank in job.ranks if (rank.idle_s or 0.0) >= job.limits.still_limit_s}
    return tuple(sorted(missed & still or dropped & still))


def _last_site(rank: RankSnapshot, view: GroupView) -> Frame | None:
    sites = (r.site for r in reversed(rank.records) if r.group == view.key and r.kind is Kind.COLLECTIVE)
    return next(sites, None)


def _way_since(site: Frame, stack: Sequence[Frame]) -> tuple[int, int]:
    """Sorts stacks by how far they have come since the op at `site`: on, out of its function, and back in."""
    line = next((frame.line for frame in stack if (frame.function, frame.file) == site[:2]), None)
    return (1, 0) if line is None else (0 if line > site.line else 2, line)


def _is_ahead(one: _Member, other: _Member) -> bool:
    """Whether a process has passed the place at which the other stands."""
    if other[1].entered is None or one[1].entered != other[1].entered:
        # A count alone may be low because records were lost.
        return other[1].entered is not None and _failed_at(*one) > other[1].entered
    # Both have issued the group's last op from the same line, so they run the same loop.
    sites = _last_site(*one), _last_site(*other)
    if not (sites[0] and sites[1]) or (sites[0].function, sites[0].line) != (
        sites[1].function,
        sites[1].line,
    ):
        return False
    stacks = one[0].stack, other[0].stack
    return all(stacks) and _way_since(sites[0], stacks[0]) > _way_since(sites[1], stacks[1])


def _waits(rank: RankSnapshot, limit_s: float) -> bool:
    is_still = rank.state is RankState.RUNNING and (rank.idle_s or 0.0) >= limit_s
    return is_still and rank.thread_state is not ThreadState.SLEEPING and is_in_no_op(rank)


def with_unrecorded_waits(job: Job, skew_s: float) -> Job:
    """A member that stands still ahead of another is taken to wait for it, in the group's next op."""
    waits: dict[int, Record] = {}
    for members in _members(job).values():
        members = [member for member in members if member[1].shared and not member[1].shared.destroyed]
        if any(_is_in(*member) for member in members):
            continue
        last = members[0] if members else None
        for member in members:
            last = member if last and _is_ahead(last, member) else last
        seq = 1 + max((view.entered or 0 for _, view in members), default=0)
        for rank, view in members:
            if last and _waits(rank, skew_s) and _is_ahead((rank, view), last):
                waits[id(rank)] = Record(view.key, UNKNOWN_OP, seq, status=Status.OPEN, age_s=rank.idle_s)

    def with_waits(ranks: tuple[RankSnapshot, ...]) -> tuple[RankSnapshot, ...]:
        return tuple(replace(r, records=(*r.records, waits[id(r)])) if id(r) in waits else r for r in ranks)

    if not waits:
        return job
    others = tuple(replace(world, ranks=with_waits(world.ranks)) for world in job.others)
    return replace(job, ranks=with_waits(job.ranks), others=others)
