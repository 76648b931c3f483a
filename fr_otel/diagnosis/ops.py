"""One unfinished op, seen from all its members: who has not entered it, who has finished, who is unseen."""

from dataclasses import dataclass, field

from fr_otel.diagnosis.indexed_job import STARTING, IndexedJob, last_state
from fr_otel.model.record import CONNECT, REPLAY, Kind, Record, Stage, Status
from fr_otel.model.snapshot import RankState

INIT = "init_process_group"
NEW_GROUP = "new_group"

# No member can finish one of these before every member has taken part.
NEEDS_EVERYONE = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})

_Lane = tuple[str, Kind, int | None, int]


@dataclass(slots=True, eq=False)
class Op:
    members: tuple[int, ...]
    absent: list[int] = field(default_factory=list)
    inside: list[int] = field(default_factory=list)
    finished: list[int] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)
    # A member has finished a later op of the group as well, so those inside did their part in this one.
    overtaken: bool = False
    # The data does not say who else takes part.
    open_ended: bool = False
    # It is part of a batch, which stays open as a whole, and the absent peer may have done this part.
    maybe_done: bool = False
    # No member is missing from it, and one is still connecting or working through earlier ops.
    under_way: bool = False
    # The ranks that are believed to wait in it, each with its own record.
    waiting: dict[int, Record] = field(default_factory=dict)


