"""Decides which ops each rank really waits in, and which ranks hold each of those up.

An open record is not always a wait. The rank may have moved on since it was read, its view may have frozen,
or it may have posted the op and gone to do something else.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from fr_otel.diagnosis.endings import Endings, failed_ops, raised_by_an_op, timed_out
from fr_otel.diagnosis.indexed_job import DEAD, STARTING, IndexedJob, has_timed_out, last_state, waited_s
from fr_otel.diagnosis.ops import INIT, NEEDS_EVERYONE, Op, Ops
from fr_otel.diagnosis.stacks import blocking_call, is_in_an_op, seen_blocked
from fr_otel.model.record import REPLAY, UNKNOWN_OP, Kind, Record, Stage, Status
from fr_otel.model.snapshot import RankSnapshot, RankState
from fr_otel.wire import GRAPH_LANE

# In a larger job, a rank waits only in the ops that its GPU is in. Those that it has queued behind them can
# lead only to a second fault, and are most of the work.
MOST_RANKS_IN_FULL = 1024


@dataclass(frozen=True, slots=True)
class Wait:
    op: Op
    record: Record
    # Long enough to be a stall by itself.
    stalled: bool
    # So recent that it may be skew.
    young: bool
    # It ended in an error, or the rank died in it.
    broken: bool


class Waits:
    def __init__(self, indexed: IndexedJob, endings: Endings) -> None:
        self.indexed = indexed
        self.ops = Ops(indexed)
        # Ranks that list as unfinished what their peers have finished.
        self.frozen: set[int] = set()
        self._endings = endings
        self._is_large = indexed.world_size > MOST_RANKS_IN_FULL
        self._threshold_s = indexed.threshold_s()
        self._all_starting = all(last_state(rank) in STARTING for rank in indexed.ranks.values())
        self._weighed: set[Op] = set()
        self._cut: dict[Op, bool] = {}
        self._released: dict[Op, bool] = {}
        self._least_entered: dict[str, int] = {}
        self._holders: dict[Op, list[int]] = {}
        # For each rank that waits: its waits in the order issued, only the first of each queue.
        self.of: dict[int, list[Wait]] = {}
        for rank in indexed.ranks.values():
            if found := self._recorded(rank) or self._unrecorded(rank):
                self.of[rank.rank] = found
        # Ranks whose GPU is stuck before the ops that others wait in, each with the ops that it has queued.
        self.gpu_stuck: dict[int, list[Wait]] = {}
        self._set_stuck_gpus_apart()
        for number, found in self.of.items():
            for wait in found:
                wait.op.waiting[number] = wait.record

    def _set_stuck_gpus_apart(self) -> None:
        """Counts a rank as absent if it has queued the op but its GPU has not started it.

        Where no GPU has, all are still computing.
        """
        indexed = self.indexed
        computing = {rank for rank in self.of if indexed.computing(rank) and not indexed.on_its_way(rank)}
        if not computing:
            return
        ops = {wait.op for rank, found in self.of.items() if not indexed.computing(rank) for wait in found}
        awaited = {rank for op in ops for rank in (*op.absent, *op.inside)}
        self.gpu_stuck = {rank: self.of[rank] for rank in sorted(computing & awaited)}
        # A kernel that talks to other GPUs by itself may be waiting for a rank that stands still in its code.
        idle = indexed.ranks.keys() - self.of.keys()
        for rank, found in self.gpu_stuck.items():
            self.of[rank] = [wait for wait in found if idle.intersection(wait.op.absent)]
            if not self.of[rank]:
                del self.of[rank]
        for op in ops:
            op.absent += [rank for rank in op.inside if rank in self.gpu_stuck and rank not in self.of]
            op.inside = [rank for rank in op.inside if rank not in self.gpu_stuck or rank in self.of]

    def _wait(self, rank: RankSnapshot, op: Op, record: Record) -> Wait:
        waited = waited_s(rank, record)
        stalled = (
            rank.state is RankState.DUMPED
            or (waited is not None and waited >= self._threshold_s)
            or timed_out(rank, record)
        )
        if op not in self._weighed:
            self._weighed.add(op)
            op.under_way = not op.absent and any(map(self.indexed.on_its_way, op.inside))
        on_gloo = self.indexed.backend(record) == "gloo" and record.stage is None
        op.under_way &= not (on_gloo or record.error or record.op == INIT)
        stalled &= not op.under_way
        young = not stalled and waited is not None and waited < self.indexed.skew_s
        idle = self.indexed.idle(record.group)
        return Wait(op, record, stalled and not idle, young, rank.rank in self._endings.victims)

    def _unfinished(self, rank: RankSnapshot) -> list[Record]:
        failed = set(map(id, failed_ops(rank)))
        # A rank may leave with an async op still open, and a stopped one waits for nobody.
        waits = rank.state is not RankState.ENDED and last_state(rank) is not RankState.STOPPED
        records = [r for r in rank.records if id(r) in failed or (waits and r.status is Status.OPEN)]
        busy = [record for record in records if not self.indexed.idle(record.group)]
        # A listener's recv in an idle group holds up another thread, not this one.
        in_an_op = is_in_an_op(rank.stack) if rank.stack else rank.in_distributed
        return [*busy, *(self._ahead(rank) if waits else ())] or (records if in_an_op else [])

    def _ahead(self, rank: RankSnapshot) -> Iterator[Record]:
        """Where only counters are read: a collective that a member has not entered has not ended."""
        for view in rank.groups:
            if view.counted and view.entered and not view.idle and not self.indexed.moving(rank.rank):
                if view.key not in self._least_entered:
                    views = self.indexed.views[view.key].items()
                    entered = (other.entered or 0 for member, other in views if self.indexed.seen(member))
                    self._least_entered[view.key] = min(entered, default=view.entered)
                if view.entered > self._least_entered[view.key]:
                    op = REPLAY if view.key.endswith(f":{GRAPH_LANE}") else UNKNOWN_OP
                    yield Record(view.key, op, view.entered, status=Status.OPEN, age_s=rank.quiet_s)

    def _recorded(self, rank: RankSnapshot) -> list[Wait]:
        found = []
        queues = set()
        overtaken = is_in_an_op = False
        for record in self._unfinished(rank):
            queue = (record.group, record.kind, record.peer, record.tag)
            if queue in queues or (is_in_an_op and record.stage is Stage.QUEUED):
                continue
            wait = self._wait(rank, self.ops.of(rank.rank, record), record)
            if self._outdated(rank, wait) or not self._believed(rank, wait):
                continue
            if self._left_behind(wait) and not has_timed_out(rank, record):
                if self.indexed.backend(record) != "gloo":
                    self.frozen.add(rank.rank)
                    return []
                # gloo retires an op a moment after the call has returned, and the rank may be in its next.
                overtaken = True
                continue
            queues.add(queue)
            found.append(wait)
            is_in_an_op |= self._is_large and record.stage is Stage.STARTED
        if overtaken and not found:
            self.frozen.add(rank.rank)
        return found

    @staticmethod
    def _outdated(rank: RankSnapshot, wait: Wait) -> bool:
        """A rank's last op is read when it dies. What its last dump showed as open may be long over."""
        record = wait.record
        if rank.state not in DEAD or rank.records_current or not wait.op.finished:
            return False
        same = (r for r in rank.records if r.group == record.group and r.kind is Kind.COLLECTIVE)
        is_open = record.kind is Kind.COLLECTIVE and record.status is Status.OPEN
        return is_open and any(other.seq > record.seq and other.status is Status.OPEN for other in same)

    def _believed(self, rank: RankSnapshot, wait: Wait) -> bool:
        op, record = wait.op, wait.record
        if op.absent or wait.broken or record.status is Status.FAILED:
            return True
        if last_state(rank) is RankState.SILENT and not record.group and rank.state not in DEAD:
            # Its status shows an unfinished op, and no more.
            return True
        if rank.state in DEAD:
            if not wait.stalled and (waited_s(rank, record) or 0.0) < 2 * self.indexed.skew_s:
                return False
            if last_state(rank) is RankState.SILENT and not rank.records_current:
                return False
        elif rank.state is RankState.LOST or not rank.records_current:
            return False
        if op.finished and (record.kind is not Kind.COLLECTIVE or wait.young or self._just_released(op)):
            return False
        # Over gloo a send, recv or reduce_scatter is seen to end only when the rank asks.
        lazy = self.indexed.backend(record) == "gloo" and (
            record.kind is not Kind.COLLECTIVE or bool(op.finished)
        )
        if lazy and (rank.state is RankState.SILENT or seen_blocked(rank) is False):
            return (
                bool(op.unseen) or op.open_ended or any(self._halted(m) for m in op.inside if m != rank.rank)
            )
        return True

    def _halted(self, rank: int) -> bool:
        return self.indexed.ranks[rank].state in (*DEAD, RankState.STOPPED)

    def _just_released(self, op: Op) -> bool:
        if op not in self._released:
            self._released[op] = any(map(self.indexed.moving, op.finished))
        return self._released[op]

    def _left_behind(self, wait: Wait) -> bool:
        op = wait.op
        if op.absent or wait.broken or wait.record.status is Status.FAILED:
            return False
        if wait.record.op not in NEEDS_EVERYONE or not (op.overtaken or len(op.finished) >= len(op.inside)):
            return False
        return op.overtaken or not self._cut_short(op)

    def _cut_short(self, op: Op) -> bool:
        """A member that was lost or stopped in mid-op may have served some of the others, but not all."""
        if op not in self._cut:
            members = (self.indexed.ranks.get(member) for member in (*op.inside, *op.unseen))
            self._cut[op] = any(m and last_state(m) in (RankState.LOST, RankState.STOPPED) for m in members)
        return self._cut[op]

    def _unrecorded(self, rank: RankSnapshot) -> list[Wait]:
        """A wait with no record: start-up, or a call that the recorder does not see, or not yet."""
        if rank.state is RankState.ENDED or rank.rank in self.frozen:
            return []
        failed = raised_by_an_op(rank)
        if last_state(rank) is RankState.INITIALIZING:
            record = Record(
                "", INIT, 0, status=Status.OPEN, timeout_s=rank.init_timeout_s, age_s=rank.quiet_s
            )
            op = self.ops.of(rank.rank, record)
            return [self._wait(rank, op, record)] if op.absent or op.unseen or self._all_starting else []
        if failed and rank.records and rank.records[-1].duration_ns is None:
            # Up to torch 2.14 gloo retires a failed op like any other.
            record = rank.records[-1]._replace(status=Status.FAILED)
            op = self.ops.of(rank.rank, record)
            if op.absent or rank.sees_p2p or not rank.hides_p2p:
                return [self._wait(rank, op, record)]
        call = blocking_call(rank.ending.traceback if failed and rank.ending else rank.stack)
        blocked = call and last_state(rank) is RankState.RUNNING and rank.rank not in self._endings.first
        if failed or (blocked and all(record.status is not Status.OPEN for record in rank.records)):
            since = [s for s in (rank.quiet_s, rank.stack_unchanged_s) if s is not None]
            record = Record("", call or "", 0, status=Status.OPEN, age_s=min(since, default=None))
            return [self._wait(rank, self.ops.unrecorded(rank.rank), record)]
        return []

    def holders(self, op: Op) -> list[int]:
        """The members seen to hold the op up: they never entered it, or can no longer do their part."""
        if op not in self._holders:
            self._holders[op] = op.absent + [m for m in op.inside if m not in op.waiting and self._out(m)]
        return self._holders[op]

    def _out(self, member: int) -> bool:
        rank = self.indexed.ranks[member]
        if last_state(rank) is RankState.STOPPED or member in self.frozen:
            return True
        return member not in self.of and (rank.state in DEAD or not rank.records_current)

    def queued(self, op: Op) -> list[int]:
        """Members that issued the op but have an earlier one unfinished: a device runs them in order."""
        return [
            member
            for member in op.inside
            if member in self.of
            and (self._unlaunched(member, op) or not (op.under_way or self.is_first(member, op)))
        ]

    def _unlaunched(self, rank: int, op: Op) -> bool:
        """Whether the op's batch has yet to run, because the rank is still connecting to one of its peers."""
        others = (wait for wait in self.first(rank) if wait.op is not op)
        return any(wait.record.stage is Stage.CONNECTING and wait.op.absent for wait in others)

    def is_first(self, rank: int, op: Op) -> bool:
        return any(wait.op is op for wait in self.first(rank))

    def first(self, rank: int) -> list[Wait]:
        """The waits that nothing on the rank stands before."""
        waits = self.of[rank]
        head = waits[0].record
        if self.indexed.backend(head) == "gloo" or (head.op == UNKNOWN_OP and not head.payload.input_shapes):
            # gloo's ops do not queue behind each other, and counters do not say which op came first.
            return waits
        if head.kind is not Kind.COLLECTIVE and head.coalesced:
            # Those at another stage belong to a later batch.
            batch = (w for w in waits if w.record.coalesced and w.record.stage is head.stage)
            return [w for w in batch if w.record.group == head.group and w.record.peer is not None] or waits[
                :1
            ]
        return waits[:1]
