"""The agent's one event loop. Whatever can block runs on a thread and hands its result back here."""

import contextlib
import selectors
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._calls: deque[Callable[[], None]] = deque()
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self.watch(self._bell, self._answer_bell)

    def watch(self, source: socket.socket | int, on_readable: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def forget(self, source: socket.socket | int) -> None:
        with contextlib.suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def call_soon(self, call: Callable[[], None]) -> None:
        """From any thread."""
        self._calls.append(call)
        with contextlib.suppress(OSError):
            self._rope.send(b"!", socket.MSG_NOSIGNAL)

    def in_background(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        def run() -> None:
            result = work()
            self.call_soon(lambda: then(result))

        threading.Thread(target=run, name="fr-otel-errand", daemon=True).start()

    def turn(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(max(0.0, timeout_s)):
            # An earlier callback of this turn may have closed it.
            if self._selector.get_map().get(key.fd) is key:
                key.data()

    def _answer_bell(self) -> None:
        self._bell.recv(4096)
        try:
            while self._calls:
                self._calls.popleft()()
        finally:
            if self._calls:
                self.call_soon(lambda: None)  # One has raised, and the others still get their turn.

    def close(self) -> None:
        self._selector.close()
        self._bell.close()
        self._rope.close()
