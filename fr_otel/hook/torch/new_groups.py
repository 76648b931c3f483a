"""Keeps dumps apart from the moments in which torch adds a group to its recorder.

That is when the group is made, and at its first op. A dump walks the recorder's tables of groups with no
lock, and crashes the rank if it meets a half-made entry.
"""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Neither side waits for longer. A call that takes more waits for its peers, and dumps must show that.
_PATIENCE_S = 0.3

_dumping = threading.Lock()
# By thread: when it began such a call.
_adding: dict[int, float] = {}


def adding_begins() -> None:
    locked = _dumping.acquire(timeout=_PATIENCE_S)
    try:
        _adding[threading.get_ident()] = time.monotonic()
    finally:
        if locked:
            _dumping.release()


def adding_ends() -> None:
    _adding.pop(threading.get_ident(), None)


def apart(dump: Callable[[], T]) -> T:
    with _dumping:
        while time.monotonic() < max(_adding.copy().values(), default=0.0) + _PATIENCE_S:
            time.sleep(0.002)
        return dump()


def after_fork() -> None:
    """Gives a forked child a new lock, since it lacks the thread that may have held the old one."""
    global _dumping
    _dumping = threading.Lock()
    _adding.clear()
