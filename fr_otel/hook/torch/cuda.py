"""Querying CUDA events without harm to the job. Marks are events, and so a legacy NCCL dump queries too.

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
from typing import Any, TypeVar

T = TypeVar("T")

NOT_READY = 600
# The errors of a kernel or of the hardware, which stay until the process ends.
STICKY = (214, 220, 226, *range(700, 720), 721, 810, 911, 999)

_DRIVER = "libcuda.so.1"
_THREAD_LOCAL_CAPTURE = 1
_NOT_INITIALIZED = 3
# A capture waits this long for a dump that is under way, and holds later ones back for that long.
_DUMP_S = 1.0
_LONGEST_CAPTURE_NS = 60 * 10**9

_thread = threading.local()
# Held around queries: by the threads that dump, and by those that watch how far the GPU has come.
_dumping, watching = threading.Lock(), threading.Lock()
# When each capture that is under way began, by the id of its graph.
capturing: dict[int, int] = {}
# From and until, by the wall clock. Ops that are captured may be recorded, but never run or retire.
captures: deque[tuple[int, int]] = deque(maxlen=4096)
# The recorder may have entries that no watchdog will retire: ops that were captured, raised or were aborted.
# They keep pointers to their events, which go back to a cache that belongs to the thread that issued them.
has_orphans = False
_a_thread_has_ended = False


@functools.cache
def runtime() -> ctypes.CDLL:
    """Loads CUDA's runtime, whose calls free the GIL.

    torch's queries keep it, and may block for as long as a hang lasts.
    """
    library, pointer = ctypes.CDLL(None), ctypes.c_void_p
    library.cudaEventQuery.argtypes = library.cudaStreamQuery.argtypes = [pointer]
    library.cudaEventRecord.argtypes = library.cudaStreamIsCapturing.argtypes = [pointer, pointer]
    return library


def is_capturing(stream: int) -> bool:
    """Whether the stream is being captured, which a library can begin unseen.

    The stream and its events must be left alone meanwhile.
    """
    status = ctypes.c_int()
    return runtime().cudaStreamIsCapturing(stream, ctypes.byref(status)) not in (0, *STICKY) or bool(status)


def _call(driver: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if status := getattr(driver, name)(*arguments):
        raise OSError(f"{name} returned {status}")


def _adopt_a_context() -> bool:
    """Gives this thread a context that the job has made. False while it has none, and so has no events."""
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


def safely(query: Callable[[], T], lock: threading.Lock = _dumping) -> T | None:
    """Runs a query of CUDA events.

    Returns None during a graph capture, whose events may not be queried in any mode.
    """
    with lock:
        if any(time.time_ns() - began < _LONGEST_CAPTURE_NS for began in list(capturing.values())):
            return None
        if not getattr(_thread, "adopted", False):
            _thread.adopted = _adopt_a_context()
        return query()


def _wait_for(lock: threading.Lock) -> None:
    if lock.acquire(timeout=_DUMP_S):
        lock.release()


def capture_begins(graph: object) -> None:
    capturing[id(graph)] = time.time_ns()
    _wait_for(_dumping)
    _wait_for(watching)


def capture_ends(graph: object) -> None:
    if began := capturing.pop(id(graph), None):
        captures.append((began, time.time_ns()))


def issuing_thread_ends() -> None:
    """Waits for a dump that may be reading this thread's events, which torch frees as the thread ends."""
    global _a_thread_has_ended
    _a_thread_has_ended = True
    if has_orphans:
        _wait_for(_dumping)


def events_may_be_freed() -> bool:
    return has_orphans and _a_thread_has_ended


def device_in_use() -> int:
    """The calling thread's GPU, or -1 if a call to that would make a context."""
    torch = sys.modules["torch"]
    device = torch._C._cuda_getDevice() if torch.cuda.is_initialized() else -1
    return int(device) if device >= 0 and torch._C._cuda_hasPrimaryContext(device) else -1


def uuid_of(device: int) -> str | None:
    """Returns the GPU's UUID as NVML spells it.

    torch has the device's properties at hand once it has used the device.
    """
    uuid = getattr(sys.modules["torch"].cuda.get_device_properties(device), "uuid", None)
    return f"GPU-{uuid}" if uuid else None
