"""GPU faults, from NVIDIA's management library. Any of its calls can hang when a GPU is broken."""

import contextlib
import ctypes
import functools
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from fr_otel.host.background import Background
from fr_otel.model.health import MACHINE_XIDS, HealthSignal

# By NVML's bit. The other bits say that the GPU is idle, or follows a neighbour or a display.
_THROTTLE_REASONS = {
    0x02: "a clock limit that was set",
    0x04: "its power cap",
    0x08: "a hardware slowdown",
    0x20: "heat",
    0x40: "heat",
    0x80: "the power supply's brake",
}
# A kernel that faults in a loop can make events as fast as they are read.
_MOST_EVENTS = 10_000


@functools.cache
def _library() -> Any:
    """Returns nVML, initialized; None without nvidia-ml-py or a driver."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _nvml_uuid(uuid: str) -> str:
    """Returns a UUID with the prefix that NVML has and torch leaves out."""
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


@dataclass(slots=True)
class _Gpu:
    index: int
    handle: Any
    ecc_errors_before: int | None = None
    xids: Counter[int] = field(default_factory=Counter)


class Gpus:
    """Each GPU's state when the run began, and its Xids since. One thread at a time uses it."""

    def __init__(self) -> None:
        self._gpus: dict[str, _Gpu] = {}
        self._events: Any = None

    def take_baseline(self) -> None:
        """Covers every GPU in sight, since the ranks may not have chosen theirs yet."""
        if not (nvml := _library()):
            return
        with contextlib.suppress(nvml.NVMLError):
            self._events = nvml.nvmlEventSetCreate()
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                handle = nvml.nvmlDeviceGetHandleByIndex(index)
                gpu = self._gpus[nvml.nvmlDeviceGetUUID(handle)] = _Gpu(index, handle)
            except nvml.NVMLError:
                continue
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, self._events)
            with contextlib.suppress(nvml.NVMLError):
                gpu.ecc_errors_before = _ecc_errors(nvml, handle)

    def faults(self, uuids: Collection[str]) -> Iterator[HealthSignal]:
        """The Xids come first, because asking the GPU that had one is what is most likely to hang."""
        if not uuids or not (nvml := _library()):
            return
        self._collect_xids(nvml)
        for uuid in uuids:
            if gpu := self._gpus.get(_nvml_uuid(uuid)):
                for xid, count in sorted(gpu.xids.items()):
                    text = f"GPU {gpu.index} reported Xid {xid} ({MACHINE_XIDS[xid]})"
                    yield HealthSignal("gpu", text + f" {count} times" * (count > 1), uuid)
        for uuid in uuids:
            if fault := self._present_fault(nvml, _nvml_uuid(uuid)):
                yield HealthSignal("gpu", fault, uuid)

    def _collect_xids(self, nvml: Any) -> None:
        by_handle = {_address(gpu.handle): gpu for gpu in self._gpus.values()}
        # NVML says with an error that no event is left.
        with contextlib.suppress(nvml.NVMLError):
            for _ in range(_MOST_EVENTS):
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
                if event.eventData in MACHINE_XIDS and (gpu := by_handle.get(_address(event.device))):
                    gpu.xids[event.eventData] += 1

    def _present_fault(self, nvml: Any, uuid: str) -> str | None:
        gpu = self._gpus.get(uuid)
        name = f"GPU {gpu.index}" if gpu else uuid
        try:
            errors = _ecc_errors(nvml, gpu.handle if gpu else nvml.nvmlDeviceGetHandleByUUID(uuid))
        except nvml.NVMLError as error:
            return {
                nvml.NVML_ERROR_GPU_IS_LOST: f"{name} is lost: the driver cannot reach it",
                nvml.NVML_ERROR_RESET_REQUIRED: f"{name} needs a reset",
            }.get(error.value)
        if gpu and gpu.ecc_errors_before is not None and (new := errors - gpu.ecc_errors_before) > 0:
            return f"{name} had {new} uncorrected ECC error{'s' * (new > 1)} in this run"
        return None


def _ecc_errors(nvml: Any, handle: Any) -> int:
    kind, since_boot = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    return int(nvml.nvmlDeviceGetTotalEccErrors(handle, kind, since_boot))


_throttling: Background[str] = Background("throttling")


def throttle_reasons(gpu_uuid: str, wait_s: float = 1.0) -> tuple[str, ...]:
    """What holds the GPU's clocks down now, each to follow "throttled by". Empty if NVML is late."""

    def ask() -> Iterator[str]:
        if nvml := _library():
            handle = nvml.nvmlDeviceGetHandleByUUID(_nvml_uuid(gpu_uuid))
            try:
                bits = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
            except (nvml.NVMLError_FunctionNotFound, AttributeError):  # releases before 535
                bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
            yield from dict.fromkeys(reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit)

    deadline = time.monotonic() + wait_s
    return _throttling.result(deadline) if _throttling.start(ask, deadline) else ()
