"""Timed CUDA events in a few steps, which show a GPU that is slow but not stuck.

They are recorded on the job's own streams, and nothing else is done there. An op that blocks its stream has
one on either side. The end of an op on NCCL's stream cannot be seen from the job's, so the marks go around
the place where the job waits for it: `Work.wait`, `wait_tensor`, or for DDP the end of the backward pass.
A wait elsewhere in C++, or on a future, counts as work.
"""

import ctypes
import functools
import os
import queue
import sys
import threading
import time
from collections import deque
from typing import Any

from fr_otel.hook.guard import guarded, raise_if_the_jobs
from fr_otel.hook.torch import cuda
from fr_otel.hook.torch.state import is_in_backward, tables

# A prime, so that it is not in time with logging or gradient accumulation. All ranks time the same steps.
EVERY = 11
# Where steps are not known, this many ops in a row stand for one.
_BURST = 32
_MOST_EVENTS = 8192
_READ_AT_ONCE = 128
_LONGEST_LEAD_S = 60
_MANY = 1 << 29
# What lies between two marks. The last four kinds have one mark only.
OP, WAIT, INPUT, ASYNC_OP, _BACKWARD_END, _STEP_BEGIN, _STEP_END = range(7)


class _Step:
    """One timed step. The job's threads add marks to it, and the hook's thread adds them up."""

    def __init__(self, number: int | None) -> None:
        self.number = number
        self.thread = threading.get_ident()
        # The wall clock at an async op that has not been waited for.
        self.unwaited_ns = 0
        # The wall clock when the GPU was last seen to be short of the first mark. `_tie_clocks` sets it.
        self.behind_until_ns = 0
        # The rest is the hook thread's. Times are on the GPU's clock, from `began_ns` at `first_event`.
        self.first_event: Any = None
        self.began_ns = self.latest_ns = self.input_ns = 0
        # The last op's row, to which later waits are added.
        self.op: tuple[int, int, int, int, int] | None = None
        # The GPU passes no mark before the host has recorded it, so that clock is slow by at least this.
        self.slow_by_ns = 0
        # From when the GPU passed each mark until the host recorded the next.
        self.leads_ns: list[int] = []


# The step, the first event and its stream, and the wall clock.
Begun = tuple[_Step, Any, Any, int]


@guarded("timing a step")
def _tie_clocks(steps: "queue.SimpleQueue[Begun]") -> None:
    """Sees when the GPU passes each step's first mark. It looks again only while the GPU is behind."""
    while True:
        step, event, _, recorded_ns = steps.get()
        is_behind = functools.partial(_is_short_of, event.cuda_event)
        while cuda.safely(is_behind, cuda.watching):
            step.behind_until_ns = time.time_ns()
            behind_s = (step.behind_until_ns - recorded_ns) / 1e9
            if behind_s > _LONGEST_LEAD_S or not steps.empty():
                break
            time.sleep(max(0.002, behind_s / 32))


def _is_short_of(event: int) -> bool:
    return bool(cuda.runtime().cudaEventQuery(event) == cuda.NOT_READY)


