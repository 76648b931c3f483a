"""Runs a function on the main thread, between two of its Python instructions, as a signal handler would run.

Nothing is installed beforehand, so a job that is never asked pays nothing.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from fr_otel.hook.torch.dynamo import never_compiled
from fr_otel.hook.torch.state import is_in_backward

_RETRY_S = 0.003
_OWN_FOLDER = os.path.dirname(__file__) + os.sep
# Code that starts or stops a profiler, compiles, or captures a graph.
_DELICATE = tuple(
    f"/torch/{part}"
    for part in (
        "profiler/",
        "autograd/profiler",
        "_dynamo/convert_frame",
        "_inductor/cudagraph",
        "cuda/graphs",
    )
)


def _is_between_ops(frame: FrameType | None) -> bool:
    """Whether the main thread is at a place where the profiler may start or stop.

    A backward pass has its own copy of torch's thread-local state, which it drops at its end.
    """
    torch = sys.modules["torch"]
    if is_in_backward():
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    while frame is not None:
        if any(part in frame.f_code.co_filename for part in _DELICATE):
            return False
        frame = frame.f_back
    return True


def _is_ours(error: Exception) -> bool:
    """What one of the job's signal handlers raises meanwhile has a frame of the job's."""
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    return bool(traceback and traceback.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER))


class _Task:
    def __init__(self, task: Callable[[], None]) -> None:
        self.task = task
        self.error: Exception | None = None
        self.done = threading.Event()


class _Caller:
    """The interpreter calls PyObject_IsTrue on it. A ctypes callback would lose a KeyboardInterrupt."""

    def __init__(self) -> None:
        self.errands: list[_Task] = []
        self.queued = False

    @never_compiled
    def __bool__(self) -> bool:
        self.queued = False
        if not self.errands or not _is_between_ops(sys._getframe().f_back):
            return False
        try:
            errand = self.errands.pop()
        except IndexError:
            return False
        try:
            errand.task()
        except Exception as error:
            if not _is_ours(error):
                raise
            # Its traceback would keep the job's frames, and their tensors, alive.
            errand.error = error.with_traceback(None)
        finally:
            errand.done.set()
        return False


_caller = _Caller()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_caller))
os.register_at_fork(after_in_child=_caller.errands.clear)


def run(task: Callable[[], None], give_up: Callable[[], bool]) -> bool:
    """Whether the task ran. It should call only native code. For one thread at a time."""
    errand = _Task(task)
    _caller.errands.append(errand)
    while _caller.errands:
        if give_up():
            try:
                _caller.errands.pop()
                return False
            except IndexError:
                break
        if not _caller.queued:
            _caller.queued = True
            if ctypes.pythonapi.Py_AddPendingCall(
                ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_caller)
            ):
                _caller.queued = False
        time.sleep(_RETRY_S)
    errand.done.wait()
    if errand.error:
        raise errand.error
    return True
