"""The agent's one event loop. Whatever can block runs on a thread and hands its result back here."""

import contextlib
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from fr_otel.agent.failures import Failures
from fr_otel.agent.outside import REAL, Outside

T = TypeVar("T")

# A thread that only sleeps is never this late on a crowded host, unless its process has been suspended.
_SUSPENDED_S = 3.0


class Loop:
    def __init__(self, failures: Failures, outside: Outside = REAL) -> None:
        self.outside = outside
        self.failures = failures
        self._selector = selectors.DefaultSelector()
        self._calls: deque[Callable[[], None]] = deque()
        self._wake_socket, self._wake_peer = socket.socketpair()
        self._wake_peer.setblocking(False)
        self.on_readable(self._wake_socket, self._run_calls)
        self._closed = threading.Event()
        # When the thread below last woke, and the start and the end of each sleep that was far too long.
        self._woke_at = time.monotonic()
        self._suspensions: deque[tuple[float, float]] = deque(maxlen=16)
        threading.Thread(target=self._watch_the_clock, name="fr-otel-clock", daemon=True).start()

    def _watch_the_clock(self) -> None:
        while not self._closed.wait(0.5):
            now = time.monotonic()
            if now - self._woke_at >= _SUSPENDED_S:
                self._suspensions.append((self._woke_at, now))
            self._woke_at = now

    def suspensions(self, since: float, now: float) -> list[tuple[float, float]]:
        """Returns the times for which this process was suspended. A late tick may only mean a busy host."""
        sleeps = [(self._woke_at, now), *list(self._suspensions)]
        clipped = ((max(start, since), min(end, now)) for start, end in sleeps)
        return sorted({(start, end) for start, end in clipped if end - start >= _SUSPENDED_S})

    def on_readable(self, source: socket.socket | int, call: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, call)

    def forget(self, source: socket.socket | int) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def call_soon(self, call: Callable[[], None]) -> None:
        """Has the loop's thread make the call. Any thread may ask."""
        self._calls.append(call)
        with contextlib.suppress(OSError):
            self._wake_peer.send(b"!", socket.MSG_NOSIGNAL)

    def in_background(self, work: Callable[[], T], then: Callable[[T | None], None]) -> None:
        """Does the work on a thread, and gives `then` its result on the loop's, or None if it has raised."""

        def run() -> None:
            result = None
            with self.failures.guard("other"):
                result = work()
            self.call_soon(lambda: then(result))

        threading.Thread(target=run, name="fr-otel-work", daemon=True).start()

    def turn(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(max(0.0, timeout_s)):
            # An earlier callback of this turn may have closed it.
            if self._selector.get_map().get(key.fd) is key:
                with self.failures.guard("other"):
                    key.data()

    def _run_calls(self) -> None:
        self._wake_socket.recv(4096)
        while self._calls:
            with self.failures.guard("other"):
                self._calls.popleft()()

    def close(self) -> None:
        self._closed.set()
        self._selector.close()
        self._wake_socket.close()
        self._wake_peer.close()
