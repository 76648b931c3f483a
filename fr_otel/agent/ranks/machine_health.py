"""Decides when to read the health of the node's GPUs and network, and which signals bear on an incident."""

import math
from collections.abc import Collection
from dataclasses import replace

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.host.health import HealthMonitor
from fr_otel.model.health import HealthSignal
from fr_otel.model.snapshot import RankState

_AFTER_CRASH_S = 0.5
# The drivers do not say when something happened, so they are also read while the job runs well.
_CALM_EVERY_S = 20.0
# A signal is no cause of a later incident once a rank has gone on for this long after it.
_OUTLIVED_S = 60.0
_MOST_REMEMBERED = 1000


class MachineHealth:
    """Holds the latest signals, each with when it was first seen. Only the loop's thread calls it."""

    def __init__(self, loop: Loop, stall_s: float) -> None:
        self._loop = loop
        self._after_s = max(1.0, stall_s / 3)
        self._every_s = min(10.0, max(1.0, stall_s / 4))
        self._monitor: HealthMonitor | None = None
        self._signals: tuple[HealthSignal, ...] = ()
        # A driver that is late leaves signals out of one reading, and they are not new when they come back.
        self._first_seen_at: dict[HealthSignal, float] = {}
        self._in_trouble = False
        # When the last reading began, and when it ended, which is infinity while it is under way.
        self._began_at = self._read_at = -math.inf
        self._crashed_at: float | None = None

    def awaits_health(self, now: float) -> bool:
        """Whether a crash's message should wait for the reading that is under way."""
        crashed_at = self._crashed_at
        return self._read_at == math.inf and crashed_at is not None and now < crashed_at + _AFTER_CRASH_S

    def read(self, trackers: Collection[RankTracker], now: float) -> None:
        def keep(found: tuple[HealthSignal, ...] | None) -> None:
            self._read_at = self._loop.outside.now()
            self._signals, seen_at = found or (), self._first_seen_at
            for signal in self._signals:
                seen_at[signal] = seen_at.pop(signal, now)
            self._first_seen_at = dict(list(seen_at.items())[-_MOST_REMEMBERED:])

        gpus = [tracker.gpu for tracker in trackers if tracker.gpu]
        if not gpus:
            return
        self._monitor = monitor = self._monitor or self._loop.outside.call(HealthMonitor)
        waits = any((record.age_s or 0) >= self._after_s for t in trackers for record, _ in t.open[:1])
        crashed = any(tracker.state is RankState.CRASHED for tracker in trackers)
        self._in_trouble = waits or crashed
        every_s = self._every_s if self._in_trouble else _CALM_EVERY_S
        if crashed and self._crashed_at is None:
            self._crashed_at = now
        if self._crashed_at is not None and self._began_at < self._crashed_at:
            every_s = 0.0
        if now >= self._read_at + every_s:
            self._began_at, self._read_at = now, math.inf
            self._loop.in_background(lambda: self._loop.outside.call(monitor.read, gpus), keep)

    def health_of(self, tracker: RankTracker) -> tuple[HealthSignal, ...]:
        return tuple(
            replace(signal, gpu=None)
            for signal in self._signals
            if self._in_trouble
            and signal.gpu in (None, tracker.gpu)
            and tracker.progress_at < self._first_seen_at[signal] + _OUTLIVED_S
        )
