"""Which line of the user's code issues an op, and where a thread is now.

The recorder has stacks of its own, but reading them holds the GIL and imports inductor. Walking the
issuing thread's frames costs a few microseconds.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from fr_otel.hook.guard import hide_own_frame, never_traced
from fr_otel.hook.recorders import c10d

WireFrame = tuple[str, str, int]

_MOST_SITES = 4096
_DEEPEST = 100
_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_SKIPPED, _LIBRARY, _USER = range(3)
# ProcessGroup's methods that issue an op, in any release.
_METHODS = (
    "allreduce allreduce_coalesced allgather _allgather_base all_gather_single allgather_coalesced "
    "allgather_into_tensor_coalesced all_gather_single_coalesced reduce_scatter _reduce_scatter_base "
    "reduce_scatter_single reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced alltoall "
    "alltoall_base all_to_all_single barrier broadcast gather scatter reduce send recv recv_anysource"
)


def _owner(file: str) -> int:
    torch_folder = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    if file.startswith((torch_folder, _OWN_FOLDER, "<frozen", "<eval_with_key")) or "/torchinductor_" in file:
        return _SKIPPED
    if "/site-packages/" in file or "/dist-packages/" in file:
        return _LIBRARY
    return _SKIPPED if file.startswith(os.path.dirname(os.__file__) + os.sep) else _USER


class Sites:
    """Numbers the call sites, so that an op costs one integer on the wire."""

    def __init__(self) -> None:
        self._owners: dict[str, int] = {}
        self._numbers: dict[tuple[str, int], int] = {}
        self._adding = threading.RLock()
        self.table: list[WireFrame] = []
        # The thread that last issued an op from the user's code.
        self.thread: int | None = None
        # (wall clock before, after, site) for each call of a wrapped method.
        self.calls: deque[tuple[int, int, int]] = deque(maxlen=20_000)

    def here(self) -> int | None:
        """The innermost frame of the user's own; failing that, of a library other than torch."""
        owners = self._owners
        frame: FrameType | None = sys._getframe(1)
        best = None
        while frame is not None:
            file = frame.f_code.co_filename
            owner = owners.get(file)
            if owner is None:
                owner = _owner(file)
                if len(owners) < _MOST_SITES:
                    owners[file] = owner
            if owner == _USER:
                best = frame
                break
            if owner == _LIBRARY and best is None:
                best = frame
            frame = frame.f_back
        if best is None:
            return None
        self.thread = threading.get_ident()
        key = (best.f_code.co_filename, best.f_lineno)
        number = self._numbers.get(key)
        if number is None and len(self.table) < _MOST_SITES:
            with self._adding:
                self.table.append((best.f_code.co_name, *key))
                number = self._numbers[key] = len(self.table) - 1
        return number


# Set while a session wants the wrapped methods to take notes.
watching: Sites | None = None
_wrapped = False


def watch_methods(sites: Sites) -> None:
    """Note the site of every op that Python code issues. The probe, where it runs, does that itself."""
    global watching, _wrapped
    watching = sites
    if not _wrapped:
        _wrapped = True
        group_type = c10d().ProcessGroup
        for name in _METHODS.split():
            if hasattr(group_type, name):
                setattr(group_type, name, _noting(name, getattr(group_type, name)))


def _noting(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        sites = watching
        site = sites.here() if sites else None
        before_ns = time.time_ns()
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if sites and site is not None:
                sites.calls.append((before_ns, time.time_ns(), site))

    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by its name.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__, method.__doc__ = name, original.__doc__
    return never_traced(method)


def _is_shown(frame: FrameType) -> bool:
    return not frame.f_code.co_filename.startswith(_OWN_FOLDER)


def stack_of(*threads: int | None) -> list[WireFrame]:
    """The stack, innermost first, of the first of these threads that is running Python code."""
    frames = sys._current_frames()
    # Our own frame in this dict would make a cycle, and keep the job's tensors alive until the next GC.
    frames.pop(threading.get_ident(), None)
    frame = next((frames[thread] for thread in threads if thread in frames), None)
    stack: list[WireFrame] = []
    while frame is not None and len(stack) < _DEEPEST:
        if _is_shown(frame):
            stack.append((frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return stack


def frames_of(traceback: TracebackType | None) -> list[WireFrame]:
    """An exception's frames, innermost first."""
    stack = []
    while traceback is not None:
        if _is_shown(traceback.tb_frame):
            code = traceback.tb_frame.f_code
            stack.append((code.co_name, code.co_filename, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return stack[::-1][:_DEEPEST]
