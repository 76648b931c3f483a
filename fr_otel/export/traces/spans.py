"""What a span looks like. It waits in the queue as a small Span, and gets its attributes on the way out."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from fr_otel import __version__
from fr_otel.catalog import attributes as names
from fr_otel.model.record import DurationSource, Frame, Kind, Record, Status
from fr_otel.model.verdict import Cause
from fr_otel.phases import phase_of
from fr_otel.text import group_name, printable

# One time that OTLP cannot hold would cost its whole batch.
_LAST_NS = (1 << 63) - 1
# The name and the version of the instrumentation.
SCOPE = "fr_otel", __version__
# Tempo cuts a value at 2,048 bytes.
_LONGEST_STACK = 1500


class State(str, Enum):
    DONE = "done"
    FAILED = "failed"
    STUCK = "stuck"
    ABSENT = "absent"


class Member(NamedTuple):
    """The rank that a span is about."""

    rank: int
    host: str | None = None
    pid: int | None = None
    local_rank: int | None = None
    # Only for a culprit.
    cause: Cause | None = None
    # Only in a shared group: its number there.
    number: int | None = None

    @property
    def place(self) -> int:
        """What tells it from all others that take part in the op."""
        return self.rank if self.number is None else self.number


class GroupInfo(NamedTuple):
    desc: str
    ranks: Sequence[int] | None


class Span(NamedTuple):
    trace_id: int
    span_id: int
    parent_id: int | None
    start_ns: int
    end_ns: int
    # None for a root.
    member: Member | None
    # None for a step, or a rank's part in one.
    record: Record | None
    group_desc: str = ""
    group_size: int = 0
    state: State = State.DONE
    # Ends the name; and for an error, the status message.
    suffix: str = ""
    message: str = ""
    stack: tuple[Frame, ...] = ()
    extra: Mapping[str, Any] | None = None
    # Set if the rank came late enough to hold the others up.
    late_s: float | None = None
    # For a span of the attempt's trace: its name, and the trace and span ids that it links to.
    title: str = ""
    links: tuple[tuple[int, int], ...] = ()


def ended_span(ids: tuple[int, int, int], member: Member, record: Record, desc: str, size: int) -> Span:
    """Returns the span of a rank's op that has ended. `ids` are the trace's, its own and its parent's."""
    end_ns = record.start_ns + (record.duration_ns or 0)
    state = State.FAILED if record.status is Status.FAILED else State.DONE
    return Span(*ids, record.start_ns, end_ns, member, record, desc, size, state, message=record.error or "")


class Rendered(NamedTuple):
    name: str
    attributes: dict[str, Any]
    start_ns: int
    end_ns: int
    # The status message, for a span whose status is an error.
    error: str | None


def bus_factor(op: str, ranks: int) -> float:
    """Returns what each link carries, as a multiple of the message. nccl-tests defines it so too."""
    if op == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if op in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"):
        return (ranks - 1) / ranks
    return 1.0


def algorithm_bandwidth(record: Record) -> float | None:
    """Returns bytes a second. A batch of sends and recvs has one duration, so its members have none."""
    if record.source is not DurationSource.GPU or not record.duration_ns or not record.payload.size_bytes:
        return None
    if record.op == "barrier" or (record.coalesced and record.op in ("send", "recv")):
        return None
    return record.payload.size_bytes / (record.duration_ns / 1e9)


def _name(span: Span) -> str:
    """Returns the span's name, which tells ranks apart since Jaeger shows one service for the job."""
    record, member = span.record, span.member
    if record is None:
        return f"rank {member.rank} step" if member else "step"
    if member is None:
        op = record.name if record.kind is Kind.COLLECTIVE else "send/recv"
        where = group_name(span.group_desc, record.group)
        return f"{'STUCK ' if span.state is State.STUCK else ''}{op} on {where}"
    if span.state is State.ABSENT:
        return f"ABSENT rank {member.rank}{span.suffix}"
    if span.state is State.STUCK:
        return f"rank {member.rank} waiting"
    return f"{'LATE ' if span.late_s else ''}rank {member.rank} {record.name}"


def _shapes(shapes: tuple[tuple[int, ...], ...]) -> str | None:
    return printable(json.dumps(shapes[:64]), 300) if shapes else None


def _dtypes(dtypes: tuple[str, ...]) -> str | None:
    return printable(",".join(dict.fromkeys(dtypes)), 100) or None


def _op_attributes(span: Span, record: Record) -> dict[str, Any]:
    is_root = span.member is None
    found: dict[str, Any] = {
        names.OP: "send" if is_root and record.kind is Kind.RECV else record.name,
        names.GROUP: record.group,
        names.GROUP_DESC: span.group_desc or None,
        names.GROUP_SIZE: span.group_size or None,
        names.SEQ: record.seq,
        names.BACKEND: record.backend or None,
        names.STATE: span.state.value,
    }
    if span.state is State.ABSENT:
        return found
    found[names.STEP] = record.step
    if is_root:
        return found
    payload = record.payload
    found |= {
        names.PEER: record.peer,
        names.LATENESS: span.late_s,
        names.INPUT_SHAPES: _shapes(payload.input_shapes),
        names.OUTPUT_SHAPES: _shapes(payload.output_shapes),
        names.INPUT_DTYPES: _dtypes(payload.input_dtypes),
        names.OUTPUT_DTYPES: _dtypes(payload.output_dtypes),
        names.BYTES: payload.size_bytes,
        names.DURATION_SOURCE: "pending" if span.state is State.STUCK else record.source.value,
    }
    if (speed := algorithm_bandwidth(record)) and span.group_size:
        found[names.ALGORITHM_BANDWIDTH] = speed
        found[names.BUS_BANDWIDTH] = speed * bus_factor(record.name, span.group_size)
    if record.site:
        found |= dict(zip((names.FUNCTION, names.FILE, names.LINE), record.site[:3], strict=True))
        found[names.PHASE] = record.site.phase or None
    return found


def cause_attributes(cause: Cause | None) -> dict[str, str]:
    if cause is None:
        return {}
    return {names.CAUSE: cause.name, names.DOMAIN: cause.domain.value, names.ADVICE: cause.advice}


def _error_type(span: Span) -> str:
    exception, colon, _ = span.message.partition(": ")
    raised = span.state is State.FAILED and colon and exception.isidentifier()
    return exception if raised else span.state.value


def render(span: Span) -> Rendered:
    found = _op_attributes(span, span.record) if span.record else {}
    if member := span.member:
        found |= {
            names.RANK: member.rank,
            names.LOCAL_RANK: member.local_rank,
            names.RANK_HOST: member.host,
            names.PID: member.pid,
            **cause_attributes(member.cause),
        }
    if span.stack:
        lines = (f"{frame.function} ({frame.file}:{frame.line})" for frame in span.stack)
        found[names.PHASE] = found.get(names.PHASE) or phase_of(f.function for f in span.stack) or None
        found[names.STACK] = "\n".join(lines)[:_LONGEST_STACK]
    error = None
    if span.state is not State.DONE:
        found[names.ERROR] = _error_type(span)
        error = printable(span.message, 400)
    found |= span.extra or {}
    return Rendered(
        span.title or _name(span),
        {name: value for name, value in found.items() if value is not None},
        min(max(0, span.start_ns), _LAST_NS),
        min(max(0, span.end_ns), _LAST_NS),
        error,
    )
