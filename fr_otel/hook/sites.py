"""Which line of the user's code issues an op, and where a thread is now.

The recorder has stacks of its own, but reading them holds the GIL and imports inductor. Walking the
issuing thread's frames costs a few microseconds.
"""

import os
import sys
import threading
from collections import deque
from types import FrameType, TracebackType

from fr_otel.phases import PHASE_OF, phase_of

WireFrame = tuple[str, str, int]

_MOST_SITES = 4096
_DEEPEST = 100
_OWN_FOLDER = os.path.dirname(__file__) + os.sep
_SKIPPED, _LIBRARY, _USER = range(3)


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
        # By file, function's first line, and instruction. A frame works its line out anew each time.
        self._numbers: dict[tuple[object, ...], int] = {}
        self._adding = threading.RLock()
        # Each with its phase.
        self.table: list[tuple[str, str, int, str]] = []
        # The thread that last issued an op from the user's code.
        self.thread: int | None = None
        # Some of the threads that have ever done so.
        self.threads: set[int] = set()
        # (wall clock, site) where a backward pass begins, and with NO_BACKWARD where it ends.
        self.backwards: deque[tuple[int, int]] = deque(maxlen=20_000)

    def here(self, own_frames: int = 1) -> int | None:
        """The innermost frame of the user's own; failing that, of a library other than torch.

        The innermost `own_frames` callers are the hook's, and are skipped unseen, which is quicker.
        """
        try:
            frame: FrameType | None = sys._getframe(own_frames + 1)
        except ValueError:
            return None  # A thread of torch's, with no other frames.
        owners, best = self._owners, None
        # Under a framework one line of the user's issues all ops, and only these tell them apart.
        named: tuple[str, ...] = ()
        while frame is not None:
            code = frame.f_code
            owner = owners.get(code.co_filename)
            if owner is None:
                owner = _owner(code.co_filename)
                if len(owners) < _MOST_SITES:
                    owners[code.co_filename] = owner
            if code.co_name in PHASE_OF:
                named += (code.co_name,)
            if owner == _USER:
                break
            if owner == _LIBRARY and best is None:
                best = frame
            frame = frame.f_back
        else:
            if best is None:
                return None
            frame, code = best, best.f_code
        self.thread = threading.get_ident()
        key = code.co_filename, code.co_firstlineno, frame.f_lasti, named
        number = self._numbers.get(key)
        if number is None and len(self.table) < _MOST_SITES:
            with self._adding:
                self.threads = {*self.threads, threading.get_ident()}
                self.table.append((code.co_name, code.co_filename, frame.f_lineno, phase_of(named)))
                number = self._numbers[key] = len(self.table) - 1
        return number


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
    """Returns an exception's frames, innermost first."""
    stack = []
    while traceback is not None:
        if _is_shown(traceback.tb_frame):
            code = traceback.tb_frame.f_code
            stack.append((code.co_name, code.co_filename, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return stack[::-1][:_DEEPEST]
