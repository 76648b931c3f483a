"""Joins the records of a node's ranks into one trace for each op, and decides which are kept.

The root is sent by the agent of the op's lowest rank, and covers the children that this agent sees.
In a large group only every n-th member has a span, so that all nodes together keep a trace within bounds.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any

from fr_otel.catalog import attributes as names
from fr_otel.export.traces.ids import Ids, OpKey, op_key, span_id
from fr_otel.export.traces.lateness import late_ranks
from fr_otel.export.traces.slow_ops import SlowOps
from fr_otel.export.traces.spans import GroupInfo, Member, Span, State, ended_span
from fr_otel.model.pace import Lag
from fr_otel.model.record import Frame, Kind, Record, Status
from fr_otel.text import duration

Emit = Callable[[Span, bool], None]

# How long a rank's record waits for those of the node's other members. Dumps come every 1 to 5 s.
_JOIN_S = 10.0
_MOST_JOINING = 20_000
_MOST_REMEMBERED = 20_000
# Tempo refuses what exceeds 5 MB of a trace. A span takes about 500 bytes, or 2 kB with a stack.
_MOST_FINISHED = 1024
_MOST_WAITING = 256
# Viewers order rows by their start, to the microsecond. This puts absent ranks above those that wait.
_LEAD_NS = 1000
# Looking a member up in its enum is slow, and `add` runs for every op of a node.
_COLLECTIVE, _FAILED = Kind.COLLECTIVE, Status.FAILED
_status = attrgetter("status")


@dataclass(slots=True)
class _Op:
    key: OpKey
    ranks: Sequence[int]
    desc: str
    expected: int
    since: float
    records: dict[int, Record]


@dataclass(slots=True)
class _Begun:
    """An op of which something has been decided or sent before all of it was known."""

    kept: bool
    has_root: bool = False
    # When the first of this node's ranks entered it, if it is stuck.
    stuck_since_ns: int | None = None
    sent: set[tuple[State, int]] = field(default_factory=set)
    # The spans of waiting ranks that the bound leaves out, unless the verdict comes to name them.
    left_out: dict[int, Span] = field(default_factory=dict)


class Tracer:
    """Holds the ops that await other ranks' records, and those of which a part has been sent."""

    def __init__(
        self,
        ids: Ids,
        members: Mapping[int, Member],
        emit: Emit,
        stall_s: float,
        in_step_trace: Callable[[Record], bool] = lambda _: False,
    ) -> None:
        """Traces the ranks in `members`, which may grow. `emit` takes a span and whether it is urgent."""
        # The job's stragglers, as the latest verdict has them.
        self.lags: Sequence[Lag] = ()
        self._ids = ids
        self._members = members
        self._emit = emit
        self._in_step_trace = in_step_trace
        self._slow = SlowOps(stall_s)
        self._joining: dict[OpKey, _Op] = {}
        self._begun: dict[OpKey, _Begun] = {}
        self._local_counts: dict[str, tuple[int, int]] = {}

    def trace_id(self, rank: int, record: Record, group_ranks: Sequence[int] | None) -> int:
        return self._ids.trace(op_key(rank, record, group_ranks)[0])

    def add(self, rank: int, ended: Iterable[tuple[Record, GroupInfo]], now: float) -> None:
        joining: dict[Any, _Op] = self._joining
        for record, group in ended:
            # Most records join a collective that another rank has begun, and a plain tuple finds it sooner.
            op = joining.get((record.group, record.seq, ()))
            if op is None or record.kind is not _COLLECTIVE or op.ranks is not group.ranks:
                key, ranks = op_key(rank, record, group.ranks)
                op = joining.get(key)
                if op is None:
                    # Once part of an op has gone out, what comes later follows at once.
                    expected = 1 if key in self._begun else self._count_local(key, ranks)
                    op = joining[key] = _Op(key, ranks, group.desc, expected, now, {})
            records = op.records
            records[rank] = record
            if len(records) >= op.expected:
                del joining[op.key]
                self._send(op)

    def _count_local(self, key: OpKey, ranks: Sequence[int]) -> int:
        if key.channel:
            return sum(rank in self._members for rank in ranks)
        known = self._local_counts.get(key.group)
        if known is None or known[0] != len(self._members):
            if len(self._local_counts) > _MOST_REMEMBERED:
                self._local_counts.clear()
            known = self._local_counts[key.group] = len(self._members), len(self._members.keys() & ranks)
        return known[1]

    def expire(self, now: float | None) -> None:
        """Sends what has waited too long for the node's other members; with None, it sends all."""
        excess = len(self._joining) - _MOST_JOINING
        due = []
        for index, (key, op) in enumerate(self._joining.items()):
            if now is not None and index >= excess and now - op.since < _JOIN_S:
                break
            due.append(key)
        for key in due:
            self._send(self._joining.pop(key), remember=True)

    def _remember(self, key: OpKey, kept: bool) -> _Begun:
        if len(self._begun) >= _MOST_REMEMBERED:
            for old in list(islice(self._begun, _MOST_REMEMBERED // 10)):
                del self._begun[old]
        begun = self._begun.setdefault(key, _Begun(kept))
        begun.kept |= kept
        return begun

    def _send(self, op: _Op, remember: bool = False) -> None:
        key = op.key
        begun = self._begun.get(key)
        records = list(op.records.values())
        failed = _FAILED in map(_status, records)
        whole = len(records) == len(op.ranks)
        notable = self._slow.is_unusual(key, records, whole) or failed
        sampled = not self._in_step_trace(records[0]) and self._ids.samples_op(key, whole)
        kept = notable or (begun.kept if begun else sampled)
        if remember or begun:
            begun = self._remember(key, kept)
        if not kept:
            return
        trace_id = self._ids.trace(key)
        root_id = span_id(trace_id, "root")
        late = late_ranks(by_rank := sorted(op.records.items()), self.lags)
        children = []
        for rank, record in by_rank:
            ids = trace_id, span_id(trace_id, rank), root_id
            child = ended_span(ids, self._members[rank], record, op.desc, len(op.ranks))
            children.append(child._replace(late_s=late[rank]) if rank in late else child)
        if self._owns(op.ranks) and not (begun and begun.has_root):
            worst = max(children, key=lambda child: child.state is State.FAILED)
            self._emit(_root_over(children, worst, _MOST_FINISHED), failed)
            if begun:
                begun.has_root = True
        for child in _within_bound(children, op.ranks):
            self._emit(child, failed or bool(begun and begun.sent))

    def _owns(self, ranks: Sequence[int]) -> bool:
        return min(ranks) in self._members

    def stuck(
        self,
        waiting: Sequence[tuple[int, Record, tuple[Frame, ...]]],
        group: GroupInfo,
        quietly: bool = False,
    ) -> None:
        """Sends spans for ranks that are stuck in one op. With `quietly`, an earlier agent has done so."""
        key, ranks = op_key(waiting[0][0], waiting[0][1], group.ranks)
        begun = self._remember(key, kept=True)
        trace_id = self._ids.trace(key)
        spans = [
            _unfinished(trace_id, self._members[rank], record, group.desc, len(ranks))._replace(stack=stack)
            for rank, record, stack in waiting
            if (State.STUCK, rank) not in begun.sent
        ]
        begun.sent.update((State.STUCK, rank) for rank, _, _ in waiting)
        if begun.stuck_since_ns is None:
            begun.stuck_since_ns = min(record.start_ns for _, record, _ in waiting)
        if spans and self._owns(ranks) and not begun.has_root:
            begun.has_root = True
            spans.insert(
                0,
                _root_over(spans, spans[0], _MOST_WAITING)._replace(start_ns=begun.stuck_since_ns - _LEAD_NS),
            )
        shown = set(_every_nth(ranks, _MOST_WAITING)) if spans else ()
        for span in () if quietly else spans:
            if span.member is None or len(ranks) <= _MOST_WAITING or span.member.place in shown:
                self._emit(span, True)
            else:
                begun.left_out[span.member.place] = span
        if op := self._joining.pop(key, None):
            self._send(op)

    def explain_stall(
        self,
        rank: int,
        record: Record,
        group: GroupInfo,
        absent: Sequence[tuple[Member, str, tuple[Frame, ...]]],
        owner_is_gone: bool,
        culprits: Sequence[int] = (),
    ) -> None:
        """Completes the trace of an op that `rank`, on any node, is stuck in.

        It gets its root if that is this agent's to send, or nobody's; and a span for each absent rank, with a
        word on its state and its stack. However large the group, `rank` and the `culprits` that wait in it
        get their spans.
        """
        key, ranks = op_key(rank, record, group.ranks)
        begun = self._remember(key, kept=True)
        pattern = _unfinished(self._ids.trace(key), Member(rank), record, group.desc, len(ranks))
        top_ns = (begun.stuck_since_ns or pattern.start_ns) - _LEAD_NS
        if not begun.has_root and (self._owns(ranks) or owner_is_gone):
            begun.has_root = True
            self._emit(_root_over([pattern], pattern, _MOST_WAITING)._replace(start_ns=top_ns), True)
        for member, doing, stack in absent:
            if (State.ABSENT, member.place) not in begun.sent:
                begun.sent.add((State.ABSENT, member.place))
                span = pattern._replace(
                    span_id=span_id(pattern.trace_id, member.place, "absent"),
                    start_ns=top_ns,
                    end_ns=top_ns,
                    member=member,
                    state=State.ABSENT,
                    suffix=f": {doing}" if doing else "",
                    message=f"rank {member.rank} has not entered {record.name} #{record.seq}",
                    stack=stack,
                )
                self._emit(span, True)
        for named in (*culprits[:_MOST_WAITING], rank):
            if left_out := begun.left_out.pop(named, None):
                self._emit(left_out, True)


def _every_nth(ranks: Sequence[int], most: int) -> Sequence[int]:
    """Returns at most `most` of the ranks, and the same ones on every node."""
    return ranks[:: math.ceil(len(ranks) / most) or 1]


def _within_bound(children: list[Span], ranks: Sequence[int]) -> list[Span]:
    """Returns the spans to send. A node adds one rank that stands out, as it failed alone or came last."""
    if len(ranks) <= _MOST_FINISHED:
        return children
    shown = set(_every_nth(ranks, _MOST_FINISHED))
    failed = [child for child in children if child.state is State.FAILED]
    latest = max(children, key=lambda child: child.late_s or 0)
    odd = failed[0] if 0 < len(failed) < len(children) else latest if latest.late_s else None
    return [child for child in children if child is odd or (child.member and child.member.place in shown)]


def _unfinished(trace_id: int, member: Member, record: Record, desc: str, size: int) -> Span:
    age_s = record.age_s or 0
    return Span(
        trace_id,
        span_id(trace_id, member.place, "stuck"),
        span_id(trace_id, "root"),
        record.start_ns,
        record.start_ns + int(age_s * 1e9),
        member,
        record,
        desc,
        size,
        State.STUCK,
        message=f"unfinished after {duration(age_s)}",
    )


def _root_over(children: Sequence[Span], like: Span, most: int) -> Span:
    omitted = like.group_size - len(_every_nth(range(like.group_size), most))
    return like._replace(
        span_id=span_id(like.trace_id, "root"),
        parent_id=None,
        start_ns=min(child.start_ns for child in children),
        end_ns=max(child.end_ns for child in children),
        member=None,
        stack=(),
        extra={names.OMITTED: omitted} if omitted else None,
    )
