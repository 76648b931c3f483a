"""A reader's place in one recorder's ring. torch has no incremental dump, so each one repeats the last."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from fr_otel.recorder.batches import fold_batches
from fr_otel.recorder.entries import Entry


class Advance(NamedTuple):
    # Those that are new, and those that were not settled yet, in order.
    entries: list[Entry]
    # Entries with a lower id were in an earlier dump too.
    first_new_id: int
    # Overwritten before any dump showed them.
    lost: int
    # The recorder was reset: ids start again, and what was open is gone.
    reset: bool


class Cursor:
    """Holds the next id to be read, and those to be read again. Each dump advances it."""

    def __init__(self) -> None:
        self._next_id: int | None = None
        self._last_start_ns = 0
        # Ids to read again. A batch stays whole here until its members are settled.
        self._again: list[int] = []

    def advance(self, ring: Sequence[Entry], unsettled: Mapping[int, object]) -> Advance:
        """Reads a dump's entries. `unsettled` holds the ids that the caller wants to see again."""
        if not ring:
            reset = bool(self._next_id)
            self._next_id, self._again = 0, []
            return Advance([], 0, 0, reset)
        first_id = ring[0].record_id
        if ring[-1].record_id - first_id != len(ring) - 1:
            raise ValueError("the ids of a full dump have gaps")
        reset = self._was_reset(ring, first_id)
        if reset:
            self._next_id, self._again = 0, []
        next_id = first_id if self._next_id is None else self._next_id
        again = [ring[i - first_id] for i in self._still_wanted(unsettled) if i >= first_id]
        wanted = [*again, *ring[max(0, next_id - first_id) :]]
        self._next_id = first_id + len(ring)
        self._last_start_ns = ring[-1].start_ns
        batched = any(map(attrgetter("closes_batch"), wanted))
        self._again = [entry.record_id for entry in wanted if batched or not entry.retired or entry.timed]
        entries = fold_batches(wanted) if batched else wanted
        return Advance(entries, next_id, max(0, first_id - next_id), reset)

    def oldest_wanted(self, unsettled: Mapping[int, object]) -> int:
        """Returns the id before which the next dump is of no interest."""
        return min([*unsettled, (self._next_id or 1) - 1])

    def continues(self, ring: Sequence[Entry]) -> bool:
        return not self._was_reset(ring, ring[0].record_id)

    def _still_wanted(self, unsettled: Mapping[int, object]) -> list[int]:
        oldest = min(unsettled, default=None)
        return [] if oldest is None else [i for i in self._again if i >= oldest]

    def _was_reset(self, ring: Sequence[Entry], first_id: int) -> bool:
        """Ids alone can hide a reset, so the last entry that was seen must still be the same one."""
        if not self._next_id or self._next_id <= first_id:
            return False
        place = self._next_id - 1 - first_id
        return place >= len(ring) or ring[place].start_ns != self._last_start_ns
