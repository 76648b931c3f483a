"""What only the rank itself can see of a wait: its other threads, and an exception in hand."""

import dis
import re
import sys
import threading
import time
from itertools import islice
from types import FrameType

from fr_otel.hook import in_hand, sites
from fr_otel.wire import Message

_MOST_THREADS = 3
_LOOKS = 4
_MOST_SEARCHED = 16
_LIBRARY = re.compile(r"/(fr_otel|site-packages|dist-packages|lib/python3[.\dt]*)/|^<")
_C10D = "distributed_c10d.py"
# A thread that is seen at one of these is running Python code, and is not blocked in a call.
_RUNNING = frozenset(code for name, code in dis.opmap.items() if "JUMP" in name or name == "RESUME")

NOTHING: Message = {"handling": None, "position": 0, "helpers": []}


def _issues_an_op(frame: FrameType | None) -> bool:
    for _ in range(4):
        if frame and frame.f_code.co_filename.endswith(_C10D):
            return True
        frame = frame and frame.f_back
    return False


def _frames() -> dict[int, FrameType]:
    frames = sys._current_frames()
    # Our own frame in this dict would make a cycle, and keep the job's tensors alive until the next GC.
    frames.pop(threading.get_ident(), None)
    return frames


def _instruction(thread: int) -> int:
    """Returns the thread's bytecode offset, or -1 where it runs Python code and so is not blocked."""
    top = _frames().get(thread)
    if top is None or top.f_lasti < 0:
        return 0
    return -1 if top.f_code.co_code[top.f_lasti] in _RUNNING else top.f_lasti


def _helpers(training: int) -> list[list[sites.WireFrame]]:
    """Returns the stacks of the newest other threads that are in the user's code, as a request's is."""
    others = [thread.ident for thread in threading.enumerate() if thread.ident != training]
    stacks = map(sites.stack_of, reversed(others[-_MOST_SEARCHED:]))
    found = (stack for stack in stacks if any(not _LIBRARY.search(frame[1]) for frame in stack))
    return list(islice(found, _MOST_THREADS))


def look(training: int, tick: int) -> Message:
    """Reports the exception in hand, and a `position` that changes whenever the training thread moves."""
    seen = set()
    for _ in range(_LOOKS):
        seen.add(_instruction(training))
        time.sleep(0.0002)
    return {
        "handling": in_hand.of(training),
        "helpers": _helpers(training),
        "position": -tick if -1 in seen or len(seen) > 1 else seen.pop(),
    }


def other_threads(training: int) -> list[tuple[str, list[sites.WireFrame]]]:
    """Returns the stacks of the main thread and of others that are in an op, such as a checkpoint's."""
    frames = _frames()
    main = threading.main_thread()
    others = [
        thread
        for thread in threading.enumerate()
        if thread.ident != training and (thread is main or _issues_an_op(frames.get(thread.ident or 0)))
    ]
    return [(thread.name, sites.stack_of(thread.ident)) for thread in others[:_MOST_THREADS]]
