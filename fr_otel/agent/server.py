"""The agent's end of the connections to its ranks' hooks."""

import math
import os
import socket
from collections.abc import Callable

from fr_otel import wire
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.listener import Listener
from fr_otel.agent.loop import Loop
from fr_otel.agent.node import Node
from fr_otel.agent.ranks.hello import Hello, read_hello
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.host.processes import Process, forbids_ptrace

_READ_BYTES = 1 << 20


class Connection:
    def __init__(self, sock: socket.socket, process: Process | None) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.process = process
        self.decoder = wire.Decoder()
        self.tracker: RankTracker | None = None
        self._unsent = b""
        self._ptrace_is_settled = False
        self._last_op: int | None = None

    def receive(self) -> bytes:
        if self.tracker:
            return self.socket.recv(_READ_BYTES)
        data, descriptors, *_ = socket.recv_fds(self.socket, _READ_BYTES, 1)
        for descriptor in descriptors:
            self.take_last_op()
            self._last_op = descriptor
        return data

    def ask_for_ptrace(self) -> None:
        """Asks once, and only if the right is lacking after the rank's first op.

        A process has one such permission. MPI and UCX give it to everyone as they start, and need it to stay.
        """
        if not self._ptrace_is_settled and self.process and self.tracker and self.tracker.op_log.history:
            self._ptrace_is_settled = True
            if forbids_ptrace(self.process.pid):
                self.send({"type": "ptracer", "pid": os.getpid()})

    def take_last_op(self) -> bytes:
        descriptor, self._last_op = self._last_op, None
        if descriptor is None:
            return b""
        try:
            return os.pread(descriptor, wire.LAST_OP.size, 0)
        except OSError:
            return b""
        finally:
            os.close(descriptor)

    def send(self, message: wire.Message) -> None:
        """Sends a command without blocking.

        Commands are small and are repeated if they matter, so a rank that reads none misses some.
        """
        data = self._unsent or wire.encode(message)
        try:
            sent = self.socket.send(data, socket.MSG_NOSIGNAL)
        except OSError:
            return
        finishing, self._unsent = bool(self._unsent), data[sent:]
        if finishing and not self._unsent:
            self.send(message)


class Server:
    def __init__(self, loop: Loop, hosting: Hosting) -> None:
        self.node: Node | None = None
        self.closed = False
        self._loop = loop
        self._now = loop.outside.now
        self._hosting = hosting
        # On a crowded host one tick can last until the next is due, and the ranks must still be read.
        self._reads_until = 0.0

    def listen(self, listener: Listener) -> None:
        def take_arrivals() -> None:
            while listener.arrivals:
                self.add(*listener.arrivals.popleft())
            if self.node:
                self.node.ranks.take_deaths(self._now())

        listener.notify = lambda: self._loop.call_soon(take_arrivals)
        listener.notify()

    def add(self, sock: socket.socket, process: Process | None = None) -> None:
        connection = Connection(sock, process)
        self._loop.on_readable(sock, lambda: self._read(connection))

    def run(self, until: Callable[[], bool], timeout_s: float = math.inf) -> None:
        deadline = self._now() + timeout_s
        while not until() and (now := self._now()) < deadline:
            due_at = max(self.node.due_at, self._reads_until) if self.node else now + 0.25
            self._loop.turn(min(due_at, deadline) - now)
            if self.node and self._now() >= max(self.node.due_at, self._reads_until):
                self._tick()

    def _tick(self) -> None:
        if self.node:
            began_at = self._now()
            with self._loop.failures.guard("other"):
                self.node.tick(began_at)
            self._reads_until = self._now() + min(0.5, (self._now() - began_at) / 2)

    def _read(self, connection: Connection) -> None:
        try:
            data = connection.receive()
            frames = connection.decoder.feed(data)
        except BlockingIOError:
            return
        except OSError:
            data, frames = b"", []
        except wire.WireError as error:
            data, frames = b"", []
            self._loop.failures.add("receive", error)
        for message, blob in frames:
            with self._loop.failures.guard("receive"):
                self._dispatch(connection, message, blob)
        connection.ask_for_ptrace()
        if not data:
            self._loop.forget(connection.socket)
            connection.socket.close()
            self._disconnect(connection, connection.take_last_op())

    def _disconnect(self, connection: Connection, last_op: bytes) -> None:
        if self.node and connection.tracker:
            connection.tracker.disconnect(last_op)
            self.node.ranks.take_deaths(self._now())

    def _dispatch(self, connection: Connection, message: wire.Message, blob: bytes) -> None:
        if self.node and connection.tracker:
            self.node.receive(connection.tracker, message, blob)
        elif message["type"] == "hello":
            hello = read_hello(message)
            # A node that is ending closes its socket, and the rank then starts the next agent.
            if self.closed:
                connection.socket.shutdown(socket.SHUT_RDWR)
            else:
                connection.tracker = self._node_of(hello).join(hello, connection.send, connection.process)

    def _node_of(self, hello: Hello) -> Node:
        if self.node is None:
            self.node = Node(self._loop, self._hosting, hello, self._now())
        return self.node
