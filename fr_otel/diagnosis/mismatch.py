"""Finds the collective on which members disagree, and allows the differences that are legal."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.ops import Op, Ops
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.verdict import Mismatch, Side

# How many ops before the one that hangs a mismatch may lie and still be its cause.
_LOOK_BACK = 8

_Row = dict[int, Record]


@dataclass(frozen=True, slots=True)
class Disagreement:
    mismatch: Mismatch
    # The ranks on the wrong side; none on a tie.
    odd: tuple[int, ...]
    # No member that is unseen or yet to come could turn the majority.
    sure: bool
    # How many ops of the group went through on all members since; None while a member is stuck in it.
    since: int | None


def _elements(shapes: Iterable[tuple[int, ...]]) -> list[int]:
    return [math.prod(shape) for shape in shapes]


def comparable_size(record: Record) -> Hashable:
    """What must be equal on all members, in elements; None where nothing must, or it was not recorded."""
    payload = record.payload
    inputs, outputs = _elements(payload.input_shapes), _elements(payload.output_shapes)
    if record.coalesced:
        return None
    if record.op in ("all_reduce", "broadcast", "reduce") or record.kind is not Kind.COLLECTIVE:
        return sum(inputs or outputs) if inputs or outputs else payload.size_bytes
    if record.op in ("all_gather", "reduce_scatter"):
        part, whole = (inputs, outputs) if record.op == "all_gather" else (outputs, inputs)
        # With uneven parts, only the whole is the same everywhere.
        return (sum(whole), sum(part) if len(set(whole)) == 1 else None) if whole else payload.size_bytes
    if record.op in ("gather", "scatter"):
        # The root holds every part and the others hold one, or an empty stand-in.
        return min(filter(None, inputs + outputs), default=None)
    return None


def comparable_dtype(record: Record) -> Hashable:
    if record.coalesced or record.op == "barrier":
        return None
    payload = record.payload
    sides = (payload.input_dtypes, payload.output_dtypes)
    return next((dtypes[0] for dtypes in (sides[::-1] if record.op == "scatter" else sides) if dtypes), None)


_ASPECTS: dict[str, Callable[[Record], Hashable]] = {
    "op": lambda record: None if record.op in ("", "unknown") else record.op,
    "dtype": comparable_dtype,
    "size": comparable_size,
}


def _split(row: _Row, aspects: Iterable[str] = _ASPECTS) -> tuple[str, list[list[int]]] | None:
    # Nearly always every member says the very same, so each distinct claim is weighed once.
    claims: dict[Hashable, list[int]] = {}
    for rank, record in row.items():
        claims.setdefault((record.op, record.payload, record.coalesced), []).append(rank)
    if len(claims) == 1:
        return None
    for aspect in aspects:
        sides: dict[Hashable, list[int]] = {}
        for ranks in claims.values():
            if (value := _ASPECTS[aspect](row[ranks[0]])) is not None:
                sides.setdefault(value, []).extend(ranks)
        if len(sides) > 1:
            return aspect, sorted(map(sorted, sides.values()), key=lambda ranks: (len(ranks), ranks))
    return None


def disagree(row: _Row) -> bool:
    """Whether the members' records of one collective differ in a way that is not legal."""
    return _split(row) is not None


