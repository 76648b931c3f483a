"""A job, indexed for the questions that the diagnosis asks of it."""

from dataclasses import replace

from fr_otel.model.record import CONNECT, Kind, Record, Stage, Status
from fr_otel.model.snapshot import GroupView, Job, RankSnapshot, RankState, Source
from fr_otel.model.verdict import Excuse

DEAD = (RankState.ENDED, RankState.CANCELLED, RankState.CRASHED)
STARTING = (RankState.NOT_STARTED, RankState.INITIALIZING)

# Ranks are read at different moments, up to about this far apart. Nothing younger is evidence.
_SKEW_S = 3.0
# Nodes whose last reports are this close together went silent in one event.
_SAME_LOSS_S = 10.0


def last_state(rank: RankSnapshot) -> RankState:
    """Returns its state; for one that has ended, the state that it had just before."""
    if rank.state in DEAD:
        return rank.ending.state_before if rank.ending else RankState.RUNNING
    return rank.state


def is_starting(rank: RankSnapshot) -> bool:
    """Whether it has yet to come out of its first init_process_group."""
    return rank.state in STARTING and rank.inits <= 1


def waited_s(rank: RankSnapshot, record: Record) -> float | None:
    """How long the rank sat in an unfinished op. The clock stops when the op fails or the rank ends."""
    if record.status is not Status.OPEN and record.duration_ns is not None:
        return record.duration_ns / 1e9
    known = [] if record.age_s is None else [record.age_s]
    if rank.ending and 0 < record.start_ns <= rank.ending.at_ns:
        known.append((rank.ending.at_ns - record.start_ns) / 1e9)
    return min(known, default=None)


def has_timed_out(rank: RankSnapshot, record: Record) -> bool:
    """Whether the rank has reported that itself, which shows that it did wait in the op."""
    limit_s = record.timeout_s or (record.age_s if record.error else None)
    return rank.state is RankState.DUMPED and limit_s is not None and (record.age_s or 0.0) >= limit_s


