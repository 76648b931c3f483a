"""Streams of bytes that can be looked at before they are read, and that unpack only within a limit."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

from fr_otel.model.errors import InputError
from fr_otel.text import printable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD = 1 << 16
_MOST_UNPACKED = 64 << 30
_MOST_RATIO = 400
_ALWAYS_UNPACKED = 256 << 20

_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    # pzstd begins with a frame that is to be skipped.
    b"\x50\x2a\x4d\x18": zstd.open,
}

# What reading a damaged archive raises. zipfile uses the last three for encryption and unknown methods.
READ_ERRORS = (
    OSError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    ValueError,
    RuntimeError,
    NotImplementedError,
)


class OverLimit(InputError):
    """The input as a whole is too large, so passing over one file would not help."""


def cause(error: Exception) -> str:
    return printable(getattr(error, "strerror", None) or str(error), 200)


def decompressor(head: bytes) -> Callable[..., Any] | None:
    return next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)


class Quota:
    """Counts the bytes that come out of all archives and compressed files, against those that went in."""

    def __init__(self) -> None:
        self.packed = 0
        self._unpacked = 0

    def check(self, name: str, size: int) -> None:
        limit = min(_MOST_UNPACKED, max(_ALWAYS_UNPACKED, _MOST_RATIO * self.packed))
        if self._unpacked + size > limit:
            raise OverLimit(
                f"{printable(name, 200)} unpacks to more than the limit of {limit >> 20:,} MiB; "
                "unpack it yourself"
            )

    def spend(self, name: str, size: int) -> None:
        self.check(name, size)
        self._unpacked += size


class _Reader(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(min(len(buffer), 1 << 20))
        buffer[: len(data)] = data
        return len(data)


def stream_of(read: Callable[[int], bytes]) -> BinaryIO:
    return io.BufferedReader(_Reader(read), HEAD)


def with_head(read: Callable[[int], bytes]) -> tuple[bytes, BinaryIO]:
    """Returns the first HEAD bytes, and a stream that begins with them. Later damage is raised when read."""
    head, damage = b"", []
    try:
        while len(head) < HEAD and (part := read(HEAD - len(head))):
            head += part
    except READ_ERRORS as error:
        if not head:
            raise
        damage.append(error)
    again = io.BytesIO(head)

    def replay(size: int) -> bytes:
        data = again.read(size)
        if damage and not data:
            raise damage[0]
        return data or (read(size) if len(head) == HEAD else b"")

    return head, stream_of(replay)
