"""Joins a job with the worlds that it shares groups with, and takes the verdict on both apart again. Pure.

In the joined job every process of another world has a number after this world's last rank, and every shared
group has those numbers as its members. So the graph and the judge need know nothing of worlds. These numbers
never leave the diagnosis: the verdict has this world's ranks in its lists, and the others in `outsiders`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fr_otel.diagnosis.endings import failed_ops
from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.diagnosis.ops import NEW_GROUP
from fr_otel.model.record import Record, Status
from fr_otel.model.snapshot import GroupView, Job, RankSnapshot, RankState, Sharing, World
from fr_otel.model.verdict import Outsider, Part, Stall, Verdict

_MOST_OUTSIDERS = 16
# Of the members of one group that nobody has told of.
_MOST_UNKNOWN = 1024


class Joined(NamedTuple):
    job: Job
    # By their numbers in `job`: the processes of other worlds, and the members that nobody has told of.
    outsiders: dict[int, Outsider]
    # The worlds that those are of.
    worlds: tuple[World, ...]


def latest_shared(rank: RankSnapshot) -> dict[str, tuple[GroupView, Sharing]]:
    """Returns a process's shared groups by their ids. Of one that was made again, it is the latest."""
    return {view.shared.id: (view, view.shared) for view in rank.groups if view.shared}


