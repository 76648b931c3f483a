"""Seeing a thread die of an exception, through the private function with which it calls the excepthook."""

import threading
from collections.abc import Callable
from typing import Any

_Invoke = Callable[[threading.Thread], None]


def before_excepthook(listener: _Invoke) -> None:
    """Calls `listener` on a thread that is dying, whichever hook the job has set or will set."""

    def with_listener(invoke: _Invoke) -> _Invoke:
        def invoke_excepthook(thread: threading.Thread) -> None:
            listener(thread)
            invoke(thread)

        return invoke_excepthook

    module: Any = threading
    make = module._make_invoke_excepthook
    module._make_invoke_excepthook = lambda: with_listener(make())
    for thread in module.enumerate():
        thread._invoke_excepthook = with_listener(thread._invoke_excepthook)