class Ops:
    """Makes each op once, however many ranks wait in it."""

    def __init__(self, indexed: IndexedJob) -> None:
        self._indexed = indexed
        self._ops: dict[tuple[object, ...], Op] = {}
        self._lanes: dict[int, dict[_Lane, list[Record]]] = {}

    def of(self, rank: int, record: Record) -> Op:
        key: tuple[object, ...]
        if record.kind is Kind.COLLECTIVE:
            # Without a number, an op cannot be matched with any other rank's.
            matched = record.seq or record.op in (INIT, NEW_GROUP, CONNECT)
            inits = self._indexed.ranks[rank].inits if record.op == INIT else 0
            key = (record.group, record.seq, inits) if matched else (record.group, None, rank)
            if key not in self._ops:
                self._ops[key] = self._collective(record, inits) if matched else self._alone(rank)
            return self._ops[key]
        peer = self.peer(rank, record)
        ends = (rank, peer) if record.kind is Kind.SEND else (peer, rank)
        key = (record.group, *ends, record.tag, record.seq)
        if key not in self._ops or rank not in self._ops[key].inside:
            self._ops[key] = self._alone(rank) if peer is None else self._pair(rank, peer, record)
        return self._ops[key]

    def unrecorded(self, rank: int) -> Op:
        return self._alone(rank)

    @staticmethod
    def _alone(rank: int) -> Op:
        return Op((), inside=[rank], open_ended=True)

    def _collective(self, record: Record, inits: int) -> Op:
        indexed = self._indexed
        if record.op == INIT:
            op = Op(tuple(range(indexed.world_size)))
        else:
            known = indexed.knows_members(record.group)
            op = Op(indexed.members(record.group), open_ended=not known)
        for member in op.members:
            (self._place_in_init(op, member, inits) if inits else self._place(op, member, record)).append(
                member
            )
        return op

    def _place_in_init(self, op: Op, member: int, inits: int) -> list[int]:
        """Returns the op's list in which the member belongs.

        `inits` says which of the attempt's calls of init_process_group this is.
        """
        rank = self._indexed.ranks.get(member)
        if rank is None or rank.state is RankState.LOST:
            return op.unseen
        state = last_state(rank)
        if state is RankState.NOT_STARTED:
            return op.absent
        if rank.inits < inits:
            # One that has left without exiting may have begun a new attempt in this very call.
            has_left = rank.state is RankState.ENDED and rank.ending and rank.ending.exit_code is None
            return op.finished if has_left else op.absent
        return op.inside if state is RankState.INITIALIZING and rank.inits == inits else op.finished

    def _place(self, op: Op, member: int, record: Record) -> list[int]:
        indexed = self._indexed
        if member not in indexed.ranks:
            return op.unseen
        state = last_state(indexed.ranks[member])
        if record.op == CONNECT and state is not RankState.LOST:
            # Any first op on the group takes part.
            stages = {other.stage for other in indexed.ranks[member].records if other.group == record.group}
            return op.inside if Stage.CONNECTING in stages else op.finished if stages else op.absent
        entered, unfinished = indexed.progress(member, record.group)
        if record.op == REPLAY and unfinished is not None and state is not RankState.LOST:
            # Ranks may cut the same collectives into different graphs.
            return op.inside
        has_group = member in indexed.views.get(record.group, ())
        if entered is None and has_group and record.op == NEW_GROUP:
            entered = 0
        if entered is not None and entered >= record.seq and (unfinished is None or unfinished > record.seq):
            op.overtaken |= (entered if unfinished is None else unfinished - 1) > record.seq
            return op.finished
        if state is RankState.LOST:
            return op.unseen
        if entered is None:
            # A rank with no trace of the group can be behind at its first op. Later, data is lacking.
            return op.absent if state in STARTING or (record.seq <= 1 and not has_group) else op.unseen
        return op.absent if entered < record.seq else op.inside

    def peer(self, rank: int, record: Record) -> int | None:
        if record.peer is None and self._indexed.knows_members(record.group):
            members = self._indexed.members(record.group)
            if len(members) == 2 and rank in members:
                return members[0] if members[1] == rank else members[1]
        return record.peer

    def _pair(self, rank: int, peer: int, record: Record) -> Op:
        op = Op(tuple(sorted({rank, peer})), inside=[rank])
        if not self._indexed.seen(peer) or not self._indexed.ranks[peer].sees_p2p:
            op.unseen.append(peer)
            return op
        theirs = self._lane(rank, peer, record)
        match = self.counterpart(rank, record)
        if match is not None and match.status is not Status.DONE:
            op.inside.append(peer)
        elif record.seq and any(other.seq >= record.seq for other in theirs):
            op.finished.append(peer)
        elif record.coalesced and not (record.seq and theirs and theirs[-1].seq):
            done = self._done_by_the_clock(rank, peer, record, theirs)
            (op.finished if done else op.absent).append(peer)
            op.maybe_done = done is None
        else:
            op.absent.append(peer)
        return op

    def _done_by_the_clock(self, rank: int, peer: int, record: Record, theirs: list[Record]) -> bool | None:
        """Whether the peer's last message is this one, where messages have no numbers. None if unclear."""
        if not theirs:
            return False if record.seq == 1 else None
        last = theirs[-1]
        if last.duration_ns is not None and last.start_ns + last.duration_ns < record.start_ns:
            return False
        # The peer had issued its end of the message before by the time that this rank saw that one finish.
        ends = [r.start_ns + r.duration_ns for r in self._lane(peer, rank, last) if r.duration_ns is not None]
        return True if ends and max(ends) < last.start_ns else None

    def counterpart(self, rank: int, record: Record) -> Record | None:
        """The peer's record of the same message."""
        peer = self.peer(rank, record)
        if peer is None or peer not in self._indexed.ranks:
            return None
        for other in self._lane(rank, peer, record):
            if other.seq == record.seq if other.seq and record.seq else other.status is not Status.DONE:
                return other
        if record.kind is Kind.SEND:
            from_anyone = self._lanes[peer].get((record.group, Kind.RECV, None, record.tag), ())
            return next((other for other in from_anyone if other.status is not Status.DONE), None)
        return None

    def _lane(self, rank: int, peer: int, record: Record) -> list[Record]:
        if peer not in self._lanes:
            lanes = self._lanes[peer] = {}
            for other in self._indexed.ranks[peer].records:
                if other.kind is not Kind.COLLECTIVE:
                    lanes.setdefault((other.group, other.kind, self.peer(peer, other), other.tag), []).append(
                        other
                    )
        opposite = Kind.RECV if record.kind is Kind.SEND else Kind.SEND
        return self._lanes[peer].get((record.group, opposite, rank, record.tag), [])
