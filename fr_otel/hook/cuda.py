"""Making a dump harmless to the GPU: the legacy NCCL recorder queries CUDA events on the caller's thread.

A new thread's first CUDA call makes a context of half a gigabyte on GPU 0, and any query breaks another
thread's graph capture. torch guards its own watchdog against both, but not the dump.
"""

import ctypes
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from fr_otel.hook.guard import hide_own_frame

_DRIVER = "libcuda.so.1"
_THREAD_LOCAL_CAPTURE = 1
_NOT_INITIALIZED = 3
# A capture waits this long for a dump that is under way, and holds later ones back for that long.
_DUMP_S = 1.0
_LONGEST_CAPTURE_NS = 60 * 10**9

_thread = threading.local()
_dumping = threading.Lock()
_capturing: dict[int, int] = {}
# From and until, by the wall clock. Ops that are captured may be recorded, but never run or retire.
captures: deque[tuple[int, int]] = deque(maxlen=4096)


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


def safely(dump: Callable[[], bytes]) -> bytes | None:
    """None during a graph capture, whose events may not be queried in any mode."""
    with _dumping:
        if any(time.time_ns() - began < _LONGEST_CAPTURE_NS for began in list(_capturing.values())):
            return None
        if not getattr(_thread, "adopted", False):
            _thread.adopted = _adopt_a_context()
        return dump()


def _ended(graph: object) -> None:
    if began := _capturing.pop(id(graph), None):
        captures.append((began, time.time_ns()))


def _noting(original: Callable[..., Any], begins: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        goes_on = False
        if begins:
            _capturing[id(self)] = time.time_ns()
            if _dumping.acquire(timeout=_DUMP_S):
                _dumping.release()
        try:
            result = original(self, *args, **kwargs)
            goes_on = begins
            return result
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if not goes_on:
                _ended(self)

    return method


@functools.cache
def follow_captures() -> None:
    graph = sys.modules["torch"].cuda.CUDAGraph
    # From 2.14 a capture can also be ended in two halves.
    for name in ("capture_begin", "capture_end", "capture_end_post"):
        if name in vars(graph):
            setattr(graph, name, _noting(vars(graph)[name], name == "capture_begin"))