def _on_shared_groups(rank: RankSnapshot, records: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    """Yields each such record with its group's id."""
    ids = {view.key: one for one, (view, _) in latest_shared(rank).items() if not view.idle}
    return ((ids[record.group], record) for record in records if record.group in ids)


def join(indexed: IndexedJob) -> Joined | None:
    """Joins the worlds into one job.

    Returns None unless some process waits in a group that this world shares.
    """
    job = indexed.job
    keys = {one: view.key for rank in reversed(job.ranks) for one, (view, _) in latest_shared(rank).items()}
    everyone = (*job.ranks, *(rank for world in job.others if not world.unheard for rank in world.ranks))
    waits = [
        (one, record)
        for rank in (everyone if keys else ())
        for one, record in _on_shared_groups(rank, rank.records)
        if one in keys and record.status is Status.OPEN and (record.age_s or 0.0) >= indexed.skew_s
    ]
    waits += (
        pair for rank in (job.ranks if keys else ()) for pair in _on_shared_groups(rank, failed_ops(rank))
    )
    if not waits:
        return None
    in_use = {one for one, _ in waits}
    worlds = tuple(w for w in job.others if any(in_use & latest_shared(rank).keys() for rank in w.ranks))
    longest_s = max(record.age_s or (record.duration_ns or 0) / 1e9 for _, record in waits)
    return _Joiner(indexed, worlds, keys, longest_s).joined(waits)


class _Joiner:
    """Holds the number of each process in the joined job, and the members of each shared group."""

    def __init__(
        self, indexed: IndexedJob, worlds: tuple[World, ...], keys: dict[str, str], longest_s: float
    ) -> None:
        # Of a job that has gone silent, the index has the ranks as they were at their last report.
        self._job = replace(indexed.job, ranks=tuple(indexed.ranks.values()))
        self._worlds, self._keys, self._longest_s = worlds, keys, longest_s
        self._first = indexed.world_size
        self._outsiders: dict[int, Outsider] = {}
        # For each world, by rank.
        self._numbers: list[dict[int, int]] = []
        for world in worlds:
            named = Outsider(Part.AWAITED, run=world.run, attempt=world.attempt)
            self._numbers.append({r.rank: self._add(replace(named, rank=r.rank)) for r in world.ranks})
        # For each shared group, by member.
        self._members: dict[str, dict[int, int]] = {}
        self._sizes: dict[str, int] = {}
        self._unknown: list[RankSnapshot] = []

    def _add(self, outsider: Outsider) -> int:
        number = self._first + len(self._outsiders)
        self._outsiders[number] = outsider
        return number

    def joined(self, waits: list[tuple[str, Record]]) -> Joined:
        self._find_members()
        for one, record in dict(waits).items():
            self._add_unknown_members(one, record)
        ranks = [self._own(rank) for rank in self._job.ranks]
        for place, (world, numbers) in enumerate(zip(self._worlds, self._numbers, strict=True)):
            # Of a world that has gone unheard, only the members that nobody has replaced still matter.
            kept = (r for r in world.ranks if not world.unheard or self._outsiders[numbers[r.rank]].group)
            ranks += (self._foreign(rank, world, f"{place}/", numbers) for rank in kept)
        job = replace(self._job, ranks=(*ranks, *self._unknown))
        return Joined(job, self._outsiders, self._worlds)

    def _find_members(self) -> None:
        """Where a world has been restarted, its live process takes the place of the earlier one."""
        claims = [(0, rank.rank, rank) for rank in self._job.ranks]
        for world, numbers in zip(self._worlds, self._numbers, strict=True):
            claims += ((1 + (world.unheard or r.state in DEAD), numbers[r.rank], r) for r in world.ranks)
        for _, number, rank in sorted(claims, key=lambda claim: claim[:2]):
            for one, (_, shared) in latest_shared(rank).items():
                if not 0 <= shared.member < self._sizes.setdefault(one, shared.size):
                    continue
                is_new = self._members.setdefault(one, {}).setdefault(shared.member, number) == number
                if is_new and number in self._outsiders and one in self._keys:
                    named = replace(self._outsiders[number], group=self._keys[one], member=shared.member)
                    self._outsiders[number] = named

    def _add_unknown_members(self, one: str, record: Record) -> None:
        members, key = self._members.setdefault(one, {}), self._keys[one]
        lacking = [member for member in range(self._sizes[one]) if member not in members]
        # A member that has come as far as making the group would have told.
        views = () if record.op == NEW_GROUP else (GroupView(key),)
        for member in lacking[:_MOST_UNKNOWN]:
            members[member] = number = self._add(Outsider(Part.AWAITED, key, member))
            self._unknown.append(_unknown(number, views))

    def _shared_views(self, rank: RankSnapshot) -> dict[str, GroupView]:
        """Returns the process's shared groups, by its own keys."""
        views = {}
        for one, (view, shared) in latest_shared(rank).items():
            members = self._members.get(one, {})
            ranks = tuple(members[member] for member in sorted(members))
            # Whoever has destroyed the group will enter none of the ops that others still wait in.
            entered = view.entered and view.entered * (not shared.destroyed)
            views[view.key] = replace(view, key=self._keys.get(one, one), ranks=ranks, entered=entered)
        return views

    def _on_shared(self, record: Record, view: GroupView) -> Record:
        members = self._members.get(view.shared.id, {}) if view.shared else {}
        peer = None if record.peer_member is None else members.get(record.peer_member)
        return record._replace(group=view.key, peer=peer)

    def _own(self, rank: RankSnapshot) -> RankSnapshot:
        if not (views := self._shared_views(rank)):
            return rank
        records = (self._on_shared(r, views[r.group]) if r.group in views else r for r in rank.records)
        return replace(rank, groups=tuple(views.get(v.key, v) for v in rank.groups), records=tuple(records))

    def _foreign(
        self, rank: RankSnapshot, world: World, prefix: str, numbers: dict[int, int]
    ) -> RankSnapshot:
        views = self._shared_views(rank)
        if world.unheard:
            return _unknown(numbers[rank.rank], tuple(replace(view, entered=None) for view in views.values()))

        def renumbered(view: GroupView) -> GroupView:
            ranks = view.ranks and tuple(numbers[member] for member in view.ranks if member in numbers)
            return replace(view, key=prefix + view.key, ranks=ranks)

        def as_ours(record: Record) -> Record:
            record = record._replace(status=Status.DONE) if record.status is Status.FAILED else record
            if record.group in views and views[record.group].key in self._keys.values():
                return self._on_shared(record, views[record.group])
            # What its own world waits for is of interest here only since a shared group has waited.
            record = record._replace(
                age_s=record.age_s and min(record.age_s, self._longest_s), timeout_s=None
            )
            if record.group in views:
                return self._on_shared(record, views[record.group])
            peer = None if record.peer is None else numbers.get(record.peer)
            return record._replace(group=record.group and prefix + record.group, peer=peer)

        # Its failure is its own world's incident. Here it only fails to come.
        is_gone = rank.state in DEAD and not rank.exiting
        return replace(
            rank,
            rank=numbers[rank.rank],
            state=RankState.ENDED if is_gone else RankState.RUNNING if rank.exiting else rank.state,
            ending=rank.ending if is_gone else None,
            exiting=False,
            groups=tuple(views.get(view.key) or renumbered(view) for view in rank.groups),
            records=() if is_gone else tuple(map(as_ours, rank.records)),
        )


def _unknown(number: int, views: tuple[GroupView, ...]) -> RankSnapshot:
    """Stands in for a member that nobody sees. It cannot be told whether that moves, and in doubt it does."""
    return RankSnapshot(number, RankState.RUNNING, groups=views, sees_p2p=False, idle_s=0.0, working=True)


def _outsiders_in(joined: Joined, verdict: Verdict) -> tuple[Outsider, ...]:
    """Returns the first few, beginning with the culprits."""
    known = joined.outsiders
    waits_in: dict[int, Record] = {}
    absent_from: dict[int, Record] = {}
    for stall in reversed(verdict.stalls):
        record = stall.record._replace(peer=None)
        waits_in |= dict.fromkeys(stall.waiting, record)
        absent_from |= dict.fromkeys((*stall.absent, *stall.unseen), record)
    for side in verdict.mismatch.sides if verdict.mismatch else ():
        waits_in |= dict.fromkeys(side.ranks, side.record._replace(peer=None))
    watched = {rank.rank for rank in joined.job.ranks if rank.pid}
    parts: dict[int, Part] = {}
    # A process of which nothing is known has no pid here, and is never blamed.
    parts |= {number: Part.CULPRIT for number in verdict.culprits if number in known and number in watched}
    for part, numbers in ((Part.AWAITED, (*verdict.culprits, *verdict.awaited)), (Part.WAITING, waits_in)):
        parts |= {number: part for number in sorted(numbers) if number in known and number not in parts}
    return tuple(
        replace(known[number], part=part, waits_in=waits_in.get(number), absent_from=absent_from.get(number))
        for number, part in list(parts.items())[:_MOST_OUTSIDERS]
    )


def own_part(joined: Joined, verdict: Verdict) -> Verdict:
    """Returns the verdict with only this world's ranks in its lists."""

    def own(numbers: Iterable[int]) -> tuple[int, ...]:
        return tuple(number for number in numbers if number not in joined.outsiders)

    def own_stall(stall: Stall) -> Stall:
        record = stall.record
        # The record is that of the first who waits, and this world's ranks come first.
        record = record if record.peer_member is None else record._replace(peer=None)
        return Stall(
            record, *map(own, (stall.waiting, stall.absent, stall.members, stall.unseen, stall.behind))
        )

    mismatch = verdict.mismatch
    is_ours = mismatch and all(own(side.ranks) == side.ranks for side in mismatch.sides)
    excuse = verdict.excuse
    return replace(
        verdict,
        culprits=own(verdict.culprits),
        waiting=own(verdict.waiting),
        awaited=own(verdict.awaited),
        suspects=own(verdict.suspects),
        missing=own(verdict.missing),
        stalls=tuple(own_stall(stall) for stall in verdict.stalls if own(stall.waiting)),
        waits_for=tuple(link for link in verdict.waits_for if own(link) == link),
        mismatch=mismatch if is_ours else None,
        excuse=excuse if excuse and own([excuse.rank]) else None,
        outsiders=_outsiders_in(joined, verdict),
    )
