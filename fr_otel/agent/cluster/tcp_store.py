"""A client for torch's TCPStore that needs no torch. The protocol is private; the test matrix checks it.

It never sends GET or ADD. The server throws on a missing key in the one, and on text in the other.
"""

import socket
import struct
from collections import deque
from collections.abc import Sequence

MOST_VALUE_BYTES = 4 << 20

_VALIDATE, _SET, _COMPARE_SET, _DELETE_KEY, _APPEND = b"\0", b"\1", b"\2", b"\10", b"\11"
_MAGIC = struct.pack("<I", 0x3C85F7CE)
_LENGTH = struct.Struct("<Q")
# COMPARE_SET answers with the key's value, or for a missing key with the value that was expected.
_MISSING = b"?"
# The older server blocks while a client's socket is full, so few answers are asked for at a time.
_BATCH = 64
# The kernel accepts a connection at once, however busy the store is. A node that waits here posts nothing.
_CONNECT_S = 1.5


def _string(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _key(key: str) -> bytes:
    return _string(f"/{key}".encode())


class TcpStore:
    """One connection. Calls raise OSError, or ValueError if the answer is not a TCPStore's.

    It outlasts a timeout, since new connections are what costs the store most. Calls then fail at once, until
    `is_silent` has found that the store answers again.
    """

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._socket = socket.create_connection((host, port), _CONNECT_S)
        self._timeout_s = timeout_s
        self._unsent, self._unread = bytearray(), bytearray()
        # For each answer that is still to come, whether it is a string and not only a number.
        self._owed: deque[bool] = deque()
        try:
            here, there = self._socket.getsockname(), self._socket.getpeername()
            # With nobody listening, a socket can connect to itself, and would keep the store off its port.
            if here == there:
                raise ConnectionRefusedError("nothing listens there")
            self.is_on_this_host: bool = here[0] == there[0]
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._ask(_VALIDATE + _MAGIC)
        except OSError:
            self.close()
            raise

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values = []
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            request = b"".join(_COMPARE_SET + _key(key) + 2 * _string(_MISSING) for key in batch)
            values += self._ask(request, [True] * len(batch))
        return [None if value == _MISSING else value for value in values]

    def set(self, key: str, value: bytes) -> None:
        self._ask(_SET + _key(key) + _string(value))

    def first(self, key: str, value: bytes) -> bytes:
        """Sets the key unless it has a value, and returns the value that it has then."""
        return self._ask(_COMPARE_SET + _key(key) + _string(b"") + _string(value), [True])[0]

    def append(self, key: str, value: bytes) -> None:
        self._ask(_APPEND + _key(key) + _string(value))

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            self._ask(b"".join(_DELETE_KEY + _key(key) for key in batch), [False] * len(batch))

    def is_silent(self) -> bool:
        """Whether a call that timed out is still unanswered. It does not wait."""
        try:
            self._finish(0.0)
        except BlockingIOError:
            return True
        return False

    def close(self) -> None:
        self._socket.close()

    def _ask(self, request: bytes, answers: Sequence[bool] = ()) -> list[bytes]:
        if self._unsent or self._owed:
            raise TimeoutError("timed out")
        self._unsent += request
        self._owed += answers
        return self._finish(self._timeout_s)

    def _finish(self, timeout_s: float) -> list[bytes]:
        self._socket.settimeout(timeout_s)
        while self._unsent:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        answers = []
        while self._owed:
            self._receive(_LENGTH.size)
            size = _LENGTH.unpack_from(self._unread)[0] if self._owed[0] else 0
            if size > MOST_VALUE_BYTES:
                raise ValueError(f"it answers with more than {MOST_VALUE_BYTES >> 20} MiB")
            self._receive(end := _LENGTH.size + size)
            answers.append(bytes(self._unread[_LENGTH.size : end]))
            del self._unread[:end]
            self._owed.popleft()
        return answers

    def _receive(self, size: int) -> None:
        while len(self._unread) < size:
            if not (data := self._socket.recv(1 << 16)):
                raise ConnectionResetError("it closed the connection")
            self._unread += data
