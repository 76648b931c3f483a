"""Calls that may never return, as a call into a broken driver may not."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Background(Generic[T]):
    """Runs one piece of work at a time on a daemon thread, and holds what the latest has yielded.

    Work that hangs costs one thread, however often it is asked for, and does not hold up the exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle = threading.Lock()
        self._found: list[T] = []

    def start(self, work: Callable[[], Iterable[T] | None], deadline: float) -> bool:
        """Starts the work.

        Returns False if the work before it is still running at `deadline`, a time of the monotonic clock.
        """
        if not self._idle.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return False
        self._found = []
        threading.Thread(target=self._run, args=(work,), name=f"fr-otel-{self._name}", daemon=True).start()
        return True

    def result(self, deadline: float) -> tuple[T, ...]:
        """Returns all that the latest work yields, or as much as it has yielded by `deadline`."""
        found = self._found
        if self._idle.acquire(timeout=max(deadline - time.monotonic(), 0)):
            self._idle.release()
        return tuple(found)

    def _run(self, work: Callable[[], Iterable[T] | None]) -> None:
        try:
            for item in work() or ():
                self._found.append(item)
        except Exception:
            _log.debug("could not read %s", self._name, exc_info=True)
        finally:
            self._idle.release()
