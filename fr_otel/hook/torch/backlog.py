"""Whether a rank's GPU gets on with its work while the host issues no ops.

A host that waits for its GPU spins, so its CPU time looks like work. An untimed event at the end of the job's
stream tells them apart: a GPU that gets on passes it, and one that is stuck does not.
"""

import contextlib
import ctypes
import threading
import time

from fr_otel.hook.guard import guarded
from fr_otel.hook.torch import cuda

_UNTIMED = 2


class Backlog:
    """Holds one event, and a thread that records and queries it whenever the hook's thread calls `look`.

    CUDA blocks a record for as long as its launch queue is full, and the hook's own thread must go on.
    """

    def __init__(self) -> None:
        self._event = ctypes.c_void_p()
        # The GPU and the stream's handle, while they are watched. Each spell of watching has its own tuple.
        self._watched: tuple[int, int] | None = None
        # In which spell the event that has not been passed was recorded, and when.
        self._pending: tuple[object, float] | None = None
        self._asked = threading.Semaphore(0)
        self._thread: threading.Thread | None = None
        self._is_looking = self._closed = False

    @property
    def since(self) -> float | None:
        """Returns since when the stream has had work that it has yet to finish.

        None if it is idle, or unwatched.
        """
        pending = self._pending
        return pending[1] if pending and pending[0] is self._watched and not cuda.capturing else None

    def look(self, device: int, stream: int) -> None:
        if self._watched != (device, stream):
            self._watched = device, stream
        if self._thread is None and not self._closed:
            self._thread = threading.Thread(target=self._run, name="fr-otel-gpu", daemon=True)
            # From Python 3.12 no thread can start once the interpreter has begun to exit.
            with contextlib.suppress(RuntimeError):
                self._thread.start()
        if not self._is_looking:
            self._is_looking = True
            self._asked.release()

    def look_away(self) -> None:
        self._watched = None

    def close(self) -> None:
        self._closed = True
        self._asked.release()

    @guarded("watching the GPU")
    def _run(self) -> None:
        while self._asked.acquire() and not self._closed:
            if not cuda.safely(self._is_behind, cuda.watching):
                self._pending = None
            self._is_looking = False

    def _is_behind(self) -> bool:
        watched, runtime = self._watched, cuda.runtime()
        if watched is None or runtime.cudaSetDevice(watched[0]) or cuda.is_capturing(watched[1]):
            return False
        is_recorded = self._pending and self._pending[0] is watched
        if is_recorded and runtime.cudaEventQuery(self._event) == cuda.NOT_READY:
            return True
        if runtime.cudaStreamQuery(watched[1]) != cuda.NOT_READY:
            return False
        if not self._event and runtime.cudaEventCreateWithFlags(ctypes.byref(self._event), _UNTIMED):
            return False
        self._pending = watched, time.monotonic()
        return not runtime.cudaEventRecord(self._event, watched[1])
