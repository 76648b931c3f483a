"""What the hook noted around a rank's ops: the step and the line of code that each belongs to."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Any

from fr_otel.model.record import Frame
from fr_otel.text import printable
from fr_otel.wire import BACKWARD, NO_BACKWARD

_KEPT = 8192


def frames(rows: Iterable[Sequence[Any]]) -> tuple[Frame, ...]:
    return tuple(
        Frame(printable(function, 100), printable(file, 300), int(line)) for function, file, line in rows
    )


class Context:
    def __init__(self) -> None:
        self.sites: list[Frame] = []
        self._step_starts: list[int] = []
        self._steps: list[int] = []
        self._call_starts: list[int] = []
        self._calls: list[tuple[int, int]] = []
        # From each of these instants on: the site of the backward pass in progress, or NO_BACKWARD.
        self._backward_edges: list[int] = []
        self._backwards: list[int] = []
        self._capture_starts: list[int] = []
        self._capture_ends: list[int] = []

    @property
    def step(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def add_step(self, number: int, start_ns: int) -> None:
        _insert(self._step_starts, self._steps, start_ns, number)

    def add_call(self, before_ns: int, after_ns: int, site: int) -> None:
        if after_ns == BACKWARD:
            _insert(self._backward_edges, self._backwards, before_ns, site)
        else:
            _insert(self._call_starts, self._calls, before_ns, (after_ns, site))

    def add_capture(self, from_ns: int, until_ns: int) -> None:
        _insert(self._capture_starts, self._capture_ends, from_ns, until_ns)

    def was_capturing(self, time_ns: int) -> bool:
        place = bisect_right(self._capture_starts, time_ns)
        return place > 0 and time_ns <= self._capture_ends[place - 1]

    def step_at(self, time_ns: int) -> int | None:
        place = bisect_right(self._step_starts, time_ns)
        return self._steps[place - 1] if place else None

    def backward_at(self, time_ns: int) -> int | None:
        """A number for the backward pass that was in progress, unlike that of the passes around it."""
        place = bisect_right(self._backward_edges, time_ns)
        if not place or self._backwards[place - 1] == NO_BACKWARD:
            return None
        return self._backward_edges[place - 1] // 1000 % 1_000_000_000

    def site(self, number: int | None) -> Frame | None:
        return self.sites[number] if number is not None and 0 <= number < len(self.sites) else None

    def site_at(self, time_ns: int) -> Frame | None:
        """The site of the call that was in progress when an entry was made."""
        place = bisect_right(self._call_starts, time_ns)
        if place and time_ns <= self._calls[place - 1][0]:
            return self.site(self._calls[place - 1][1])
        place = bisect_right(self._backward_edges, time_ns)
        return self.site(self._backwards[place - 1]) if place else None


def _insert(times: list[int], values: list[Any], time_ns: int, value: Any) -> None:
    if not times or time_ns >= times[-1]:
        times.append(time_ns)
        values.append(value)
    elif time_ns < times[-1] - 1_000_000_000:
        # The wall clock was set back, and what is kept would claim the ops to come.
        times[:], values[:] = [time_ns], [value]
    else:
        place = bisect_right(times, time_ns)
        times.insert(place, time_ns)
        values.insert(place, value)
    if len(times) > 2 * _KEPT:
        del times[:_KEPT], values[:_KEPT]