class IndexedJob:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.ranks = {rank.rank: rank for rank in sorted(job.ranks, key=lambda rank: rank.rank)}
        self.from_files = any(rank.state is RankState.DUMPED for rank in job.ranks)
        # Otherwise the ops are known only from a log's lines or from stacks, and any may have been missed.
        self.on_record = job.source is Source.RECORDS
        self.skew_s = min(_SKEW_S, job.limits.stall_s / 2)
        self.world_size = max(job.world_size or 0, max(self.ranks, default=-1) + 1)
        self._revive_between_worlds()
        self.remembered = self._revive_last_reports()
        self.missing = tuple(rank for rank in range(self.world_size) if not self.seen(rank))

        self.views: dict[str, dict[int, GroupView]] = {}
        self._members: dict[str, tuple[int, ...]] = {}
        for rank in self.ranks.values():
            for view in rank.groups:
                if (views := self.views.get(view.key)) is None:
                    views = self.views[view.key] = {}
                views[rank.rank] = view
                if view.ranks and view.key not in self._members:
                    self._members[view.key] = view.ranks
        self._heads: dict[int, Record | None] = {}
        self._idle: dict[str, bool] = {}
        self._progress: dict[int, dict[str, tuple[int, int | None]]] = {}

    def _revive_between_worlds(self) -> None:
        """A rank that has destroyed its default group and lives has not ended, if others make the next."""
        inits = max((rank.inits for rank in self.ranks.values()), default=1)
        for rank in list(self.ranks.values()) if inits > 1 else ():
            if rank.exiting and rank.inits < inits:
                self.ranks[rank.rank] = replace(rank, state=RankState.RUNNING, ending=None, exiting=False)

    def _revive_last_reports(self) -> bool:
        """When the whole job has gone silent, its last reports still show what it was doing."""
        lost = [rank for rank in self.ranks.values() if rank.state is RankState.LOST]
        if not lost or any(r.state not in (RankState.LOST, RankState.ENDED) for r in self.ranks.values()):
            return False
        newest = min(rank.data_age_s or 0.0 for rank in lost)
        for rank in lost:
            if (rank.data_age_s or 0.0) <= newest + _SAME_LOSS_S:
                self.ranks[rank.rank] = replace(rank, state=RankState.RUNNING, records_current=True)
        return True

    def seen(self, rank: int) -> bool:
        return rank in self.ranks and self.ranks[rank].state is not RankState.LOST

    def knows_members(self, group: str) -> bool:
        return group in self._members

    def members(self, group: str) -> tuple[int, ...]:
        """The group's ranks; where the data does not say, those that are seen to use it."""
        return self._members.get(group) or tuple(self.views.get(group, ()))

    def view(self, group: str) -> GroupView:
        return next(iter(self.views.get(group, {}).values()), GroupView(group))

    def view_of(self, rank: int, group: str) -> GroupView:
        return self.views.get(group, {}).get(rank) or GroupView(group)

    def idle(self, group: str) -> bool:
        if group not in self._idle:
            self._idle[group] = any(view.idle for view in self.views.get(group, {}).values())
        return self._idle[group]

    def backend(self, record: Record) -> str:
        return record.backend or self.view(record.group).backend

    def progress(self, rank: int, group: str) -> tuple[int | None, int | None]:
        """The last collective that the rank entered in a group, and the first that it has not finished."""
        if rank not in self._progress:
            self._progress[rank] = self._read_progress(self.ranks[rank])
        return self._progress[rank].get(group, (None, None))

    @staticmethod
    def _read_progress(rank: RankSnapshot) -> dict[str, tuple[int, int | None]]:
        found: dict[str, tuple[int, int | None]] = {
            view.key: (view.entered, None) for view in rank.groups if view.entered is not None
        }
        for record in rank.records:
            if record.kind is Kind.COLLECTIVE and record.op != CONNECT:
                entered, first = found.get(record.group, (0, None))
                if record.status is not Status.DONE:
                    first = record.seq if first is None else min(first, record.seq)
                found[record.group] = (max(entered, record.seq), first)
        return found

    def excuse(self, rank: int) -> Excuse | None:
        snapshot = self.ranks.get(rank)
        # Whatever it announced, a rank that is gone or stopped will not come by itself.
        if snapshot is None or snapshot.state in (*DEAD, RankState.STOPPED):
            return None
        return snapshot.excuse

    def moving(self, rank: int) -> bool:
        """Whether it issued or finished an op so lately that its place may be mere skew."""
        snapshot = self.ranks.get(rank)
        return (
            snapshot is not None
            and snapshot.state is RankState.RUNNING
            and snapshot.quiet_s is not None
            and snapshot.quiet_s < self.skew_s
        )

    def head(self, rank: int) -> Record | None:
        """The rank's first open op on a GPU, or that is connecting. Its later ones can be no further."""
        if rank not in self._heads:
            unfinished = (record for record in self.ranks[rank].records if record.status is not Status.DONE)
            self._heads[rank] = next((r for r in unfinished if r.stage or self.backend(r) != "gloo"), None)
        return self._heads[rank]

    def computing(self, rank: int) -> bool:
        """Whether its GPU is in a kernel that comes before all the ops that its host has queued."""
        head = self.head(rank)
        return head is not None and head.status is Status.OPEN and head.stage is Stage.QUEUED

    def on_its_way(self, rank: int) -> bool:
        """Whether its GPU is working through queued ops, or it is connecting within the limit."""
        head, limits = self.head(rank), self.job.limits
        snapshot = self.ranks[rank]
        # A silent rank is read less often, so its ops reach the threshold after those that wait for them.
        is_read = snapshot.state is RankState.SILENT and snapshot.records_current
        if head is None or head.age_s is None or not (snapshot.state is RankState.RUNNING or is_read):
            return False
        connecting = head.stage is Stage.CONNECTING
        return head.age_s < (max(limits.init_s, limits.stall_s) if connecting else limits.stall_s)

    def threshold_s(self) -> float:
        """How long a wait may last: longer at the start, when ranks are still importing or loading."""
        limits = self.job.limits
        starting = any(map(is_starting, self.ranks.values()))
        first_op = len(self.ranks) < self.world_size and all(
            rank.inits <= 1
            and (view.entered or 0) <= 1
            and all(r.status is not Status.DONE or not r.seq for r in rank.records)
            for rank in self.ranks.values()
            for view in rank.groups
        )
        return max(limits.stall_s, limits.init_s) if starting or first_op else limits.stall_s
