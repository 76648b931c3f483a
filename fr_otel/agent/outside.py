"""The agent's one way to the clock and the host, so that a simulation or a recording can stand in for them.

Whatever bears on a verdict comes in through here, as a hook's message, or from the board.
"""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Outside:
    """The real clock and host. Any thread may call it."""

    def now(self) -> float:
        """The monotonic clock, which the agent shares with its ranks."""
        return time.monotonic()

    def now_ns(self) -> int:
        """The wall clock."""
        return time.time_ns()

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a function that reads the host or acts on it. Use `Loop.in_background` if it can block.

        A stand-in knows the function by its name, so it is no lambda. Its arguments and its result are plain
        data: numbers, text, bytes, containers, enums, dataclasses and named tuples.
        """
        return function(*args, **kwargs)


REAL = Outside()
