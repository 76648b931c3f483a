"""Whether a rank that issues no ops is working, looping or blocked, and whether it has stood there before."""

import math
from collections import deque

from fr_otel.diagnosis.stacks import is_in_a_socket, users_frames, waits_for_a_child, waits_for_a_thread
from fr_otel.host.processes import Usage
from fr_otel.model.record import Frame

# Work is this much of a core, or this many bytes a second, while the stack changes.
_LEAST_CPU, _LEAST_BYTES = 0.05, 100e3
# One call that saves a checkpoint or waits for busy children keeps its stack, so more is asked of these.
_HEAVY_BYTES, _HEAVY_CPU = 1e6, 0.2
_STARVED_CPU = 0.015
# The kernel does not count a socket's bytes for a process, but a transfer wakes its thread again and again.
_LEAST_WAKES = 3.0
_CHANGES_HOLD_S = 1.5
_MOST_PLACES = 64


def _runs(ran_s: float, queued_s: float) -> bool:
    """On a busy host a thread may want a core all the time, and get little of one."""
    return ran_s >= _HEAVY_CPU or (ran_s >= _STARVED_CPU and ran_s + queued_s >= 0.8)


def _thread_runs(rate: Usage) -> bool:
    return _runs(rate.thread_ran_s, rate.thread_queued_s)


def _children_work(rate: Usage) -> bool:
    return _runs(rate.children_cpu_s, rate.children_queued_s) or rate.children_io_bytes >= _HEAVY_BYTES


class Activity:
    """Holds when one rank last moved and last worked. Its tracker feeds it stacks and the kernel's counts."""

    def __init__(self, now: float) -> None:
        # When it was last seen at a new place, and when it last did that or worked.
        self.arrived_at = self.moved_at = now
        self.worked_at = self.busy_at = -math.inf
        # Its thread has run since the last look, even if it is seen at the same place.
        self.wakes = False
        # Two counts have been compared since its last op, and when the later was taken.
        self.is_known = False
        self.counted_at = self._changed_at = now
        self._usage: tuple[Usage, float] | None = None
        # A loop that polls shows the same few stacks again and again.
        self._recent: deque[tuple[Frame, ...]] = deque(maxlen=16)
        self._stands: dict[Frame, float] = {}
        # For how long it has stood beyond the threshold, and when that was first seen.
        self._standing: tuple[float, float] | None = None
        # A rank that works meanwhile is seen at several lines.
        self._stands_at: set[Frame] = set()

    def see_change(self, stack: tuple[Frame, ...], now: float) -> None:
        self._changed_at = now
        if stack not in self._recent:
            self._recent.append(stack)
            self.moved_at = self.arrived_at = now

    def see_step(self, at: float) -> None:
        self.moved_at = self.worked_at = at

    def see_usage(self, usage: Usage | None, stack: tuple[Frame, ...], now: float) -> None:
        """None while the rank issues ops."""
        earlier, self._usage = self._usage, usage and (usage, now)
        self.is_known, self.counted_at = usage is not None and earlier is not None, now
        if usage is None or earlier is None or now <= earlier[1]:
            return
        before, since = earlier
        rate = Usage(*((b - a) / (now - since) for a, b in zip(before, usage, strict=True)))
        self.wakes = rate.thread_ran_s > 0
        if self._works(rate, stack, self._changed_at >= since - _CHANGES_HOLD_S):
            self.moved_at = self.worked_at = now
        # `os.system`, or reading a child's output, leaves no frame that shows a wait for the child.
        if (
            _thread_runs(rate)
            or rate.cpu_s >= _HEAVY_CPU
            or rate.thread_written_bytes
            or max(rate.io_bytes, rate.children_io_bytes) >= _LEAST_BYTES
            or _children_work(rate)
        ):
            self.busy_at = now

    @staticmethod
    def _works(rate: Usage, stack: tuple[Frame, ...], changes: bool) -> bool:
        if rate.io_bytes >= _HEAVY_BYTES or (
            changes and (rate.cpu_s >= _LEAST_CPU or rate.io_bytes >= _LEAST_BYTES)
        ):
            return True
        # A loop that frees the GIL at one line is always seen there, but it has to wait to get it back.
        if _thread_runs(rate) and (changes or rate.thread_waits > 0):
            return True
        if is_in_a_socket(stack) and rate.thread_waits >= _LEAST_WAKES:
            return True
        # A logger's thread or process can be busy beside a rank that hangs.
        if waits_for_a_child(stack) and _children_work(rate):
            return True
        return waits_for_a_thread(stack) and (rate.cpu_s >= _HEAVY_CPU or rate.io_bytes >= _LEAST_BYTES)

    def see_standing(self, stack: tuple[Frame, ...], for_s: float, now: float) -> None:
        """It has stood there for longer than the threshold."""
        if users_frames(stack):
            self._standing = for_s, self._standing[1] if self._standing else now
            self._stands_at.add(users_frames(stack)[0])

    def see_progress(self, at: float) -> None:
        """Its hook reports its latest op, which shows that it has gone on if it came after the wait."""
        if self._standing and at > self._standing[1]:
            for place in list(self._stands_at)[: _MOST_PLACES - len(self._stands)]:
                self._stands[place] = max(self._standing[0], self._stands.get(place, 0.0))
            self._standing, self._stands_at = None, set()

    def stood_before_s(self, stack: tuple[Frame, ...]) -> float | None:
        return (
            next((self._stands.get(place) for place in users_frames(stack)), None) if self._stands else None
        )
