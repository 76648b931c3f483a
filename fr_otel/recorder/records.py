"""An entry and what is known around it, as a Record.

These run for every op of a node, so they fill the tuple directly, which costs less than Record's constructor.
"""

from fr_otel.model.record import DurationSource, Record, Status
from fr_otel.recorder.context import Context
from fr_otel.recorder.entries import Entry
from fr_otel.recorder.groups import Group
from fr_otel.recorder.probed import Stamp

_DONE, _FAILED = Status.DONE, Status.FAILED


def record_of(
    entry: Entry,
    group: Group,
    context: Context,
    seq: int,
    status: Status,
    duration_ns: int | None = None,
    source: DurationSource = DurationSource.UNKNOWN,
) -> Record:
    start_ns, position = entry.start_ns, entry.peer_position
    fields = (
        group.key,
        entry.op,
        seq,
        entry.kind,
        status,
        start_ns,
        duration_ns,
        source,
        entry.payload,
        entry.backend,
        entry.timeout_s or group.timeout_s,
        None if position is None else group.global_rank(position),
        0,
        None,
        entry.coalesced,
        None,
        context.step_at(start_ns),
        context.site_at(start_ns),
        None,
        context.backward_at(start_ns),
    )
    return tuple.__new__(Record, fields)


def stamped_record(entry: Entry, group: Group, context: Context, stamp: Stamp) -> Record:
    """For a collective whose end the probe has seen."""
    duration_ns, source, called, site, error = stamp
    start_ns = entry.start_ns
    fields = (
        group.key,
        entry.op,
        entry.seq,
        entry.kind,
        _FAILED if error else _DONE,
        start_ns,
        duration_ns,
        source,
        entry.payload,
        entry.backend,
        entry.timeout_s,
        None,
        0,
        called,
        False,
        error,
        context.step_at(start_ns),
        context.site(site),
        None,
        context.backward_at(start_ns),
    )
    return tuple.__new__(Record, fields)
