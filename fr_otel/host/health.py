"""The machine's sources of health signals, each read on its own thread and with a deadline."""

import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from fr_otel.host import infiniband, nvml
from fr_otel.host.background import Background
from fr_otel.model.health import HealthSignal

_DRIVER_WAIT_S = 3.0


class HealthMonitor:
    """Holds the machine's state from when it was made, so make it when the run begins."""

    def __init__(self, *, sysfs: Path = infiniband.SYSFS, driver_wait_s: float = _DRIVER_WAIT_S) -> None:
        self._gpus = nvml.Gpus()
        self._ports = infiniband.Ports(sysfs)
        self._driver_wait_s = driver_wait_s
        self._nvml: Background[HealthSignal] = Background("nvml")
        self._infiniband: Background[HealthSignal] = Background("infiniband")
        self._nvml.start(self._gpus.take_baseline, 0)
        self._infiniband.start(self._ports.take_baseline, 0)

    def read(self, gpus: Collection[str]) -> tuple[HealthSignal, ...]:
        """What has gone wrong with these GPUs and this host's ports since the run began.

        It blocks for up to 3 s for each of the two drivers. One that is late gives what it had found by then.
        """
        uuids = tuple(dict.fromkeys(gpus))
        sources: list[tuple[Background[HealthSignal], Callable[[], Iterable[HealthSignal]]]] = [
            (self._infiniband, self._ports.faults),
            (self._nvml, lambda: self._gpus.faults(uuids)),
        ]
        # Each deadline counts from its own start, so that a source that still hangs takes no other's time.
        deadlines = []
        for thread, work in sources:
            deadlines.append((thread, time.monotonic() + self._driver_wait_s))
            thread.start(work, deadlines[-1][1])
        return tuple(signal for thread, deadline in reversed(deadlines) for signal in thread.result(deadline))
