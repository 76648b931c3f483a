"""What a rank's GPU has done with the ops that its host has queued."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from fr_otel.model.record import DurationSource, Record, Stage, Status

T = TypeVar("T")

_MOST_FINISHES = 256
_MOST_TIMED = 8192
_FOREVER = 1 << 64


class Gpu:
    """Holds the marks that the rank's reports set, and what its OpLog has seen to finish."""

    def __init__(self) -> None:
        # torch's own timing is on, so an entry without a start has not been reached.
        self.timed = False
        # For each marked call, in order: the wall clock before and after it, and whether the GPU passed it.
        self._marks: list[tuple[int, int, bool]] = []
        # When an op was issued (wall clock) and when it finished (monotonic clock). Both rise along the list.
        self._finishes: list[tuple[int, float]] = []
        # For each call with timed marks: the wall clock before and after it, when the GPU reached it, its
        # duration or -1, and how long the job's stream stood for it. A call's last row has all its waits.
        self._timed_calls: list[tuple[int, ...]] = []

    def add_timed(self, rows: Iterable[Sequence[Any]]) -> None:
        calls = [
            (int(before), int(after), int(reached), int(took), int(waited))
            for before, after, reached, took, waited in rows
        ]
        if calls:
            self._timed_calls = sorted([*self._timed_calls, *calls])[-_MOST_TIMED:]

    def _timed_call(self, start_ns: int) -> tuple[int, ...] | None:
        place = bisect_right(self._timed_calls, (start_ns, _FOREVER))
        return call if place and start_ns <= (call := self._timed_calls[place - 1])[1] else None

    def with_timings(self, ended: list[tuple[Record, T]]) -> list[tuple[Record, T]]:
        """Returns the records with the durations that timed marks have measured."""
        for place, (record, its) in enumerate(ended) if self._timed_calls else ():
            if record.status is Status.DONE and (call := self._timed_call(record.start_ns)) and call[3] >= 0:
                ended[place] = record._replace(duration_ns=call[3], source=DurationSource.MARKS), its
        return ended

    def wait_of(self, start_ns: int) -> tuple[int, int] | None:
        """Returns when the GPU came to the op issued then and how long it stood, if marks timed that."""
        call = self._timed_call(start_ns)
        return (call[2], call[4]) if call else None

    def set_marks(self, rows: Iterable[Sequence[Any]]) -> None:
        self._marks = sorted(
            (int(before), int(after) or _FOREVER, bool(passed)) for before, after, passed in rows
        )

    def finished(self, start_ns: int, at: float) -> None:
        finishes = self._finishes
        if finishes and at <= finishes[-1][1]:
            return
        while finishes and finishes[-1][0] >= start_ns:
            finishes.pop()
        finishes.append((start_ns, at))
        del finishes[:-_MOST_FINISHES]

    def stage_of(self, start_ns: int, started: bool, connecting: bool) -> Stage | None:
        """Returns how far an op has come. Its entry has `started`, or the host is `connecting`."""
        place = bisect_right(self._marks, (start_ns, _FOREVER, True))
        _, after_ns, passed = self._marks[place - 1] if place else (0, 0, True)
        if not passed:
            return Stage.QUEUED
        if connecting:
            return Stage.CONNECTING
        # A mark from before an earlier call does not show that the GPU has come this far.
        if started or start_ns <= after_ns:
            return Stage.STARTED
        return Stage.QUEUED if self.timed else None

    def aged(self, record: Record, since_at: float, seen_at: float) -> Record:
        """Gives the record its age. The host runs ahead, so an op has not waited while earlier ones ended."""
        place = bisect_right(self._finishes, (record.start_ns, float("-inf")))
        behind_s = max(0.0, self._finishes[place - 1][1] - since_at) if place else 0.0
        # torch counts its timeout from the call.
        timeout_s = record.timeout_s and max(record.timeout_s - behind_s, 0.001)
        return record._replace(age_s=max(0.0, seen_at - since_at - behind_s), timeout_s=timeout_s)
