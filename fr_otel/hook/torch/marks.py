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
from collections import deque
from collections.abc import Iterator
from typing import Any

from fr_otel.hook.guard import raise_if_the_jobs
from fr_otel.hook.torch import cuda

# CUDA queues about this many launches, so the host cannot be further ahead of its GPU.
KEPT = 1024
# Further events, so that none is recorded again while it still stands for a mark.
_SPARE = 32


class Mark:
    """A place in one of the job's streams, once `Marks.record` has filled it in."""

    stream: Any
    event: Any


class Marks:
    """A ring of events for each GPU. Threads that issue ops record them, and the hook's thread reads them."""

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.raw_stream = self._torch._C._cuda_getCurrentRawStream
        # CUDA's code for the error that a query has met. Such an error stays until the process ends.
        self.error = 0
        # Oldest first.
        self.recent: deque[Mark] = deque(maxlen=KEPT)
        # For each GPU: its events, and its streams by their handles.
        self.events: dict[int, Iterator[Any]] = {}
        self.streams: dict[int, dict[int, Any]] = {}

    def record(self, device: int, mark: Mark) -> None:
        """Puts a mark on the device's current stream."""
        try:
            if device not in self.events:
                # CUDA makes each event only as it is first recorded.
                events = [self._torch._C._CudaEventBase() for _ in range(KEPT + _SPARE)]
                self.streams.setdefault(device, {})
                self.events.setdefault(device, itertools.cycle(events))
            streams, handle = self.streams[device], self.raw_stream(device)
            if handle not in streams:
                streams[handle] = self._torch.cuda.current_stream(device)
            mark.stream, mark.event = streams[handle], next(self.events[device])
            mark.event.record(mark.stream)
            self.recent.append(mark)
        except RuntimeError as error:
            # The GPU has failed. The job's own next call will say so.
            raise_if_the_jobs(error)

    def own_stream(self, device: int) -> int:
        """The handle of the stream on which the job computes: the default one, unless all ops use another."""
        streams = list(self.streams.get(device, ()))
        return streams[0] if len(streams) == 1 else 0

    def read(self) -> dict[Mark, bool]:
        """Returns whether the GPU has passed each mark. Call it through `cuda.safely`."""
        recent, query = list(self.recent), cuda.runtime().cudaEventQuery
        streams: dict[int, list[Mark]] = {}
        for mark in recent:
            streams.setdefault(id(mark.stream), []).append(mark)
        passed: dict[Mark, bool] = {}
        for marks in streams.values():
            if cuda.is_capturing(marks[0].stream.cuda_stream):
                continue
            # A stream passes its marks in order, so a few queries find the first that it has not.
            first = bisect_left(marks, True, key=lambda mark: query(mark.event.cuda_event) == cuda.NOT_READY)
            if first and (status := query(marks[first - 1].event.cuda_event)):
                # After an error of the GPU, a query says nothing about its event.
                self.error = status if status in cuda.STICKY else self.error
                continue
            passed.update((mark, index < first) for index, mark in enumerate(marks))
        # An event that was recorded again meanwhile has answered for another mark.
        return passed if recent and recent[-1] is self.recent[-1] else {}


@functools.cache
def of_process() -> Marks | None:
    """Returns this process's marks, or None without NVIDIA's CUDA runtime."""
    if not (sys.modules["torch"].version.cuda and hasattr(ctypes.CDLL(None), "cudaEventQuery")):
        return None
    marks = Marks()
    # Destroying an event is a CUDA call, which fails in a forked child and late in an exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(marks))
    return marks