class TimedMarks:
    """Holds the events, and the step that is being timed. Only `read` runs on the hook's thread."""

    def __init__(self) -> None:
        # For how many more ops `op_begins` has only this to count down.
        self.untimed = 0
        # For the agent. An op: the wall clock before and after its call, when the GPU reached it, its
        # duration or -1, and how long the stream stood for it and for waits up to the next op.
        self.ops: deque[tuple[int, int, int, int, int]] = deque(maxlen=20_000)
        # A step: its number, its length, and the parts in which the GPU waited for a loader and for the host.
        self.steps: deque[tuple[int, int, int, int]] = deque(maxlen=1024)
        self.step: _Step | None = None
        self._torch = sys.modules["torch"]
        # This keeps the GIL, since each change of hands costs the training thread far more than the call.
        self._elapsed = ctypes.PyDLL(None).cudaEventElapsedTime
        self._elapsed.argtypes = [ctypes.c_void_p] * 3
        self._ms = ctypes.c_float()
        self._knows_steps = False
        self._calls = self._made = self._latest_ns = 0
        self._device = -1
        self._free: deque[Any] = deque()
        # Each has its kind, its second event if it has one, and the wall clock at its end.
        self._pending: deque[tuple[Begun, int, Any, int]] = deque()
        self._streams: dict[int, Any] = {}
        self._begun: queue.SimpleQueue[Begun] = queue.SimpleQueue()
        threading.Thread(target=_tie_clocks, args=(self._begun,), name="fr-otel-clock", daemon=True).start()

    def _record(self, stream: Any) -> Any:
        """Records a timed event on the stream and returns it. Returns None if no event can be spared."""
        if not self._free:
            if self._made >= _MOST_EVENTS:
                return None
            self._made += 1
            self._free.append(event := self._torch._C._CudaEventBase(enable_timing=True))
            # Destroying an event is a CUDA call, which fails in a forked child and late in an exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
        event = self._free.pop()
        event.record(stream)
        return event

    def begin(self) -> Begun | None:
        """Records a first mark, for `end`.

        None outside a timed step, during a capture, and on another GPU.
        """
        step, native, device = self.step, self._torch._C, self._device
        try:
            if step is None or cuda.capturing or native._cuda_getDevice() != device:
                return None
            if native._cuda_isCurrentStreamCapturing():
                return None
            stream = self._streams.get(handle := native._cuda_getCurrentRawStream(device))
            if stream is None:
                stream = self._streams[handle] = self._torch.cuda.current_stream(device)
            now_ns, event = time.time_ns(), self._record(stream)
        except (IndexError, RuntimeError) as error:
            # If the GPU has failed, the job's own next call will say so.
            raise_if_the_jobs(error)
            return None
        if event is None:
            # Without some of its marks, the step's waits would pass for work.
            step.number = None
            return None
        return step, event, stream, now_ns

    def end(self, begun: Begun, kind: int) -> None:
        step, first, stream, before_ns = begun
        last = None
        if kind < ASYNC_OP and step is self.step:
            try:
                last = self._record(stream)
            except (IndexError, RuntimeError) as error:
                raise_if_the_jobs(error)
        if step is not self.step or (kind < ASYNC_OP and last is None):
            self._free.append(first)
            return
        if kind != INPUT:
            step.unwaited_ns = before_ns if kind == ASYNC_OP else 0
        self._pending.append((begun, kind, last, time.time_ns()))

    def _mark(self, kind: int) -> Begun | None:
        if begun := self.begin():
            self.end(begun, kind)
        return begun

    def _turn(self, timed: bool, number: int | None) -> None:
        if self.step:
            self._mark(_STEP_END)
            self.step = None
        if timed and self._device < 0:
            self._device = cuda.device_in_use()
        if timed and self._device >= 0:
            self.step = _Step(number)
            if begun := self._mark(_STEP_BEGIN):
                self._begun.put(begun)
            else:
                self.step = None

    @guarded("timing a step")
    def step_begins(self, number: int) -> None:
        self._knows_steps = True
        self._turn(number % EVERY == 0, number)
        self.untimed = 0 if self.step else _MANY

    def op_begins(self, device: int) -> Begun | None:
        if self.untimed > 0:
            self.untimed -= 1
            return None
        if not self._knows_steps:
            if self._calls in (0, _BURST):
                self._turn(self._calls == 0, None)
            self._calls += 1
            if self._calls > _BURST:
                self._calls, self.untimed = 0, (EVERY - 1) * _BURST - 1
        if self.step is None or device != self._device or tables().pg_coalesce_state:
            return None
        return self.begin()

    def wait_begins(self) -> Begun | None:
        """Marks the start of a wait, unless its thread works beside the training, as a checkpoint's does."""
        step = self.step
        return self.begin() if step and (step.thread == threading.get_ident() or is_in_backward()) else None

    def backward_ends(self, began_ns: int) -> None:
        """Marks the end of a backward pass that has issued ops, since DDP waits for those in C++."""
        if (step := self.step) and step.unwaited_ns >= began_ns:
            self._mark(_BACKWARD_END)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def read(self) -> None:
        """Takes the marks that the GPU has passed. Call it through `cuda.safely`."""
        pending = self._pending
        for count in range(len(pending)):
            (step, first, _, before_ns), kind, last, _ = pending[0]
            # This frees the GIL: for the job's sake, and because CUDA may block every call in a hang.
            if not count % _READ_AT_ONCE and cuda.runtime().cudaEventQuery(first.cuda_event):
                return
            if kind == _STEP_BEGIN:
                step.first_event, step.began_ns = first, max(before_ns, self._latest_ns)
            ended_ns = self._time_ns(step, last or first)
            reached_ns = self._time_ns(step, first) if last and ended_ns else ended_ns
            if not (ended_ns and reached_ns):
                return
            self._add(*pending.popleft(), reached_ns, max(reached_ns, ended_ns))

    def _add(self, begun: Begun, kind: int, last: Any, after_ns: int, reached_ns: int, ended_ns: int) -> None:
        step, first, _, before_ns = begun
        if kind != _STEP_BEGIN:
            step.leads_ns.append(before_ns - step.latest_ns)
        step.slow_by_ns = max(step.slow_by_ns, before_ns - reached_ns)
        step.latest_ns = self._latest_ns = ended_ns
        took_ns = ended_ns - reached_ns
        if kind in (OP, ASYNC_OP):
            step.op = before_ns, after_ns, reached_ns, took_ns if kind == OP else -1, took_ns
            self.ops.append(step.op)
        elif kind in (WAIT, _BACKWARD_END) and (op := step.op):
            step.op = *op[:4], op[4] + took_ns if kind == WAIT else max(0, ended_ns - op[2])
            self.ops.append(step.op)
        elif kind == INPUT:
            step.input_ns += took_ns
        elif kind == _STEP_END:
            self._free.append(step.first_event)
            if step.number is not None:
                slow_by_ns = max(step.slow_by_ns, step.behind_until_ns - step.began_ns)
                host_ns = sum(max(0, lead_ns - slow_by_ns) for lead_ns in step.leads_ns)
                self.steps.append((step.number, ended_ns - step.began_ns, step.input_ns, host_ns))
        if kind != _STEP_BEGIN:
            self._free.extend((first, last) if last else (first,))

    def _time_ns(self, step: _Step, event: Any) -> int:
        """Returns the time at which the GPU passed the event, or 0 if it has not yet."""
        failed = self._elapsed(ctypes.addressof(self._ms), step.first_event.cuda_event, event.cuda_event)
        return 0 if failed else step.began_ns + int(self._ms.value * 1e6)


@functools.cache
def of_process() -> TimedMarks | None:
    """Returns this process's timed marks.

    There are none with one connection to the GPU, where timed events are reported to spoil the overlap of ops
    and compute.
    """
    return None if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1" else TimedMarks()
