"""Timed CUDA events around the ops of a few steps, which show a GPU that is slow but not stuck.

An op that blocks its stream has an event on either side. One that runs on NCCL's own stream ends when a
stream of ours, which waits for the op's future, passes an event. No stream of the job's waits for ours.
"""

import ctypes
import functools
import os
import sys
import time
from collections import deque
from typing import Any, NamedTuple

from fr_otel.hook.guard import guarded, raise_if_the_jobs
from fr_otel.hook.torch import cuda, recorders
from fr_otel.hook.torch.state import tables

# A prime, so that it is not in time with logging or gradient accumulation. All ranks time the same steps.
EVERY = 11
# Where steps are not known, this many ops in a row stand for one.
_BURST = 32
_MOST_EVENTS = 8192
_MOST_STREAMS = 8
_NON_BLOCKING = 1
# NCCL gives these a future whenever they have one tensor on each side. Asking another can crash the rank.
_WITH_FUTURE = ("allreduce", "broadcast", "recv", "allgather", "reduce_scatter")
# nccl2 makes a future when it is asked for one, so only the op is asked that DDP itself asks.
_WITH_FUTURE_ON_NCCL2 = ("allreduce",)


class _Stretch:
    """One timed step. The training thread opens and closes it, and the hook's thread adds up its marks."""

    def __init__(self, anchor: Any, step: int | None) -> None:
        self.step = step
        # Recorded on an idle stream, and so passed at once: it ties the GPU's clock to the host's.
        self.anchor, self.anchor_ns = anchor, time.time_ns()
        self.began_ns = self.latest_ns = self.input_ns = self.host_ns = 0


class _Pair(NamedTuple):
    stretch: _Stretch
    # `begin`, `op`, `async`, `input` or `end`.
    kind: str
    first: Any
    last: Any
    before_ns: int
    after_ns: int


