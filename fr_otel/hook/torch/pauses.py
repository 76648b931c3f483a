"""When the training thread waits for a DataLoader, and when Python collects garbage."""

import contextlib
import functools
import gc
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from fr_otel.hook.guard import hide_own_frame
from fr_otel.hook.torch.dynamo import never_compiled
from fr_otel.hook.torch.timed_marks import INPUT, TimedMarks
from fr_otel.wire import PAUSE_DRY, PAUSE_GC, PAUSE_LOADING

_LEAST_NS = 200_000

# When each began by the wall clock, how long it took, and what for.
rows: deque[tuple[int, int, int]] = deque(maxlen=20_000)
timed_marks: TimedMarks | None = None

# The thread that trains, while it is followed. Another one that fetches batches works ahead of it.
_thread: int | None = None
# When collections began, and negated, when they ended.
_stamps: deque[int] = deque(maxlen=20_000)
_began_ns = 0


def _stamping(times: Iterator[int]) -> property:
    return property(functools.partial(next, map(_stamps.append, times)))


class _Phases:
    start = _stamping(iter(time.time_ns, None))
    stop = _stamping(map(operator.neg, iter(time.time_ns, None)))


# The collector calls this with "start" or "stop". It runs no Python code, since a signal handler could run
# there too, and what that raises, such as KeyboardInterrupt, would be lost.
_on_collection = functools.partial(getattr, _Phases())


def follow() -> None:
    global _thread
    _thread = threading.get_ident()
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)
    _wrap_loaders()


def stop_following() -> None:
    global _thread, timed_marks
    _thread = timed_marks = None
    with contextlib.suppress(ValueError):
        gc.callbacks.remove(_on_collection)


def gather() -> None:
    """Turns the garbage collector's stamps into rows. It runs on the hook's thread."""
    global _began_ns
    for _ in range(len(_stamps)):
        stamp = _stamps.popleft()
        if _began_ns and -stamp - _began_ns >= _LEAST_NS:
            rows.append((_began_ns, -stamp - _began_ns, PAUSE_GC))
        _began_ns = max(stamp, 0)


def _has_run_dry(iterator: Any) -> bool:
    """Whether a DataLoader's workers have no further batch ready, in the midst of an epoch."""
    with contextlib.suppress(Exception):
        if iterator._num_workers and iterator._num_yielded > 2 and iterator._tasks_outstanding:
            fetched = iterator._send_idx - iterator._rcvd_idx - iterator._tasks_outstanding
            return not (fetched or iterator._data_queue.qsize())
    return False


@functools.cache
def _wrap_loaders() -> None:
    iterator = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    original = iterator.__next__
    # A loader may draw on another.
    running: list[None] = []

    @functools.wraps(original)
    def next_batch(self: Any) -> Any:
        followed = _thread == threading.get_ident() and not running
        marks, began_ns = timed_marks, time.time_ns()
        begun = marks.begin() if marks and followed else None
        try:
            if followed:
                running.append(None)
            return original(self)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if followed:
                running.clear()
                took_ns, dry = time.time_ns() - began_ns, _has_run_dry(self)
                if dry or took_ns >= _LEAST_NS:
                    rows.append((began_ns, took_ns, PAUSE_DRY if dry else PAUSE_LOADING))
            if marks and begun:
                marks.end(begun, INPUT)

    iterator.__next__ = never_compiled(next_batch, callees=False)
