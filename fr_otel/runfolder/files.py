"""Reading and writing the evidence's files: private, atomic, bounded, and never through another's link."""

import contextlib
import gzip
import json
import os
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from fr_otel.runfolder import codec
from fr_otel.runfolder.allowance import Allowance
from fr_otel.text import printable

T = TypeVar("T")

TEMPORARY_PREFIX = ".writing-"
# gzip's fixed header, in which the fourth byte says that a comment follows, up to a zero.
_HEADER_BYTES, _WITH_COMMENT = 10, b"\x1f\x8b\x08\x10"
_MOST_PACKED_BYTES = 64 << 20
_MOST_PLAIN_BYTES = 16 << 20
_MOST_BYTES = 256 << 20
_MEMORY_FOR_JSON = 8


def make_folder(path: Path) -> None:
    """Makes a folder that only this user can enter. One that somebody else made first is refused."""
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode):
        raise NotADirectoryError(0, f"{path.name} is a link or a file, not a folder")
    if found.st_uid != os.geteuid() and found.st_uid != _owner_of_new_files(path.parent):
        raise PermissionError(0, f"{path.name} belongs to another user")
    if found.st_mode & 0o022:
        with contextlib.suppress(OSError):
            path.chmod(0o700)


def _owner_of_new_files(folder: Path) -> int:
    """Returns who owns the files that we make there, which on some network file systems is not us."""
    with tempfile.TemporaryFile(prefix=TEMPORARY_PREFIX, dir=folder) as probe:
        return os.fstat(probe.fileno()).st_uid


def write(path: Path, data: bytes, mode: int = 0o600, prepare: Callable[[Path], None] | None = None) -> None:
    """Replaces the file at one stroke, whenever the writer is killed. `prepare` gets the draft."""
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{os.urandom(8).hex()}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        if mode != 0o600:
            temporary.chmod(mode)
        if prepare:
            prepare(temporary)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def claim(path: Path) -> bool:
    """Makes an empty file, and returns whether it was the first to, of all who try on any node."""
    try:
        path.touch(0o600, exist_ok=False)
    except FileExistsError:
        return False
    return True


def pack(value: object, compressed: bool) -> bytes:
    text = json.dumps(codec.encode(value), separators=(",", ":")).encode() + b"\n"
    return gzip.compress(text, 1, mtime=0) if compressed else text


def unpack(
    data: bytes, kind: type[T], compressed: bool, most_bytes: int, allowance: Allowance | None = None
) -> T:
    """Decodes up to `most_bytes` of JSON, or raises ValueError. Files held together share an allowance."""
    allowance = allowance or Allowance()
    allowance.grant(len(data), _MEMORY_FOR_JSON * most_bytes)
    try:
        if compressed:
            most_bytes = min(most_bytes, allowance.left // 3)
            unpacker = zlib.decompressobj(31)
            data = unpacker.decompress(data, most_bytes + 1)
            if len(data) > most_bytes:
                raise ValueError(f"it unpacks to more than the limit of {most_bytes >> 20} MiB")
            if not unpacker.eof:
                raise ValueError("it is cut short")
        allowance.spend_on_json(data)
        return codec.decode(kind, json.loads(data), allowance)
    except (zlib.error, RecursionError) as error:
        raise ValueError("it is damaged") from error
    except MemoryError:
        raise ValueError("it is too large for the memory that this process may use") from None


def save(path: Path, value: object) -> None:
    write(path, pack(value, path.suffix == ".gz"))


def read(path: Path, most_bytes: int) -> tuple[bytes, float]:
    """Returns a file's bytes and time of writing, or raises OSError or ValueError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode):
            raise ValueError("it is not a plain file")
        if found.st_size > most_bytes:
            raise ValueError(f"it is larger than the limit of {most_bytes >> 20} MiB")
        return file.read(), found.st_mtime


def load(path: Path, kind: type[T], allowance: Allowance | None = None) -> tuple[T, float]:
    data, written_s = read(path, _MOST_PACKED_BYTES if path.suffix == ".gz" else _MOST_PLAIN_BYTES)
    return unpack(data, kind, path.suffix == ".gz", _MOST_BYTES, allowance), written_s


def load_all(
    paths: Iterable[Path], kind: type[T], notes: list[str] | None = None, allowance: Allowance | None = None
) -> Iterator[T]:
    """Yields the value of each file that is there and can be read. `notes` is told of those that cannot."""
    for path in paths:
        try:
            yield load(path, kind, allowance)[0]
        except (OSError, ValueError) as error:
            if notes is not None and not isinstance(error, FileNotFoundError):
                notes.append(unusable(path, error))


def unusable(path: Path, error: Exception) -> str:
    return f"{printable(f'{path.parent.name}/{path.name}')} cannot be used: {printable(str(error), 200)}"


def with_summary(compressed: bytes, summary: object) -> bytes:
    """Puts a summary into gzip's comment, where it costs no second write and unpackers skip it."""
    header = _WITH_COMMENT + compressed[len(_WITH_COMMENT) : _HEADER_BYTES]
    return header + pack(summary, compressed=False) + b"\0" + compressed[_HEADER_BYTES:]


def load_summary(path: Path, kind: type[T]) -> tuple[T, float]:
    """Reads a file's summary. Without one, it takes the fields out of the whole, which is far slower."""
    data, written_s = read(path, _MOST_PACKED_BYTES)
    if data.startswith(_WITH_COMMENT):
        return unpack(data[_HEADER_BYTES:].partition(b"\0")[0], kind, False, _MOST_BYTES), written_s
    return unpack(data, kind, True, _MOST_BYTES), written_s


def listed(folder: Path, prefix: str = "", suffix: str = "") -> list[Path]:
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    chosen = (n for n in names if n.startswith(prefix) and n.endswith(suffix) and not n.startswith("."))
    return [folder / name for name in sorted(chosen)]
