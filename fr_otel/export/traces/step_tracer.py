"""With FR_OTEL_STEP_TRACES, one trace for each sampled step: the step, its ranks, and their collectives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fr_otel.catalog import attributes as names
from fr_otel.export.traces.ids import Ids, span_id
from fr_otel.export.traces.spans import GroupInfo, Member, Span, ended_span
from fr_otel.export.traces.tracer import Emit
from fr_otel.model.record import Kind, Record

# Jaeger slows down above this. A larger job gets a trace for each block of ranks.
MOST_SPANS = 1999
RANKS_A_TRACE = 64
# A step's last records come with the next dump, and may then wait for their durations.
_LATE_RECORDS_S = 8.0
_MOST_LAPS_BEHIND = 4


class _Key(NamedTuple):
    step: int
    block: int
    # How often the numbers have started over, as they do where a job counts steps within an epoch.
    lap: int


@dataclass(slots=True)
class _Part:
    """One rank's part in one step."""

    start_ns: int
    end_ns: int
    ops: int = 0
    ended_at: float | None = None


class StepTracer:
    """Holds each rank's part in the sampled steps that have yet to be sent."""

    def __init__(self, ids: Ids, members: Mapping[int, Member], world_size: int, emit: Emit) -> None:
        self._ids = ids
        self._members = members
        self._emit = emit
        ranks = min(world_size, RANKS_A_TRACE)
        self._ops_a_rank = (MOST_SPANS - 1) // ranks - 1
        self._parts: dict[_Key, dict[int, _Part]] = {}
        self._latest: dict[int, _Key] = {}
        self._current: dict[int, _Part | None] = {}

    def begin(self, rank: int, step: int, start_ns: int, now: float) -> None:
        if last := self._current.get(rank):
            last.end_ns, last.ended_at = max(last.end_ns, start_ns), now
        self._current[rank] = None
        before = self._latest.get(rank)
        lap = before.lap + (step <= before.step) if before else 0
        key = self._latest[rank] = _Key(step, rank // RANKS_A_TRACE, lap)
        if self._ids.samples_step(step):
            parts = self._parts.setdefault(key, {})
            self._current[rank] = parts[rank] = _Part(start_ns, start_ns)

    def add(self, rank: int, record: Record, group: GroupInfo) -> None:
        latest = self._latest.get(rank)
        if record.step is None or latest is None:
            return
        for lap in range(latest.lap, max(-1, latest.lap - _MOST_LAPS_BEHIND), -1):
            key = _Key(record.step, latest.block, lap)
            part = self._parts.get(key, {}).get(rank)
            if part and part.start_ns <= record.start_ns:
                break
        else:
            return
        part.end_ns = max(part.end_ns, record.start_ns + (record.duration_ns or 0))
        part.ops += 1
        if part.ops <= self._ops_a_rank:
            trace_id = self._trace_id(key)
            ids = trace_id, span_id(trace_id, rank, part.ops), span_id(trace_id, rank)
            size = len(group.ranks or ()) if record.kind is Kind.COLLECTIVE else 2
            self._emit(ended_span(ids, self._members[rank], record, group.desc, size), False)

    def expire(self, now: float | None) -> None:
        """Sends the steps that every rank of the node has left; with None, it sends all."""
        for key, parts in list(self._parts.items()):
            if now is None or all(p.ended_at and now - p.ended_at > _LATE_RECORDS_S for p in parts.values()):
                del self._parts[key]
                # After the last step the next one begins, and is empty.
                if any(part.ops or part.ended_at for part in parts.values()):
                    self._send(key, parts)

    def _trace_id(self, key: _Key) -> int:
        return self._ids.step_trace(key.step, key.lap << 20 | key.block)

    def _send(self, key: _Key, parts: Mapping[int, _Part]) -> None:
        step, block, _ = key
        trace_id = self._trace_id(key)
        root_id = span_id(trace_id, "root")
        if block * RANKS_A_TRACE in self._members:
            start_ns, end_ns = min(p.start_ns for p in parts.values()), max(p.end_ns for p in parts.values())
            root = Span(trace_id, root_id, None, start_ns, end_ns, None, None, extra={names.STEP: step})
            self._emit(root, False)
        for rank, part in sorted(parts.items()):
            extra = {names.STEP: step}
            if part.ops > self._ops_a_rank:
                extra[names.OMITTED] = part.ops - self._ops_a_rank
            own_id, member = span_id(trace_id, rank), self._members[rank]
            span = Span(trace_id, own_id, root_id, part.start_ns, part.end_ns, member, None, extra=extra)
            self._emit(span, False)
