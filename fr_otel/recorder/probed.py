"""What the hook sends beside dumps: the gloo probe's stamps for entries, and whole ops that have no entry."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from fr_otel.model.history import Splits
from fr_otel.model.record import DurationSource, Kind, Payload, Record, Stage, Status
from fr_otel.recorder.context import Context
from fr_otel.recorder.entries import make_payload, op_name
from fr_otel.recorder.groups import Group
from fr_otel.scrub import scrubbed
from fr_otel.text import printable
from fr_otel.wire import IN_AN_OP, LAST_OP

# Python's names of the dtypes, to the recorder's.
_DTYPES = {
    "float32": "Float",
    "float64": "Double",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "uint64": "UInt64",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_WHAT = re.compile(r"(.*)\t([a-z_]+)\t(.*)\n(?:\[([\d, ]+)\]\[([\d, ]+)\]$)?", re.A)
_HOST = DurationSource.HOST
_MOST_STAMPS = 100_000
# One call becomes several entries only where it takes a list with an element for each rank.
_MOST_ENTRIES_A_CALL = 1 << 14


# An op's duration and its source, what the user called, the site (-1 for none), and the error.
Stamp = tuple[int | None, DurationSource, str | None, int | None, str | None]


def _source(duration_ns: int | None, exact: bool) -> DurationSource:
    if duration_ns is None:
        return DurationSource.UNKNOWN
    return _HOST if exact else DurationSource.UPPER_BOUND


class Stamps:
    """Stamps by (group's key, op_id), until their entries come. One that two dumps leave is dropped."""

    def __init__(self) -> None:
        self._new: dict[tuple[str, int], Stamp] = {}
        self._old: dict[tuple[str, int], Stamp] = {}

    def add(self, rows: Sequence[Sequence[Any]]) -> None:
        for group, before, last, duration_ns, exact, called, site, error in rows:
            stamp = (
                duration_ns if duration_ns is None or type(duration_ns) is int else int(duration_ns),
                _HOST if exact and duration_ns is not None else _source(duration_ns, exact),
                printable(called, 60) if called else None,
                site if type(site) is int else -1,
                scrubbed(error) if error else None,
            )
            if last == before + 1:
                self._new[group, last] = stamp
            else:
                for op_id in range(max(before, last - _MOST_ENTRIES_A_CALL), last):
                    self._new[group, op_id + 1] = stamp
            if len(self._new) > _MOST_STAMPS:
                self.age()

    def take(self, group: str, op_id: int) -> Stamp | None:
        return self._new.pop((group, op_id), None) or self._old.pop((group, op_id), None)

    def age(self) -> None:
        self._old, self._new = self._new, {}


def own_record(row: Mapping[str, Any], group: Group, context: Context, is_open: bool) -> Record:
    op, start_ns = op_name(row["op"]), int(row["start_ns"])
    # A row with a stage is NCCL's. No watchdog times those, since torch has queued no work for them.
    stage = Stage(row["stage"]) if "stage" in row else None
    kind = Kind(op) if op in ("send", "recv") else Kind.COLLECTIVE
    payload = Payload()
    if "shape" in row:
        name = printable(row["dtype"], 40).removeprefix("torch.")
        shapes, dtypes = (tuple(map(int, row["shape"])),), (_DTYPES.get(name, name.capitalize()),)
        sent = kind is Kind.SEND
        payload = make_payload(shapes, (), dtypes, ()) if sent else make_payload((), shapes, (), dtypes)
    duration_ns = None if row.get("duration_ns") is None else int(row["duration_ns"])
    error = scrubbed(row["error"]) if row.get("error") else None
    return Record(
        group.key,
        op,
        int(row["seq"]),
        kind,
        Status.OPEN if is_open else Status.FAILED if error else Status.DONE,
        start_ns,
        duration_ns,
        _source(duration_ns, bool(row.get("exact"))),
        payload,
        group.backend if stage else "gloo",
        None if stage else float(row.get("timeout_s", 0)) or group.timeout_s,
        group.global_rank(row.get("peer")),
        int(row.get("tag", 0)),
        called=printable(row["called"], 60) if "called" in row else None,
        error=error,
        step=context.at(start_ns, -1)[0],
        site=context.site(row.get("site")),
        stage=stage,
        peer_member=row.get("peer") if group.shared else None,
    )


def splits_in(note: bytes) -> Splits | None:
    """Returns the splits in the note that `wire` describes, if its op is an all_to_all that has them."""
    if len(note) != LAST_OP.size:
        return None
    _, seq, _, _, _, what = LAST_OP.unpack(note)
    match = _WHAT.match(what.decode(errors="replace"))
    if match is None or not match[4] or seq <= 0:
        return None
    sent, received = (tuple(map(int, re.findall(r"\d{1,18}", text))) for text in match.group(4, 5))
    return Splits(printable(match[1], 100), seq, sent, received)


def last_op_record(
    note: bytes, clock_offset_ns: int, groups: Mapping[str, Group], context: Context
) -> tuple[Record, Group] | None:
    """Returns the op in the note that `wire` describes, if it is a numbered one of a known group."""
    if len(note) != LAST_OP.size:
        return None
    state, seq, start, site, elements, what = LAST_OP.unpack(note)
    match = _WHAT.match(what.decode(errors="replace"))
    group = groups.get(match[1]) if match else None
    start_ns = start + clock_offset_ns
    if match is None or group is None or state != IN_AN_OP or seq <= 0 or not 0 < start_ns < 1 << 63:
        return None
    op, dtype = match[2], match[3]
    row = {"op": op, "seq": seq, "start_ns": start_ns, "site": site}
    if elements < 0:
        return own_record(row, group, context, is_open=True), group
    record = own_record({**row, "shape": [elements], "dtype": dtype}, group, context, is_open=True)
    part, dtypes = record.payload.output_shapes, record.payload.output_dtypes
    whole = ((len(group.ranks or ()), *part[0]),) if op == "all_gather" else part
    return record._replace(payload=make_payload(part, whole, dtypes, dtypes)), group
