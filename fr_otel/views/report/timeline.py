"""Makes the data that timeline.js draws, and the controls around it."""

import json
from collections.abc import Hashable
from typing import Any

from fr_otel.diagnosis.indexed_job import waited_s
from fr_otel.export.traces.ids import op_key
from fr_otel.export.traces.lateness import late_ranks
from fr_otel.messages import wording
from fr_otel.model.record import DurationSource, Kind, Record, Status
from fr_otel.model.snapshot import RankSnapshot, Source
from fr_otel.model.verdict import VerdictKind
from fr_otel.text import printable
from fr_otel.views import tallies
from fr_otel.views.overview import Overview, Role
from fr_otel.views.report.markup import Markup, hint, join, tag
from fr_otel.views.report.tables import without_records

# About 25 bytes each, so that the file can still be attached to a ticket.
MOST_OPS = 200_000
_LEAST_A_RANK = 16
_MOST_ROWS = 16_384


class _Data:
    """Holds the ops that are shown, and collects their kinds as the rows are made.

    An op is five numbers: µs since the row's previous op, µs of length or -1, its kind, number and step.
    """

    def __init__(self, view: Overview) -> None:
        self._view = view
        self._indexes: dict[Hashable, int] = {}
        self.kinds: list[dict[str, Any]] = []
        ranks = [rank for rank in view.indexed.ranks.values() if rank.records]
        self.most = max(_LEAST_A_RANK, MOST_OPS // max(len(ranks), 1))
        self.cut = any(len(rank.records) > self.most for rank in ranks)
        self._kept = {rank.rank: self._latest(rank) for rank in ranks}
        self.origin_ns = min((kept[0].start_ns for kept in self._kept.values() if kept), default=None)
        self._late_s = self._lateness()
        ways = view.verdict.parting.ways if view.verdict.parting else ()
        self._parted_at = {rank: (way.group, way.seq) for way in ways if way.group for rank in way.ranks}

    def _latest(self, rank: RankSnapshot) -> list[Record]:
        waits_in = self._view.waits_in.get(rank.rank)
        kept = [*(r for r in rank.records[: -self.most] if r is waits_in), *rank.records[-self.most :]]
        return sorted((record for record in kept if record.start_ns > 0), key=lambda record: record.start_ns)

    def _lateness(self) -> dict[int, dict[tuple[str, int], float]]:
        """Measures how late the verdict's slow ranks came to each collective. No two clocks are mixed."""
        lags = self._view.verdict.lags
        found: dict[int, dict[tuple[str, int], float]] = {lag.rank: {} for lag in lags}
        ops: dict[Hashable, list[tuple[int, Record]]] = {}
        for number, kept in self._kept.items() if lags and not self._view.job.estimated else ():
            rank = self._view.indexed.ranks[number]
            clock = rank.node or rank.host or number
            for record in kept:
                if record.kind is Kind.COLLECTIVE and record.seq:
                    # A GPU's durations need no common clock.
                    shared = None if record.source is DurationSource.GPU else clock
                    ops.setdefault((shared, record.group, record.seq), []).append((number, record))
        for records in ops.values():
            for number, late_s in late_ranks(records, lags).items():
                if number in found:
                    found[number][records[0][1].group, records[0][1].seq] = late_s
        return found

    def _us(self, at_ns: int) -> int:
        return (at_ns - (self.origin_ns or 0)) // 1000

    def _kind(self, rank: int, record: Record) -> int:
        """Returns the index of the op's kind, which holds the text that many ops share."""
        if record is self._view.waits_in.get(rank):
            state = "stuck"
        elif record.status is Status.DONE:
            state = "bound" if record.source is DurationSource.UPPER_BOUND else "done"
        else:
            state = record.status.value
        # Ops of one lane with the same number are one op, seen from different ranks.
        lane = op_key(rank, record, (rank,))[0].channel[:3]
        joins = record.kind is Kind.COLLECTIVE or len(lane) == 3
        key = (record.group, record.name, record.payload, record.site, record.error, record.source, state)
        key_with_peer = (*key, record.peer, lane if joins else None)
        if key_with_peer not in self._indexes:
            self._indexes[key_with_peer] = len(self.kinds)
            indexed, size = self._view.indexed, record.payload.size_bytes
            peer = f" {'to' if record.kind is Kind.SEND else 'from'} rank {record.peer}"
            self.kinds.append(
                {
                    "op": printable(record.name, 60),
                    "where": ("" if record.peer is None else peer)
                    + (f" on {wording.group(indexed, record.group)}" if record.group else ""),
                    "lane": f"{printable(record.group, 60)} {lane}" if joins else "",
                    "state": state,
                    "source": record.source.value,
                    "facts": [
                        fact
                        for fact in (
                            wording.tensors(record) + (f", {tallies.size(size)}" if size else ""),
                            f"from {wording.frame(record.site)}" if record.site else "",
                            printable(record.error or "", 300),
                        )
                        if fact
                    ],
                }
            )
        return self._indexes[key_with_peer]

    def row(self, number: int) -> dict[str, Any]:
        view = self._view
        rank, role = view.indexed.ranks.get(number), view.roles[number]
        ops: list[int] = []
        last_us = 0
        for record in self._kept.get(number, ()):
            assert rank
            if record.status is Status.DONE:
                length_us = -1 if record.duration_ns is None else record.duration_ns // 1000
            else:
                waited = waited_s(rank, record)
                length_us = -1 if waited is None else int(waited * 1e6)
            start_us, step = self._us(record.start_ns), -1 if record.step is None else record.step
            ops += (start_us - last_us, length_us, self._kind(number, record), record.seq, step)
            last_us = start_us
        row = {"rank": number, "role": role.name.lower(), "mark": role.mark, "ops": ops}
        row["part"] = f"{view.label(role)} {view.awaits(number)}".strip()
        if rank and rank.host:
            row["host"] = printable(rank.host, 80)
        return row | self._marked_ops(number) | self._caption(number)

    def _marked_ops(self, number: int) -> dict[str, Any]:
        """Finds the row's ops that a slow rank came late to, and its first op after the ranks parted."""
        found: dict[str, Any] = {}
        late_s, parted_at = self._late_s.get(number, {}), self._parted_at.get(number)
        for index, record in enumerate(self._kept.get(number, ()) if late_s or parted_at else ()):
            key = (record.group, record.seq) if record.kind is Kind.COLLECTIVE else None
            if key in late_s:
                found.setdefault("late", {})[index] = int(late_s[record.group, record.seq] * 1e6)
            if key and key == parted_at:
                found["parted"] = index
        return found

    def _caption(self, number: int) -> dict[str, Any]:
        """Says what the rank waits in, or what it holds up. A dashed box begins at the time `absent`."""
        view, kept = self._view, self._kept.get(number)
        if record := view.waits_in.get(number):
            return {"says": f"waiting {view.in_op(number, record)}"}
        role, missed = view.roles[number], view.missed.get(number)
        if view.verdict.lags or not (missed or role in (Role.CULPRIT, Role.AWAITED) or number in view.waits):
            return {} if kept else {"says": "no op on record" if number in view.indexed.ranks else "no data"}
        if role is Role.CULPRIT and view.verdict.kind is VerdictKind.HEALTHY:
            return {}
        says = view.omission(number) if missed else ""
        # Whatever moves in a pause, or ended a rank, matters more than the op.
        if not says or view.verdict.kind in (VerdictKind.PAUSED, VerdictKind.CRASHED):
            says = view.doing(number) or says or view.label(role)
        began_ns = max(missed.stall.record.start_ns if missed else 0, kept[-1].start_ns if kept else 0)
        return {"says": says, "absent": self._us(began_ns or self.origin_ns or 0)}


def section(view: Overview) -> Markup:
    data = _Data(view)
    if data.origin_ns is None:
        return join([hint("No op is on record with its time."), without_records(view)])
    shown = {
        "originMs": data.origin_ns // 1000 / 1000,
        "numbered": not view.job.estimated,
        "fromLog": view.job.source is Source.LOG,
        "rows": [data.row(rank) for rank in view.by_interest()[:_MOST_ROWS]],
        "kinds": data.kinds,
    }
    # With `<` escaped, nothing in the text can end the element.
    text = json.dumps(shown, separators=(",", ":")).replace("<", "\\u003c")
    buttons = [("in", "Zoom in"), ("out", "Zoom out"), ("end", "Last ops"), ("all", "Whole record")]
    boxes = [("interest", "Culprits first"), ("fit", "Fit all ranks")]
    controls = [
        *(tag("button", title, id=f"zoom-{key}", type="button") for key, title in buttons),
        *(tag("label", tag("input", type="checkbox", id=f"rows-{key}"), title) for key, title in boxes),
        tag("output", id="window"),
    ]
    notes = [
        "Click or tap an op for its details, or step through the ops with the arrow keys.",
        "With a mouse, drag to zoom and shift-drag to move; W, A, S and D do the same.",
        "With fingers, drag to move and pinch to zoom.",
    ]
    if len({rank.host for rank in view.job.ranks}) > 1 or view.indexed.from_files:
        notes.append("Each rank is drawn by its own host's clock.")
    if data.cut:
        notes.append(f"Each rank's last {data.most:,} ops are shown.")
    canvas = tag(
        "canvas", tabindex=0, role="application", aria_label="Ranks against time; arrow keys choose an op"
    )
    actions = (tag("button", title, id=f"tip-{title.lower()}", type="button") for title in ("Copy", "Close"))
    return join(
        [
            tag("div", *controls, class_="controls"),
            tag("div", canvas, tag("div", id="spacer"), id="rows"),
            tag("p", class_="legend", id="key"),
            tag("div", tag("p", id="tip-text"), tag("p", *actions, id="tip-actions"), id="tip", hidden=""),
            without_records(view),
            hint(" ".join(notes)),
            tag("noscript", hint("The timeline needs JavaScript. The rest of this page does not.")),
            tag("script", Markup(text), type="application/json", id="timeline-data"),
        ]
    )
