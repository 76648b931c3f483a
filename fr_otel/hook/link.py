"""The hook's end of the connection. Nothing here blocks, whatever the agent does."""

import contextlib
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable

from fr_otel import wire

Connector = Callable[[], socket.socket | None]


def _peer_of(connection: socket.socket | None) -> str | None:
    with contextlib.suppress(OSError):
        return connection.getpeername() if connection else None
    return None


class Link:
    def __init__(self) -> None:
        # The connection to an agent that may be given up, and what to tell that agent if so.
        self._former: tuple[socket.socket, wire.Message] | None = None
        self._socket: socket.socket | None = None
        self._decoder = wire.Decoder()
        self._outbox: deque[memoryview] = deque()
        self._wake_socket, self._wake_peer = socket.socketpair()
        self._wake_peer.setblocking(False)

    @property
    def connected(self) -> bool:
        return self._socket is not None

    @property
    def backed_up(self) -> bool:
        """The agent has not taken what it was sent. The caller sends no more, which bounds the outbox."""
        return bool(self._outbox)

    @property
    def agent(self) -> str | None:
        """The path of the agent's socket."""
        return _peer_of(self._socket)

    def set_aside(self, bye: wire.Message | None) -> None:
        """Gives the connection up. The agent is told `bye` unless the next connection leads to it again."""
        if bye and self._socket and not self._outbox:
            self._former, self._socket = (self._socket, bye), None
        self.disconnect()

    def take(self, connection: socket.socket | None) -> None:
        self._socket, self._decoder = connection, wire.Decoder()
        former, self._former = self._former, None
        if former:
            with former[0] as old, contextlib.suppress(OSError):
                if _peer_of(old) != _peer_of(connection):
                    old.send(wire.encode(former[1]), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def attach(self, descriptor: int) -> None:
        """Sends a descriptor. Call it only on a new connection, whose empty buffer takes the frame whole."""
        if self._socket is not None:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
            flags = socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT
            with contextlib.suppress(OSError):
                self._socket.sendmsg([wire.encode({"type": "attach"})], [rights], flags)

    def send(self, message: wire.Message, blob: bytes = b"") -> None:
        if self._socket is not None:
            self._outbox.append(memoryview(wire.encode(message, blob)))
            self._flush()

    def _flush(self) -> None:
        while self._outbox and self._socket is not None:
            try:
                sent = self._socket.send(self._outbox[0], socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:
                self.disconnect()
                return
            self._outbox[0] = self._outbox[0][sent:]
            if not self._outbox[0]:
                self._outbox.popleft()

    def wake(self) -> None:
        """Ends the current `wait`. Any thread may call it."""
        with contextlib.suppress(OSError):
            self._wake_peer.send(b"!", socket.MSG_NOSIGNAL)

    def wait(self, timeout_s: float) -> list[wire.Message]:
        """Sleeps until something can be done, and returns what the agent said."""
        poll = select.poll()
        poll.register(self._wake_socket, select.POLLIN)
        if self._socket is not None:
            poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._outbox else 0))
        messages: list[wire.Message] = []
        for fd, events in poll.poll(max(0.0, timeout_s) * 1000):
            if fd == self._wake_socket.fileno():
                os.read(fd, 4096)
            elif events == select.POLLOUT:
                self._flush()
            elif self._socket is not None:
                try:
                    data = self._socket.recv(65536, socket.MSG_DONTWAIT)
                except OSError:
                    data = b""
                messages += [message for message, _ in self._decoder.feed(data)]
                if not data:
                    self.disconnect()
        return messages

    def disconnect(self) -> None:
        connection, self._socket = self._socket, None
        self._outbox.clear()
        if connection is not None:
            connection.close()

    def close(self) -> None:
        self.disconnect()
        if self._former:
            self._former[0].close()
        self._wake_socket.close()
        self._wake_peer.close()
