"""The ops that the hook reports itself, because the recorder has no entry for them, or none yet."""

from collections.abc import Mapping, Sequence
from typing import Any

from fr_otel.model.record import CONNECT, SPLIT, Kind, Record, Stage
from fr_otel.recorder.context import Context
from fr_otel.recorder.entries import Entry
from fr_otel.recorder.gpu import Gpu
from fr_otel.recorder.groups import Group, GroupTable
from fr_otel.recorder.probed import last_op_record, own_record
from fr_otel.wire import BATCH


class OwnOps:
    """Holds one rank's open ops of that kind. Its OpLog feeds it."""

    def __init__(self, groups: GroupTable, context: Context, gpu: Gpu) -> None:
        # Each with the moment at which it began, by the monotonic clock.
        self.open: list[tuple[Record, float]] = []
        # When the latest one that has ended began.
        self.latest_ns = 0
        self._groups = groups
        self._context = context
        self._gpu = gpu

    def take_ended(self, rows: Sequence[Mapping[str, Any]]) -> list[tuple[Record, Group]]:
        ended = []
        for row in rows:
            if group := self._groups.by_key.get(row["key"]):
                record = self._record(row, group, is_open=False)
                ended.append((record, group))
                self.latest_ns = record.start_ns
                self.open = [held for held in self.open if held[0].start_ns != record.start_ns]
        return ended

    def set_open(self, rows: Sequence[Mapping[str, Any]], at: float) -> None:
        still_open = {row["start_ns"] for row in rows}
        for record, _ in self.open:
            if record.stage is Stage.CONNECTING and record.start_ns not in still_open:
                # The op begins to wait only now that NCCL has connected.
                self._gpu.finished(record.start_ns - 1, at)
        self.open = []
        for row in rows:
            if group := self._groups.by_key.get(row["key"]):
                if "lane" in row:
                    group = self._groups.lane(group, row["lane"])
                elif "stage" not in row:
                    group = group.gloo_half or group
                self.open.append((self._record(row, group, is_open=True), float(row["at"])))

    def add_last_op(self, note: bytes, clock_offset_ns: int, now: float) -> None:
        """Adds the collective that the rank died in, unless a dump has shown it."""
        if found := last_op_record(note, clock_offset_ns, self._groups.by_key, self._context):
            record, group = found
            if record.seq > group.entered:
                group.entered = record.seq
                self.open.append((record, now))

    def _record(self, row: Mapping[str, Any], group: Group, is_open: bool) -> Record:
        record = own_record(row, group, self._context, is_open)
        if record.kind is Kind.COLLECTIVE:
            group.entered = max(group.entered, record.seq)
        self._groups.touch(group)
        return record

    def open_records(
        self, entries: Sequence[tuple[Record, Group]], heard_at: float
    ) -> list[tuple[Record, Group]]:
        """Returns the open ops that the recorders' open `entries` do not stand for already."""
        found = []
        entered = {group for record, group in entries if record.stage is Stage.CONNECTING}
        for record, since_at in self.open:
            group = self._groups.by_key.get(record.group)
            if group is None or record.op == BATCH or (group in entered and record.op != CONNECT):
                continue
            if record.backend == "gloo":
                found.append((record._replace(age_s=max(0.0, heard_at - since_at)), group))
            elif wait := self._before_its_entry(record, group):
                found.append((self._gpu.aged(wait, since_at, heard_at), group))
        return found

    def is_connecting(self, entry: Entry, group: Group) -> bool:
        """Returns whether the host is still in the call that made the entry."""
        return any(
            call.stage is Stage.CONNECTING
            and call.group == group.key
            and (
                # Its end event has not been recorded yet, and such an event reads as done.
                entry.completed
                or entry.start_ns >= call.start_ns
                or (call.op == BATCH and entry.kind is not Kind.COLLECTIVE and not entry.coalesced)
            )
            for call, _ in self.open
        )

    def _before_its_entry(self, record: Record, group: Group) -> Record | None:
        """Returns a wait of NCCL's that has no entry yet, or None if its number is a finished op's."""
        peer = record.peer_member if group.shared else record.peer
        if record.kind is not Kind.COLLECTIVE and peer is not None and group.channels is not None:
            record = record._replace(seq=group.channels.get((record.kind, peer), 0) + 1)
        elif group.collectives and group.collectives[-1].seq >= record.seq > 0:
            return None
        if record.stage is Stage.CONNECTING and record.op != SPLIT:
            # The host also blocks when the GPU's launch queue is full.
            record = record._replace(stage=self._gpu.stage_of(record.start_ns, False, True))
        return record
