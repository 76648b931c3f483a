"""Marks: untimed CUDA events that show how far a GPU has come.

An entry of the recorder says only that the host has queued the op. A mark is recorded on the op's stream just
before it. If the GPU has not passed the mark, it is still in an earlier kernel. Marks are queried only while
the rank stands still.
"""

import ctypes
import functools
import itertools
import sys
from bisect import bisect_left
from typing import Any

from fr_otel.hook.guard import raise_if_the_jobs
from fr_otel.hook.torch import cuda

# CUDA queues about this many launches, so the host cannot be further ahead of its GPU.
KEPT = 1024


class Marks:
    """A ring of events for each GPU. Threads that issue ops record them, and the hook's thread reads them."""

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self._new_event = torch._C._CudaEventBase
        self._raw_stream = torch._C._cuda_getCurrentRawStream
        self._current_stream = torch.cuda.current_stream
        self._numbers = itertools.count()
        # CUDA's code for the error that a query has met. Such an error stays until the process ends.
        self.error = 0
        # For each GPU: its events, and its streams by their handles.
        self._devices: dict[int, tuple[list[Any], dict[int, Any]]] = {}
        # A mark's number, its stream and its event.
        self._ring: list[tuple[int, Any, Any] | None] = [None] * KEPT

    def record(self, device: int) -> int | None:
        """Put a mark on the device's current stream, and return its number."""
        try:
            events, streams = self._devices.get(device) or self._devices.setdefault(
                device, ([None] * KEPT, {})
            )
            handle = self._raw_stream(device)
            stream = streams.get(handle)
            if stream is None:
                stream = streams[handle] = self._current_stream(device)
            number = next(self._numbers)
            place = number % KEPT
            event = events[place]
            if event is None:
                event = events[place] = self._new_event()
            self._ring[place] = None
            event.record(stream)
        except RuntimeError as error:
            raise_if_the_jobs(error)
            # The GPU has failed. The job's own next call will say so.
            return None
        self._ring[place] = number, stream, event
        return number

    def own_stream(self, device: int) -> int:
        """The handle of the stream on which the job computes: the default one, unless all ops use another."""
        streams = list(self._devices.get(device, ((), ()))[1])
        return streams[0] if len(streams) == 1 else 0

    def read(self) -> dict[int, bool]:
        """By each mark's number, whether the GPU has passed it. Call it through `cuda.safely`."""
        ring, query = list(self._ring), cuda.runtime().cudaEventQuery
        streams: dict[int, list[tuple[int, Any, Any]]] = {}
        for mark in sorted(filter(None, ring), key=lambda mark: mark[0]):
            streams.setdefault(id(mark[1]), []).append(mark)
        passed: dict[int, bool] = {}
        for marks in streams.values():
            if cuda.is_capturing(marks[0][1].cuda_stream):
                continue
            # A stream passes its marks in order, so a few queries find the first that it has not.
            first = bisect_left(marks, True, key=lambda mark: query(mark[2].cuda_event) == cuda.NOT_READY)
            if first and (status := query(marks[first - 1][2].cuda_event)):
                # After an error of the GPU, a query says nothing about its event.
                self.error = status if status in cuda.STICKY else self.error
                continue
            passed.update((mark[0], index < first) for index, mark in enumerate(marks))
        # An event that was recorded again meanwhile has answered for another mark.
        return passed if all(a is b for a, b in zip(ring, self._ring, strict=True)) else {}


@functools.cache
def of_process() -> Marks | None:
    """None without NVIDIA's CUDA runtime."""
    if not (sys.modules["torch"].version.cuda and hasattr(ctypes.CDLL(None), "cudaEventQuery")):
        return None
    marks = Marks()
    # Destroying an event is a CUDA call, which fails in a forked child and late in an exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(marks))
    return marks
