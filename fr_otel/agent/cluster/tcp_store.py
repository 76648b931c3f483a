"""A client for torch's TCPStore that needs no torch. The protocol is private; the test matrix checks it.

It never sends GET or ADD. The server throws on a missing key in the one, and on text in the other.
"""

import socket
import struct
from collections.abc import Sequence

MOST_VALUE_BYTES = 4 << 20

_VALIDATE, _SET, _COMPARE_SET, _DELETE_KEY, _APPEND = b"\0", b"\1", b"\2", b"\10", b"\11"
_MAGIC = struct.pack("<I", 0x3C85F7CE)
_LENGTH = struct.Struct("<Q")
# COMPARE_SET answers with the key's value, or for a missing key with the value that was expected.
_MISSING = b"?"
# The older server blocks while a client's socket is full, so few answers are asked for at a time.
_BATCH = 64


def _string(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def _key(key: str) -> bytes:
    return _string(f"/{key}".encode())


class TcpStore:
    """One connection. Calls raise OSError, or ValueError if the answer is not a TCPStore's."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._socket = socket.create_connection((host, port), timeout_s)
        self._answers = self._socket.makefile("rb")
        try:
            here, there = self._socket.getsockname(), self._socket.getpeername()
            # With nobody listening, a socket can connect to itself, and would keep the store off its port.
            if here == there:
                raise ConnectionRefusedError("nothing listens there")
            self.is_on_this_host: bool = here[0] == there[0]
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._send(_VALIDATE + _MAGIC)
        except OSError:
            self.close()
            raise

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        values = []
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            self._send(b"".join(_COMPARE_SET + _key(key) + 2 * _string(_MISSING) for key in batch))
            values += [self._read_string() for _ in batch]
        return [None if value == _MISSING else value for value in values]

    def set(self, key: str, value: bytes) -> None:
        self._send(_SET + _key(key) + _string(value))

    def append(self, key: str, value: bytes) -> None:
        self._send(_APPEND + _key(key) + _string(value))

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            self._send(b"".join(_DELETE_KEY + _key(key) for key in batch))
            self._read(_LENGTH.size * len(batch))

    def close(self) -> None:
        self._answers.close()
        self._socket.close()

    def _send(self, data: bytes) -> None:
        self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def _read(self, size: int) -> bytes:
        data = self._answers.read(size)
        if len(data) < size:
            raise ConnectionResetError("it closed the connection")
        return data

    def _read_string(self) -> bytes:
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if size > MOST_VALUE_BYTES:
            raise ValueError(f"it answers with more than {MOST_VALUE_BYTES >> 20} MiB")
        return self._read(size)
