"""The marks that cut a rank's time into blocks, at sequence numbers that all members choose alike."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from fr_otel.model.pace import Basis, Lane

# A block is the least power of two of ops that takes this long and, where steps are known, this many.
_BLOCK_NS = 60_000_000
_BLOCK_STEPS = 2
_BLOCK_WITHOUT_STEPS_NS = 400_000_000
_RECENT_BLOCKS = 48


class Mark(NamedTuple):
    """A rank's running totals at the end of one collective."""

    seq: int
    at_ns: int
    steps_seen: int
    step: int | None
    waited_ns: int
    here_ns: int
    first_ops_ns: int
    arrived_ns: int
    ops: int


@dataclass(slots=True)
class Marks:
    """Holds one group's running totals and marks on one rank. The rank's PaceTracker adds to them."""

    ops: int = 0
    here_ns: int = 0
    first_ops_ns: int = 0
    last_ns: int = 0
    exchanges: bool = False
    stride: int = 1
    marks: list[Mark] = field(default_factory=list)

    def add(self, mark: Mark) -> None:
        marks = self.marks
        if marks and mark.seq <= marks[-1].seq:
            return
        if marks and (
            mark.at_ns <= marks[-1].at_ns - 1_000_000_000
            or mark.ops - marks[-1].ops < 0.75 * (mark.seq - marks[-1].seq) - 2
        ):
            # The clock was set back, or records were lost: their waits would pass for the rank's own work.
            marks.clear()
        marks.append(mark)
        if len(marks) > 1:
            self._choose_stride(marks[max(0, len(marks) - 7)], mark)
        if len(marks) > _RECENT_BLOCKS + 8 and mark.seq % (8 * self.stride) == 0:
            self._thin()

    def _choose_stride(self, old: Mark, new: Mark) -> None:
        ops, elapsed_ns = new.seq - old.seq, max(new.at_ns - old.at_ns, 1)
        if new.step is None:
            wanted = max(2.0, ops * _BLOCK_WITHOUT_STEPS_NS / elapsed_ns)
        else:
            steps = max(new.steps_seen - old.steps_seen, 1)
            wanted = max(ops * _BLOCK_STEPS / steps, ops * _BLOCK_NS / elapsed_ns)
        if self.stride < 0.9 * wanted:
            self.stride *= 2
            self.marks[1:] = [mark for mark in self.marks[1:] if mark.seq % self.stride == 0]
        elif self.stride > 2.2 * wanted and self.stride > 1:
            self.stride //= 2

    def _thin(self) -> None:
        """Thins out the older marks, leaving enough to tell since when a rank has been late."""
        marks, recent = self.marks, -_RECENT_BLOCKS - 1
        newest = marks[-1].seq
        marks[1:recent] = [
            mark for mark in marks[1:recent] if 4 * (mark.seq & -mark.seq) >= newest - mark.seq
        ]

    def lane(self, group: str, basis: Basis, origin_ns: int) -> Lane:
        blocks = list(pairwise(self.marks))
        by_arrival = basis is Basis.ARRIVAL
        stepped = self.marks[-1].step is not None
        return Lane(
            group,
            self.marks[0].seq,
            tuple(new.seq for _, new in blocks),
            tuple(max(1, (new.at_ns - old.at_ns) // 1000) for old, new in blocks),
            () if by_arrival else tuple((new.waited_ns - old.waited_ns) // 1000 for old, new in blocks),
            tuple(
                (new.first_ops_ns - old.first_ops_ns if by_arrival else new.here_ns - old.here_ns) // 1000
                for old, new in blocks
            ),
            tuple(-1 if old.step is None else old.step for old, _ in blocks) if stepped else (),
            tuple((new.arrived_ns - origin_ns) // 1000 for _, new in blocks) if by_arrival else (),
            (self.first_ops_ns if by_arrival else self.here_ns) / 1e9,
            self.exchanges,
        )
