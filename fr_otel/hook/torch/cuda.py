"""Querying CUDA events without harm to the job. Marks are events, and so a legacy NCCL dump queries too.

A new thread's first CUDA call makes a context of half a gigabyte on GPU 0, and any query breaks another
thread's graph capture. torch guards its own watchdog against both, but not the dump.
"""

import ctypes
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_DRIVER = "libcuda.so.1"
_THREAD_LOCAL_CAPTURE = 1
_NOT_INITIALIZED = 3
# A capture waits this long for a dump that is under way, and holds later ones back for that long.
_DUMP_S = 1.0
_LONGEST_CAPTURE_NS = 60 * 10**9

_thread = threading.local()
_dumping = threading.Lock()
# When each capture that is under way began, by the id of its graph.
capturing: dict[int, int] = {}
# From and until, by the wall clock. Ops that are captured may be recorded, but never run or retire.
captures: deque[tuple[int, int]] = deque(maxlen=4096)
# The recorder may have entries that no watchdog will retire: ops that were captured, raised or were aborted.
# They keep pointers to their events, which go back to a cache that belongs to the thread that issued them.
has_orphans = False
_a_thread_has_ended = False


def _call(driver: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if status := getattr(driver, name)(*arguments):
        raise OSError(f"{name} returned {status}")


def _adopt_a_context() -> bool:
    """Give this thread a context that the job has made. False while it has none, and so has no events."""
    try:
        driver = ctypes.CDLL(_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    count, device, active, flags = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_uint()
    if driver.cuDeviceGetCount(ctypes.byref(count)) == _NOT_INITIALIZED:
        return False
    _call(driver, "cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_THREAD_LOCAL_CAPTURE)))
    for ordinal in range(count.value):
        _call(driver, "cuDeviceGet", ctypes.byref(device), ordinal)
        _call(driver, "cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(active))
        if active:
            context = ctypes.c_void_p()
            _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            _call(driver, "cuCtxSetCurrent", context)
            return True
    return False


def safely(query: Callable[[], T]) -> T | None:
    """None during a graph capture, whose events may not be queried in any mode."""
    with _dumping:
        if any(time.time_ns() - began < _LONGEST_CAPTURE_NS for began in list(capturing.values())):
            return None
        if not getattr(_thread, "adopted", False):
            _thread.adopted = _adopt_a_context()
        return query()


def _wait_for_dump() -> None:
    if _dumping.acquire(timeout=_DUMP_S):
        _dumping.release()


def capture_begins(graph: object) -> None:
    capturing[id(graph)] = time.time_ns()
    _wait_for_dump()


def capture_ends(graph: object) -> None:
    if began := capturing.pop(id(graph), None):
        captures.append((began, time.time_ns()))


def issuing_thread_ends() -> None:
    """On that thread, before torch frees the events in its cache."""
    global _a_thread_has_ended
    _a_thread_has_ended = True
    if has_orphans:
        _wait_for_dump()


def events_may_be_freed() -> bool:
    return has_orphans and _a_thread_has_ended


def device_in_use() -> int:
    """The calling thread's GPU, or -1 if a call to that would make a context."""
    torch = sys.modules["torch"]
    device = torch._C._cuda_getDevice() if torch.cuda.is_initialized() else -1
    return int(device) if device >= 0 and torch._C._cuda_hasPrimaryContext(device) else -1


def uuid_of(device: int) -> str | None:
    """As NVML and dcgm-exporter spell it. torch has the device's properties at hand once it has used it."""
    uuid = getattr(sys.modules["torch"].cuda.get_device_properties(device), "uuid", None)
    return f"GPU-{uuid}" if uuid else None
