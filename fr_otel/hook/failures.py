"""Failed ops from torch 2.16 on, where the recorder shows one as open for good. `wait()` raises its error."""

import functools
import time
from collections import deque
from typing import Any

from fr_otel.hook import sites
from fr_otel.hook.guard import guarded, hide_own_frame, never_traced
from fr_otel.hook.recorders import c10d

# By the wall clock: before and after the call that issued the op, and its failure. Then the error.
rows: deque[tuple[int, int, int, str]] = deque(maxlen=1024)


@guarded("noting a failed op")
def _note(work: Any, error: BaseException) -> None:
    issued = list(sites.watching.issued) if sites.watching else []
    call = next((call for call in reversed(issued) if call[0] == id(work)), None)
    # A wait can time out while its op goes on.
    if call and work.is_completed():
        rows.append((call[1], call[2], time.time_ns(), f"{type(error).__name__}: {str(error)[:400]}"))


@functools.cache
def follow() -> None:
    original = c10d().Work.wait

    # pybind11 looks for Python overrides on subclasses, and knows a call from within one by this name.
    @never_traced
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            _note(self, error)
            hide_own_frame(error)
            raise

    wait.__doc__ = original.__doc__
    c10d().Work.wait = wait
