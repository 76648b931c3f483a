"""Which line of the user's code issues an op, and where a thread is now.

The recorder has stacks of its own, but reading them holds the GIL and imports inductor. Walking the
issuing thread's frames costs a few microseconds.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from fr_otel.hook.guard import hide_own_frame, never_compiled, never_traced
from fr_otel.hook.recorders import c10d
from fr_otel.wire import CALL, NO_BACKWARD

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
        # (wall clock, site) where a backward pass begins, and with NO_BACKWARD where it ends.
        self.backwards: deque[tuple[int, int]] = deque(maxlen=20_000)
        # A packed CALL for each call of a wrapped method.
        self.calls: deque[bytes] = deque(maxlen=20_000)
        # The latest of those calls, as (id of the Work, before, after).
        self.issued: deque[tuple[int, int, int]] = deque(maxlen=256)
        # The names of the groups on which a wrapped method has sent or received.
        self.p2p_groups: set[str] = set()

    def here(self, own_frames: int = 1) -> int | None:
        """The innermost frame of the user's own; failing that, of a library other than torch.

        The innermost `own_frames` callers are the hook's, and are skipped unseen, which is quicker.
        """
        try:
            frame = self._innermost(sys._getframe(own_frames + 1))
        except ValueError:
            return None  # A thread of torch's, with no other frames.
        if frame is None:
            return None
        self.thread = threading.get_ident()
        key = (frame.f_code.co_filename, frame.f_lineno)
        number = self._numbers.get(key)
        if number is None and len(self.table) < _MOST_SITES:
            with self._adding:
                self.table.append((frame.f_code.co_name, *key))
                number = self._numbers[key] = len(self.table) - 1
        return number

    def _innermost(self, frame: FrameType | None) -> FrameType | None:
        owners = self._owners
        best = None
        while frame is not None:
            file = frame.f_code.co_filename
            owner = owners.get(file)
            if owner is None:
                owner = _owner(file)
                if len(owners) < _MOST_SITES:
                    owners[file] = owner
            if owner == _USER:
                return frame
            if owner == _LIBRARY and best is None:
                best = frame
            frame = frame.f_back
        return best


# Set while a session wants the wrapped methods to take notes.
watching: Sites | None = None
_wrapped: set[str] = set()


def watch(sites: Sites, methods: bool) -> None:
    """Note backward passes and, with `methods`, each op that Python issues, as the probe does itself."""
    global watching
    watching = sites
    autograd: Any = sys.modules["torch.autograd"]
    if "backward" not in _wrapped and hasattr(autograd, "_engine_run_backward"):
        _wrapped.add("backward")
        autograd._engine_run_backward = _noting_backward(autograd._engine_run_backward)
    if methods and "methods" not in _wrapped:
        _wrapped.add("methods")
        group_type = c10d().ProcessGroup
        for name in _METHODS.split():
            if hasattr(group_type, name):
                setattr(group_type, name, _noting(name, getattr(group_type, name)))


def _noting(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    is_p2p = name.startswith(("send", "recv"))

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        sites = watching
        if sites and is_p2p and len(sites.p2p_groups) < _MOST_SITES:
            # A group that was made without torch's tables has no name.
            with contextlib.suppress(RuntimeError):
                sites.p2p_groups.add(self.group_name)
        site = sites.here() if sites else None
        before_ns, work = time.time_ns(), None
        try:
            work = original(self, *args, **kwargs)
            return work
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if sites:
                after_ns = time.time_ns()
                sites.issued.append((id(work), before_ns, after_ns))
                if site is not None:
                    sites.calls.append(CALL.pack(before_ns, after_ns, site))

    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by its name.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__, method.__doc__ = name, original.__doc__
    return never_traced(method)


@never_compiled
def _note_backward(begins: bool) -> None:
    if sites := watching:
        site = sites.here() if begins else NO_BACKWARD
        sites.backwards.append((time.time_ns(), -1 if site is None else site))


def _noting_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    """DDP issues its ops from C++, and a GPU's backward runs on a thread with none of the user's frames."""
    running: list[None] = []

    @functools.wraps(original)
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        # Activation checkpointing runs one pass inside another, and the outer one is the user's.
        if not running:
            _note_backward(True)
        running.append(None)
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            running.pop()
            if not running:
                _note_backward(False)

    return never_compiled(run_backward, callees=False)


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