class Mismatches:
    def __init__(self, indexed: IndexedJob) -> None:
        self._indexed = indexed
        self._rows: dict[str, dict[int, _Row]] = {}
        self._alike: dict[tuple[str, int], list[str]] = {}
        self._usual: dict[tuple[str, int, int, str], dict[Hashable, int]] = {}
        for rank in indexed.ranks.values():
            for record in rank.records:
                if record.kind is Kind.COLLECTIVE and record.seq:
                    self._rows.setdefault(record.group, {}).setdefault(record.seq, {})[rank.rank] = record
        for group in self._rows:
            self._alike.setdefault(self._likeness(group), []).append(group)

    def _likeness(self, group: str) -> tuple[str, int]:
        return self._indexed.view(group).desc, len(self._indexed.members(group))

    def in_group(self, group: str, stuck_at: Iterable[int]) -> Disagreement | None:
        """The disagreement in or shortly before the ops that members are stuck in."""
        rows = self._rows.get(group, {})
        stuck = set(stuck_at)
        first = min(stuck)
        recent = [seq for seq in sorted(rows) if first - _LOOK_BACK <= seq <= max(stuck)]
        splits = {seq: split for seq in recent if (split := _split(rows[seq]))}
        if not splits:
            return None
        nearest = next((seq for seq in splits if seq >= first), max(splits))
        # After a skipped op the same ranks are odd again and again. The first time is where it was skipped.
        seq = next(seq for seq in splits if splits[seq][1] == splits[nearest][1])
        aspect, sides = splits[seq]
        unheard = len(self._indexed.members(group)) - sum(map(len, sides))
        right = sides[-1] if len(sides[-1]) > len(sides[-2]) else self._as_siblings(group, seq, aspect, sides)
        wrong = [side for side in sides if side is not right]
        return Disagreement(
            Mismatch(
                aspect, tuple(Side(tuple(s), rows[seq][s[0]]) for s in ([*wrong, right] if right else sides))
            ),
            tuple(sorted(rank for side in wrong for rank in side)) if right else (),
            self._indexed.knows_members(group) and len(sides[-1]) > len(sides[-2]) + unheard,
            None if nearest >= first else first - nearest - 1,
        )

    def _as_siblings(self, group: str, seq: int, aspect: str, sides: list[list[int]]) -> list[int] | None:
        """Breaks a tie: the side that does what the other groups of the same kind did at that point."""
        key = (*self._likeness(group), seq, aspect)
        if key not in self._usual:
            usual = self._usual[key] = {}
            for sibling in self._alike[self._likeness(group)]:
                row = self._rows[sibling].get(seq, {})
                if len(row) > 1 and not _split(row):
                    value = _ASPECTS[aspect](next(iter(row.values())))
                    usual[value] = usual.get(value, 0) + 1
        row = self._rows[group][seq]
        backed = [side for side in sides if _ASPECTS[aspect](row[side[0]]) in self._usual[key]]
        return backed[0] if len(backed) == 1 else None


def with_new_tensors(indexed: IndexedJob, mismatch: Mismatch) -> tuple[int, ...]:
    """Returns that one of two sides at a line whose tensors are unlike all that the line has sent before."""
    aspect, sides = _ASPECTS[mismatch.differs_in], mismatch.sides
    at = sides[0].record
    if (
        len(sides) != 2
        or at.site is None
        or at.kind is not Kind.COLLECTIVE
        or sides[1].record.site != at.site
    ):
        return ()
    if sum(len(side.ranks) for side in sides) < len(indexed.members(at.group)):
        return ()
    records = indexed.ranks[sides[0].ranks[0]].records
    before = [
        aspect(r) for r in records if (r.group, r.op, r.site) == (at.group, at.op, at.site) and r.seq < at.seq
    ]
    new = [side for side in sides if aspect(side.record) not in before]
    return new[0].ranks if len(new) == 1 and len(before) > 1 and len(set(before)) == 1 else ()


def in_pair(indexed: IndexedJob, ops: Ops, op: Op) -> Disagreement | None:
    """Finds a send and its recv that disagree. Either end may be the wrong one."""
    for rank, record in op.waiting.items():
        peer = ops.peer(rank, record)
        other = ops.counterpart(rank, record)
        # Without numbers, two open records need not be the same message.
        if peer is None or other is None or not ((record.seq and other.seq) or len(op.waiting) == 2):
            continue
        row = {rank: record._replace(coalesced=False), peer: other._replace(coalesced=False)}
        sent, room = (row[rank], row[peer]) if record.kind is Kind.SEND else (row[peer], row[rank])
        # gloo lets a message be smaller than the buffer that takes it.
        fits = (sent.payload.size_bytes or 0) <= (room.payload.size_bytes or 0)
        if (indexed.backend(record) == "gloo" and fits) or sent.payload.size_bytes == room.payload.size_bytes:
            continue
        if split := _split(row, ("dtype", "size")):
            sides = tuple(Side((side[0],), row[side[0]]) for side in split[1])
            stuck = record.status is not Status.DONE
            return Disagreement(Mismatch(split[0], sides), (), False, None if stuck else 0)
    return None
