"""The thread that accepts connections and sees their processes die.

It runs while the rest of the agent is still being imported, and while that is busy, because an exit status
can be read only for a moment and the order of two deaths decides who is blamed.
"""

import contextlib
import select
import socket
import threading
from collections import deque
from collections.abc import Callable

from fr_otel import runtime
from fr_otel.host.processes import Process

# For processes that have no descriptor to wait on.
_POLL_MS = 20


class Listener:
    def __init__(self, listener: socket.socket) -> None:
        self.arrivals: deque[tuple[socket.socket, Process]] = deque()
        # Called on this thread, after an arrival or a death.
        self.notify: Callable[[], None] = lambda: None
        self._listener = listener
        self._closing = False
        self._closed = threading.Event()
        self._living: list[Process] = []
        listener.setblocking(False)
        threading.Thread(target=self._run, name="fr-otel-listener", daemon=True).start()

    @property
    def all_gone(self) -> bool:
        return not self._living

    def stop_accepting(self) -> None:
        self._closing = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._closed.wait(1)

    def _run(self) -> None:
        while True:
            poll = select.poll()
            if not self._closed.is_set():
                poll.register(self._listener, select.POLLIN)
            for process in self._living:
                if process.descriptor is not None:
                    poll.register(process.descriptor, select.POLLIN)
            ready = dict(poll.poll(_POLL_MS if any(p.descriptor is None for p in self._living) else None))
            dead = [p for p in self._living if (p.gone if p.descriptor is None else p.descriptor in ready)]
            for process in dead:
                process.note_death()
                self._living.remove(process)
            if self._closing:
                self._listener.close()
                self._closed.set()
            else:
                self._accept()
            if dead or self.arrivals:
                self.notify()

    def _accept(self) -> None:
        """Accepts all waiting ranks at once, since a short job may have ended already."""
        arrived = []
        with contextlib.suppress(OSError):
            while connection := self._listener.accept()[0]:
                pid = runtime.pid_of_peer(connection)
                if pid is None:
                    connection.close()
                else:
                    arrived.append((connection, Process(pid)))
        self._living += (process for _, process in arrived)
        self.arrivals.extend(arrived)
