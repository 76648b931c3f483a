"""What the hook noted around a rank's ops: the step and the line of code that each belongs to."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from fr_otel.model.record import Frame
from fr_otel.text import printable
from fr_otel.wire import CALL, NO_BACKWARD

_KEPT = 8192
_FOREVER = 1 << 64
# From, until, and what holds between: the step, and the backward pass's site and number.
_Stretch = tuple[int, int, int | None, int | None, int | None]
_NO_STRETCH: _Stretch = (0, 0, None, None, None)


def frames(rows: Iterable[Sequence[Any]]) -> tuple[Frame, ...]:
    """Makes safe frames from rows of function, file and line. A site's row has its phase too."""
    return tuple(
        Frame(
            printable(function, 100), printable(file, 300), int(line), *(printable(p, 20) for p in phase[:1])
        )
        for function, file, line, *phase in rows
    )


@lru_cache(maxsize=1024)
def _in_backward(site: Frame) -> Frame:
    """Gives the phase `backward` to a `forward` that runs again, which the hook's short stack hides."""
    return site._replace(phase="backward") if site.phase == "forward" else site


class Context:
    """Holds when steps, calls, backward passes and captures began. The rank's reports add to it."""

    def __init__(self) -> None:
        self.sites: list[Frame] = []
        self._step_starts: list[int] = []
        self._steps: list[int] = []
        self._call_starts: list[int] = []
        self._calls: list[tuple[int, int, int]] = []
        # From each of these instants on: the site of the backward pass in progress, or NO_BACKWARD.
        self._backward_edges: list[int] = []
        self._backwards: list[int] = []
        self._capture_starts: list[int] = []
        self._capture_ends: list[int] = []
        # Ops are looked up in their order, so the last answers mostly lead to the next.
        self._next_call = 0
        self._stretch = _NO_STRETCH

    @property
    def step(self) -> int | None:
        return self._steps[-1] if self._steps else None

    def add_step(self, number: int, start_ns: int) -> None:
        _insert(self._step_starts, self._steps, start_ns, number)
        self._stretch = _NO_STRETCH

    def add_backward(self, at_ns: int, site: int) -> None:
        _insert(self._backward_edges, self._backwards, at_ns, site)
        self._stretch = _NO_STRETCH

    def add_calls(self, packed: bytes) -> None:
        """Adds any number of packed `wire.CALL`s."""
        calls = list(CALL.iter_unpack(packed))
        starts = list(map(itemgetter(0), calls))
        joined = self._call_starts[-1:] + starts
        if joined == sorted(joined):
            self._call_starts += starts
            self._calls += calls
            _trim(self._call_starts, self._calls)
        else:
            for call in calls:
                _insert(self._call_starts, self._calls, call[0], call)

    def add_capture(self, from_ns: int, until_ns: int) -> None:
        _insert(self._capture_starts, self._capture_ends, from_ns, until_ns)

    def was_capturing(self, time_ns: int) -> bool:
        place = bisect_right(self._capture_starts, time_ns)
        return place > 0 and time_ns <= self._capture_ends[place - 1]

    def site(self, number: int | None) -> Frame | None:
        return self.sites[number] if number is not None and 0 <= number < len(self.sites) else None

    def at(self, time_ns: int, site: int | None = None) -> tuple[int | None, Frame | None, int | None]:
        """Returns the step, the site and the backward pass of an op that was issued then.

        Unless it is given, the site is that of the call in progress, or else of the backward pass. That
        has a number unlike those of the passes around it.
        """
        from_ns, until_ns, step, backward_site, backward = self._stretch
        if not from_ns <= time_ns < until_ns:
            _, _, step, backward_site, backward = self._stretch = self._stretch_around(time_ns)
        if site is None:
            starts, place = self._call_starts, self._next_call + 1
            if not (place < len(starts) and starts[place - 1] <= time_ns < starts[place]):
                place = bisect_right(starts, time_ns)
            self._next_call, site = place, backward_site
            if place and time_ns <= (call := self._calls[place - 1])[1]:
                site = call[2]
        sites = self.sites
        line = sites[site] if site is not None and 0 <= site < len(sites) else None
        return step, _in_backward(line) if backward is not None and line else line, backward

    def _stretch_around(self, time_ns: int) -> _Stretch:
        step_from, step_until, step = _around(self._step_starts, self._steps, time_ns)
        pass_from, pass_until, site = _around(self._backward_edges, self._backwards, time_ns)
        number = None if site is None or site == NO_BACKWARD else pass_from // 1000 % 1_000_000_000
        return max(step_from, pass_from), min(step_until, pass_until), step, site, number


def _around(times: list[int], values: list[int], time_ns: int) -> tuple[int, int, int | None]:
    place = bisect_right(times, time_ns)
    until_ns = times[place] if place < len(times) else _FOREVER
    return (times[place - 1], until_ns, values[place - 1]) if place else (-_FOREVER, until_ns, None)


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
    _trim(times, values)


def _trim(times: list[int], values: list[Any]) -> None:
    if len(times) > 2 * _KEPT:
        del times[:-_KEPT], values[:-_KEPT]
