"""An entry and what is known around it, as a Record."""

from fr_otel.model.record import DurationSource, Record, Status
from fr_otel.recorder.context import Context
from fr_otel.recorder.entries import Entry, duration_of
from fr_otel.recorder.groups import Group
from fr_otel.recorder.probed import Stamp

# In place of a stamp: the entry has the duration.
BY_ENTRY = None
_UNTIMED: Stamp = None, DurationSource.UNKNOWN, None, None, None
_FAILED = Status.FAILED
_new = tuple.__new__


def record_of(
    entry: Entry, group: Group, context: Context, seq: int, status: Status, stamp: Stamp | None = _UNTIMED
) -> Record:
    """Makes an entry's record. It runs for every op of a node, so it avoids the cost of fields' names."""
    (
        _, _, _, _, start_ns, ended_ns, gpu_ns, _, _, _, _, backend, op, kind, position, _, _, timeout_s,
        payload, _, coalesced, prompt,
    ) = entry  # fmt: skip
    if stamp is BY_ENTRY:
        duration_ns, source = duration_of(start_ns, ended_ns, gpu_ns, backend, prompt)
        called = site_number = error = None
    else:
        duration_ns, source, called, site_number, error = stamp
    step, site, backward = context.at(start_ns, site_number)
    fields = (
        group.key,
        op,
        seq,
        kind,
        _FAILED if error else status,
        start_ns,
        duration_ns,
        source,
        payload,
        backend,
        timeout_s or group.timeout_s,
        None if position is None else group.global_rank(position),
        0,
        called,
        coalesced,
        error,
        step,
        site,
        None,
        backward,
        None,
        position if group.shared else None,
    )
    return _new(Record, fields)
