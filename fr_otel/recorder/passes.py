"""Passes through a job's loop, found from its ops alone, for dumps and for jobs whose steps are not known."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from fr_otel.model.record import Record

ALL_WAIT = frozenset(("all_reduce", "all_gather", "reduce_scatter", "barrier", "all_to_all"))
_FEWEST_PASSES = 4
# Ops on so few bytes are mostly for logging, which need not come in every step.
_SCALAR_BYTES = 64


class LastOp(NamedTuple):
    """The kind of collective that ends a pass."""

    group: str
    op: str
    size_bytes: int | None
    # The group's collectives in one pass.
    stride: int

    def pass_after(self, record: Record) -> int | None:
        """Returns the next pass's number if the record ends one. All members of the group get the same."""
        if record.op == self.op and record.group == self.group and _size(record) == self.size_bytes:
            return record.seq // self.stride + 1
        return None


def _size(record: Record) -> int | None:
    return None if record.op == "all_to_all" else record.payload.size_bytes


def find_last_op(records: Sequence[Record], group_sizes: Mapping[str, int]) -> LastOp | None:
    """Picks, of the rarest collectives that recur, that of the largest group with most work after it."""
    places: dict[tuple[str, str, int | None], list[int]] = {}
    for place, record in enumerate(records):
        if record.op in ALL_WAIT:
            places.setdefault((record.group, record.op, _size(record)), []).append(place)
    recurring = {
        kind: own
        for kind, own in places.items()
        if len(own) >= _FEWEST_PASSES and 2 * (own[-1] - own[0]) > len(records)
    }
    large = [len(own) for (_, _, size), own in recurring.items() if (size or 0) > _SCALAR_BYTES]
    rarest = min(large or map(len, recurring.values()), default=0)
    candidates = [kind for kind, own in recurring.items() if abs(len(own) - rarest) <= 1 + rarest // 16]
    if not candidates:
        return None

    def work_after(kind: tuple[str, str, int | None]) -> int:
        pairs = ((records[place], records[place + 1]) for place in recurring[kind][-17:-1])
        return median_low(new.start_ns - old.start_ns - (old.duration_ns or 0) for old, new in pairs)

    last = max(candidates, key=lambda kind: (group_sizes.get(kind[0], 0), work_after(kind)))
    stride = min(records[new].seq - records[old].seq for old, new in pairwise(recurring[last]))
    return LastOp(*last, stride) if stride > 0 else None
