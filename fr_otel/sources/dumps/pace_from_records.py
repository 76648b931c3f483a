"""Measures paces in dumps that time their ops, so that lost time and stragglers show in plain files.

Dumps without durations cannot show them: they name neither host nor step, and a rank that is always late
looks just like a clock that is ahead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fr_otel.model.pace import Pace
from fr_otel.model.record import Record, Status
from fr_otel.recorder.entries import Entry
from fr_otel.recorder.pace_tracker import PaceTracker
from fr_otel.recorder.passes import LastOp, find_last_op
from fr_otel.sources.dumps.groups import Group
from fr_otel.sources.dumps.parse import Dumps, every_dump
from fr_otel.sources.dumps.timeline import Timeline

# Beyond this, only steps are added up. Blocks, which say who waits for whom and where, cost as much again.
_MOST_RANKS_WITH_BLOCKS = 256
_SEQ, _START, _DURATION, _STEP = map(Record._fields.index, ("seq", "start_ns", "duration_ns", "step"))


def paces_of(groups: Sequence[Group], dumps: Dumps) -> dict[int, Pace | None]:
    if any(item.status is not Status.DONE for dump in every_dump(dumps) for item in dump.items):
        return {}
    by_id = {
        (id(group.dumps[rank]), items[0].entry.pg_id): group
        for group in groups
        for rank, items in group.items.items()
    }
    sizes = {group.key: len(group.members or ()) for group in groups}
    # Members of a group must cut their passes at the same op.
    last_ops: dict[str, LastOp] = {}
    paces = {}
    for rank, own in dumps.items():
        # A rank's second recorder is that of a few side groups on gloo.
        dump = max(own, key=lambda dump: len(dump.timeline.numbers) if dump.timeline else 0)
        if dump.timeline is None:
            continue
        kinds = [
            _record(by_id.get((id(dump), entry.pg_id)), entry)._replace(source=source, site=site)
            for entry, source, site in dump.timeline.kinds
        ]
        last_op = next((last_ops[kind.group] for kind in kinds if kind.group in last_ops), None)
        if last_op is None and (last_op := find_last_op(list(_records(dump.timeline, kinds, None)), sizes)):
            last_ops[last_op.group] = last_op
        blocks = len(dumps) <= _MOST_RANKS_WITH_BLOCKS or any(kind.op == "all_to_all" for kind in kinds)
        tracker = PaceTracker(blocks=blocks or last_op is None)
        for record in _records(dump.timeline, kinds, last_op):
            tracker.add(record, sizes.get(record[0], 0))
        paces[rank] = _without_steps(tracker.pace())
    return paces


def _record(group: Group | None, entry: Entry) -> Record:
    key, peer = (group.key, group.peer_in(entry)) if group else ("", None)
    return Record(key, entry.op, 0, entry.kind, payload=entry.payload, backend=entry.backend, peer=peer)


def _records(timeline: Timeline, kinds: Sequence[Record], last_op: LastOp | None) -> Iterator[Record]:
    """Yields a record for each op. With `last_op`, each has the number of its pass as its step."""
    templates = [(list(kind), bool(last_op and last_op.pass_after(kind))) for kind in kinds]
    number = 0 if last_op else None
    for kind, seq, start_ns, duration_ns in timeline.ops():
        fields, ends_pass = templates[kind]
        fields[_SEQ], fields[_START], fields[_DURATION], fields[_STEP] = seq, start_ns, duration_ns, number
        yield (record := tuple.__new__(Record, fields))
        if ends_pass and last_op:
            number = last_op.pass_after(record)


def _without_steps(pace: Pace | None) -> Pace | None:
    """Removes what would report a pass as a step, which it need not be."""
    return pace and replace(
        pace,
        step_s=None,
        lanes=tuple(replace(lane, steps=()) for lane in pace.lanes),
        slots=tuple(slot._replace(opens_step=False) for slot in pace.slots),
        steps=pace.steps and replace(pace.steps, inferred=True),
    )
