"""All sources of health signals, each read on its own thread and with a deadline."""

import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from fr_otel.host import infiniband, nvml, ras
from fr_otel.host.background import Background
from fr_otel.model.health import HealthSignal

_DRIVER_WAIT_S = 3.0


class HealthMonitor:
    """Holds the machine's state from when it was made, so make it when the run begins."""

    def __init__(
        self,
        *,
        sysfs: Path = infiniband.SYSFS,
        driver_wait_s: float = _DRIVER_WAIT_S,
        ras_wait_s: float = ras.WAIT_S,
    ) -> None:
        self._gpus = nvml.Gpus()
        self._ports = infiniband.Ports(sysfs)
        self._driver_wait_s = driver_wait_s
        self._ras_wait_s = ras_wait_s
        self._nvml: Background[HealthSignal] = Background("nvml")
        self._infiniband: Background[HealthSignal] = Background("infiniband")
        self._ras: Background[HealthSignal] = Background("ras")
        self._nvml.start(self._gpus.take_baseline, 0)
        self._infiniband.start(self._ports.take_baseline, 0)

    def read(
        self, gpus: Collection[str], pids: Collection[int], world_size: int | None = None
    ) -> tuple[HealthSignal, ...]:
        """What has gone wrong with these GPUs, this host's ports, and the NCCL job of these processes.

        It blocks for up to 3 s for each of the two drivers, and 8 s for RAS. A source that is late gives what
        it had found by then. Only with `world_size` do RAS's signals have ranks.
        """
        uuids, processes = tuple(dict.fromkeys(gpus)), tuple(pids)

        def ask_ras() -> Iterable[HealthSignal]:
            report = ras.ask_ras(processes, self._ras_wait_s)
            return report.signals(world_size) if report else ()

        sources: list[tuple[Background[HealthSignal], Callable[[], Iterable[HealthSignal]], float]] = [
            (self._ras, ask_ras, self._ras_wait_s),
            (self._infiniband, self._ports.faults, self._driver_wait_s),
            (self._nvml, lambda: self._gpus.faults(uuids), self._driver_wait_s),
        ]
        # Each deadline counts from its own start, so that a source that still hangs takes no other's time.
        deadlines = []
        for thread, work, wait_s in sources:
            deadlines.append((thread, time.monotonic() + wait_s))
            thread.start(work, deadlines[-1][1])
        return tuple(signal for thread, deadline in reversed(deadlines) for signal in thread.result(deadline))
