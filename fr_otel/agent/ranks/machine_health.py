"""Decides when to read the health of the node's GPUs and network, and keeps what was found."""

import math
from collections.abc import Collection
from dataclasses import replace

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.host.health import HealthMonitor
from fr_otel.model.health import HealthSignal
from fr_otel.model.snapshot import RankState

_AFTER_CRASH_S = 0.5


class MachineHealth:
    """Holds the latest signals, and when the next reading is due. Only the loop's thread calls it."""

    def __init__(self, loop: Loop, stall_s: float, world_size: int) -> None:
        self.health: tuple[HealthSignal, ...] = ()
        self._loop = loop
        self._after_s = max(1.0, stall_s / 3)
        self._every_s = min(10.0, max(1.0, stall_s / 4))
        self._world_size = world_size
        self._monitor: HealthMonitor | None = None
        self._health_due_at = self._awaited_until = 0.0

    def awaits_health(self, now: float) -> bool:
        return self._health_due_at == math.inf and now < self._awaited_until

    def read(self, trackers: Collection[RankTracker], now: float) -> None:
        def keep(found: tuple[HealthSignal, ...] | None) -> None:
            self.health, self._health_due_at = found or (), self._loop.outside.now() + self._every_s

        gpus = [tracker.gpu for tracker in trackers if tracker.gpu]
        if not gpus:
            return
        self._monitor = monitor = self._monitor or self._loop.outside.call(HealthMonitor)
        waits = any((record.age_s or 0) >= self._after_s for t in trackers for record, _ in t.open[:1])
        crashed = any(tracker.state is RankState.CRASHED for tracker in trackers)
        if not (waits or crashed):
            self.health = ()
        elif now >= self._health_due_at:
            self._health_due_at = math.inf
            # After a crash there is no time to wait for RAS.
            pids = [] if crashed else [tracker.hello.pid for tracker in trackers if not tracker.departure]
            self._awaited_until = (
                now + _AFTER_CRASH_S if crashed and not self._awaited_until else self._awaited_until
            )
            self._loop.in_background(
                lambda: self._loop.outside.call(monitor.read, gpus, pids, self._world_size), keep
            )

    def health_of(self, tracker: RankTracker, is_first: bool) -> tuple[HealthSignal, ...]:
        """What RAS says is about the whole job, so one rank of the node carries it."""
        return tuple(
            replace(signal, gpu=None)
            for signal in self.health
            if (is_first if signal.kind == "ras" else signal.gpu in (None, tracker.gpu))
        )
