"""What may have taken a rank off its path: an exception in hand, a signal's handler, or a thread's death.

A handler that only sets a flag leaves no trace. The SystemExit that follows is shown with SIGTERM's handler.
"""

import contextlib
import functools
import signal
import sys
import threading
import time
from types import FunctionType, MethodType
from typing import Any

from fr_otel.hook import sites
from fr_otel.hook.torch.threads import before_excepthook
from fr_otel.wire import Message

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_NOTABLE = (Exception, SystemExit, KeyboardInterrupt)
# Ordinary control flow.
_HARMLESS = (StopIteration, StopAsyncIteration, ImportError)

# The latest thread that died of an exception.
dead_thread: Message | None = None
_follows_threads = False


def _described(error: BaseException) -> Message:
    # `str` would run the job's code, and could wait for a GPU.
    text = " ".join(part[:1000] for part in error.args[:3] if type(part) is str)
    name = type(error).__name__
    return {
        "exception": f"{name}: {text}" if text else name,
        "traceback": sites.frames_of(error.__traceback__),
    }


def _handler_of(number: signal.Signals) -> sites.WireFrame | None:
    """Where the job's own handler of the signal begins. None of the job's code runs for this."""
    handler: Any = signal.getsignal(number)
    handler = handler.func if type(handler) is functools.partial else handler
    handler = handler.__func__ if type(handler) is MethodType else handler
    handler = handler if type(handler) is FunctionType else vars(type(handler)).get("__call__")
    code = handler.__code__ if type(handler) is FunctionType else None
    return code and (code.co_name, code.co_filename, code.co_firstlineno)


def of(thread: int) -> Message | None:
    """What an `except` or `finally` block of that thread has in hand, and the signal that it handles."""
    found = sys._current_exceptions().get(thread)
    # A triple before Python 3.12.
    error = found[1] if isinstance(found, tuple) else found
    held = _described(error) if isinstance(error, _NOTABLE) and not isinstance(error, _HARMLESS) else {}
    stack = sites.stack_of(thread)
    places = {frame[:2] for frame in (*stack, *held.get("traceback", ()))}
    handlers = {number: handler for number in _SIGNALS if (handler := _handler_of(number))}
    for number, handler in handlers.items():
        if handler[:2] in places and handler[0] != "<lambda>":
            # One function may handle several, and its argument cannot be read safely from here.
            same = [other.name for other in handlers if handlers[other] == handlers[number]]
            return {"traceback": stack, **held, "signal": " or ".join(same[:2])}
    if held and isinstance(error, SystemExit) and signal.SIGTERM in handlers:
        # A handler that only sets a flag leaves no trace once it has returned.
        held["exit_handler"] = [handlers[signal.SIGTERM]]
    return held or None


def follow_threads() -> None:
    """Notes the exception of each thread that dies. `threading.excepthook` stays the job's own."""
    global _follows_threads
    if not _follows_threads:
        _follows_threads = True
        before_excepthook(_note_death)


def _note_death(thread: threading.Thread) -> None:
    global dead_thread
    with contextlib.suppress(Exception):
        if isinstance(error := sys.exc_info()[1], Exception):
            dead_thread = {"name": thread.name, "at": time.monotonic(), **_described(error)}