class TimedMarks:
    """Holds the events, and the step that is being timed. Only `read` runs on the hook's thread."""

    def __init__(self) -> None:
        # Whether `op_begins` has anything to do.
        self.wants_ops = True
        # For the agent. An op: before and after its call, and when the GPU reached and finished it. A step:
        # its number, its length, and the parts of that in which the GPU waited for a loader and for the host.
        self.ops: deque[tuple[int, int, int, int]] = deque(maxlen=20_000)
        self.steps: deque[tuple[int, int, int, int]] = deque(maxlen=1024)
        self._torch = sys.modules["torch"]
        self._runtime = runtime = ctypes.CDLL(None)
        runtime.cudaEventQuery.argtypes = [ctypes.c_void_p]
        runtime.cudaEventElapsedTime.argtypes = [ctypes.c_void_p] * 3
        self._with_future = _WITH_FUTURE if recorders.is_legacy_nccl("nccl") else _WITH_FUTURE_ON_NCCL2
        self._stretch: _Stretch | None = None
        self._knows_steps = False
        self._calls = self._made = 0
        self._device = -1
        self._free: deque[Any] = deque()
        self._pending: deque[_Pair] = deque()
        self._streams: dict[str, Any] = {}
        self._current: dict[int, Any] = {}

    def _own_stream(self, name: str) -> Any:
        """torch's streams come from a pool, so one of those might be the job's too."""
        if name not in self._streams and len(self._streams) < _MOST_STREAMS:
            handle = ctypes.c_void_p()
            if not self._runtime.cudaStreamCreateWithFlags(ctypes.byref(handle), _NON_BLOCKING):
                self._streams[name] = self._torch.cuda.ExternalStream(handle.value, self._device)
        return self._streams.get(name)

    def _may_record(self) -> bool:
        """Not during a capture, or on another GPU."""
        native = self._torch._C
        try:
            on_its_gpu = not cuda.capturing and native._cuda_getDevice() == self._device
            return on_its_gpu and not native._cuda_isCurrentStreamCapturing()
        except RuntimeError as error:
            raise_if_the_jobs(error)
            return False

    def _current_stream(self) -> Any:
        handle = self._torch._C._cuda_getCurrentRawStream(self._device)
        if handle not in self._current:
            self._current[handle] = self._torch.cuda.current_stream(self._device)
        return self._current[handle]

    def _record(self, stream: Any) -> Any:
        """None with no event to spare."""
        try:
            if not self._free and self._made < _MOST_EVENTS:
                self._made += 1
                self._free.append(event := self._torch._C._CudaEventBase(enable_timing=True))
                # Destroying an event is a CUDA call, which fails in a forked child and late in an exit.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
            event = self._free.pop()
            event.record(stream)
        except (IndexError, RuntimeError) as error:
            # If the GPU has failed, the job's own next call will say so.
            raise_if_the_jobs(error)
            return None
        return event

    def _mark(self) -> Any:
        return self._record(self._current_stream()) if self._may_record() else None

    def _turn(self, timed: bool, step: int | None) -> None:
        if stretch := self._stretch:
            self._stretch = None
            self._pending.append(_Pair(stretch, "end", None, self._mark(), time.time_ns(), 0))
        if timed and self._device < 0:
            self._device = cuda.device_in_use()
        if timed and self._device >= 0 and (first := self._mark()):
            if (idle := self._own_stream("")) and (anchor := self._record(idle)):
                self._stretch = stretch = _Stretch(anchor, step)
                self._pending.append(_Pair(stretch, "begin", None, first, stretch.anchor_ns, 0))
            else:
                self._free.append(first)

    @guarded("timing a step")
    def step_begins(self, number: int) -> None:
        self._knows_steps = True
        self._turn(number % EVERY == 0, number)
        self.wants_ops = self._stretch is not None

    def op_begins(self, device: int) -> Any:
        """What `op_ends` needs; None where the op is not timed."""
        if not self._knows_steps:
            if self._calls % _BURST == 0:
                self._turn(self._calls // _BURST % EVERY == 0, None)
            self._calls += 1
        return self.begin() if device == self._device and not tables().pg_coalesce_state else None

    def begin(self) -> Any:
        stretch = self._stretch
        if stretch is None or not self._may_record():
            return None
        stream = self._current_stream()
        return (first := self._record(stream)) and (stretch, first, time.time_ns(), stream)

    @guarded("timing an op")
    def op_ends(self, begun: Any, group: str, op: str, work: Any) -> None:
        """`work` is None for an op that ran on the caller's stream. `op` is empty if it has many tensors."""
        last, current = None, begun[3]
        if work is None:
            last = self._record(current)
        elif op in self._with_future and (stream := self._own_stream(group)):
            # Far cheaper than `torch.cuda.stream`.
            set_stream, device, kind = self._torch._C._cuda_setStream, self._device, current.device_type
            try:
                set_stream(stream.stream_id, device, kind)
                work.get_future().wait()
            finally:
                set_stream(current.stream_id, device, kind)
            last = self._record(stream)
        self._end(begun, "op" if work is None else "async", last)

    @guarded("timing a loader")
    def input_ends(self, begun: Any) -> None:
        self._end(begun, "input", self._mark())

    def give_up(self, begun: Any) -> None:
        self._end(begun, "op", None)

    def _end(self, begun: Any, kind: str, last: Any) -> None:
        stretch, first, before_ns, _ = begun
        if last is not None and self._stretch and stretch is self._stretch:
            self._pending.append(_Pair(self._stretch, kind, first, last, before_ns, time.time_ns()))
        else:
            self._free.extend(filter(None, (first, last)))

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def read(self) -> None:
        """Take the marks that the GPU has passed. Call it through `cuda.safely`."""
        pending = self._pending
        while pending:
            stretch, kind, first, last, before_ns, after_ns = pending[0]
            events = [event for event in (first, last) if event is not None]
            if any(self._runtime.cudaEventQuery(event.cuda_event) for event in (stretch.anchor, *events)):
                return
            pending.popleft()
            times = [self._time_ns(stretch, event) for event in events]
            self._free.extend((*events, stretch.anchor) if kind == "end" else events)
            if not (times and all(times)):
                stretch.step = None
                continue
            reached_ns, ended_ns = times[0], times[-1]
            if kind == "begin":
                stretch.began_ns = reached_ns
            else:
                stretch.host_ns += max(0, before_ns - stretch.latest_ns)
            stretch.latest_ns = max(before_ns, reached_ns if kind == "async" else ended_ns)
            if kind == "input":
                stretch.input_ns += ended_ns - reached_ns
            elif kind == "end" and stretch.step is not None:
                self.steps.append(
                    (stretch.step, ended_ns - stretch.began_ns, stretch.input_ns, stretch.host_ns)
                )
            elif first is not None:
                self.ops.append((before_ns, after_ns, reached_ns, max(reached_ns, ended_ns)))

    def _time_ns(self, stretch: _Stretch, event: Any) -> int:
        """By the host's wall clock; 0 if CUDA cannot tell."""
        ms = ctypes.c_float()
        failed = self._runtime.cudaEventElapsedTime(
            ctypes.byref(ms), stretch.anchor.cuda_event, event.cuda_event
        )
        return 0 if failed else stretch.anchor_ns + int(ms.value * 1e6)


@functools.cache
def of_process() -> TimedMarks | None:
    """With one connection to the GPU, timed events are reported to spoil the overlap of ops and compute."""
    return None if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1" else TimedMarks()
