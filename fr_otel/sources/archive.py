"""The files inside a file, one after another and within limits: through compression, tars and zips."""

import io
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from fr_otel.runfolder.listing import MOST_FILES
from fr_otel.sources.streams import READ_ERRORS, OverLimit, Quota, cause, decompressor, with_head
from fr_otel.text import printable

# A .tar.gz is two layers.
_MOST_LAYERS = 8
_LONGEST_HEADER = 1 << 20
_LONGEST_ZIP_INDEX = 24 << 20

_ARCHIVE = re.compile(r"\.(zip|t[gx]z|tbz2?|tzst|tar(\.\w+)?|7z|rar)( ?\(\d+\))?$", re.I)
_UNREAD_FORMATS = {
    b"7z\xbc\xaf": "7z",
    b"Rar!\x1a": "RAR",
    b"\x04\x22\x4d\x18": "LZ4",
    b"\x1f\x9d": "compress",
}
_LINK = "is a link, and the archive lacks what it points to; pack it again with tar -h"


@dataclass(frozen=True, slots=True)
class File:
    # With the names of the archives around it before it. It is a stranger's text: never a path to write to.
    name: str
    # None where it is compressed.
    size: int | None
    modified_s: float | None
    head: bytes
    # From the first byte. Valid only until the next file is asked for.
    stream: BinaryIO


def named_like_an_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name[-40:]))


class Unpacker:
    """Holds what one pass over the input has used of the limits, and what it could not read."""

    def __init__(self, leave_packed: Callable[[File], bool]) -> None:
        self._leave_packed = leave_packed
        self._quota = Quota()
        self._count = 0
        # By name, each with the end of a sentence.
        self.unread: dict[str, str] = {}

    def files_in(self, path: Path, name: str, alone: bool = False) -> Iterator[File]:
        """Yields the file or its contents. Those of an archive that is given `alone` are named without it."""
        try:
            with path.open("rb") as stream:
                status = path.stat()
                head = stream.read(1 << 16)
                stream.seek(0)
                self._quota.packed += status.st_size
                file = File(name, status.st_size, status.st_mtime, head, stream)
                yield from self._opened(file, "" if alone else f"{name}/", 0)
        except OSError as error:
            self.unread[name] = f"cannot be read ({cause(error)})"

    def _opened(self, file: File, prefix: str, layers: int) -> Iterator[File]:
        opener, is_tar = decompressor(file.head), file.head[257:262] == b"ustar"
        # A checkpoint is a zip too.
        is_zip = file.head.startswith((b"PK\3\4", b"PK\5\6")) and (
            not prefix or ".zip" in file.name[-12:].lower()
        )
        try:
            if kind := next((k for magic, k in _UNREAD_FORMATS.items() if file.head.startswith(magic)), None):
                self.unread[file.name] = f"is packed with {kind}, which is not read; unpack it yourself"
            elif not (opener or is_tar or is_zip) or self._leave_packed(file):
                yield file
            elif layers == _MOST_LAYERS:
                self.unread[file.name] = f"is packed more than {_MOST_LAYERS} times over; unpack it yourself"
            elif opener and not is_tar:
                with opener(file.stream, "rb") as unpacked:
                    head, stream = self._counted(file.name, unpacked.read1)
                    inner = replace(file, size=None, head=head, stream=stream)
                    yield from self._opened(inner, prefix, layers + 1)
            else:
                for member in (self._tar if is_tar else self._zip)(file, prefix):
                    yield from self._opened(member, f"{member.name}/", layers + 1)
        except (*READ_ERRORS, RecursionError) as error:
            self.unread[file.name] = f"is cut short or damaged ({cause(error)})"

    def _counted(self, name: str, read: Callable[[int], bytes]) -> tuple[bytes, BinaryIO]:
        def counting(size: int) -> bytes:
            data = read(size)
            self._quota.spend(name, len(data))
            return data

        return with_head(counting)

    def _count_member(self, archive: File) -> None:
        self._count += 1
        if self._count > MOST_FILES:
            raise OverLimit(
                f"with {printable(archive.name, 200)} the archives hold more than {MOST_FILES:,} files; "
                "name only those with the evidence"
            )

    def _tar(self, file: File, prefix: str) -> Iterator[File]:
        rationed = _Rationed(file.stream, _LONGEST_HEADER)
        with tarfile.open(fileobj=rationed, mode="r|", bufsize=1 << 16) as archive:
            while member := archive.next():
                # tarfile would keep every header.
                archive.members.clear()  # type: ignore[attr-defined]
                self._count_member(file)
                if member.size < 0:
                    raise tarfile.ReadError("a member has a negative size")
                # A sparse member gives more bytes than the archive holds.
                self._quota.spend(file.name, member.size if member.issparse() else 0)
                self._quota.check(file.name, 0 if member.issparse() else member.size)
                rationed.left = member.size + _LONGEST_HEADER
                name = prefix + member.name.removeprefix("./")[-1000:]
                if member.issym():
                    self.unread[name] = _LINK
                elif member.islnk():
                    self.unread[name] = "is a hard link; pack it again with tar --hard-dereference"
                elif member.isreg() and (content := archive.extractfile(member)):
                    yield File(name, member.size, member.mtime, *with_head(content.read))

    def _zip(self, file: File, prefix: str) -> Iterator[File]:
        # A zip's index is at its end, so one inside another archive needs a copy.
        with tempfile.TemporaryFile() if not file.stream.seekable() else file.stream as source:
            if source is not file.stream:
                shutil.copyfileobj(file.stream, source)
            rationed = _Rationed(source, _LONGEST_ZIP_INDEX)
            with zipfile.ZipFile(rationed) as archive:
                rationed.left = 1 << 62
                for member in archive.infolist():
                    self._count_member(file)
                    self._quota.check(file.name, member.file_size)
                    name = prefix + member.filename.replace("\\", "/")[-1000:]
                    if member.is_dir() or "__MACOSX/" in name:
                        continue
                    if stat.S_ISLNK(member.external_attr >> 16):
                        self.unread[name] = _LINK.replace("tar -h", "zip, without -y")
                    elif member.flag_bits & 1:
                        self.unread[file.name] = "needs a password; unpack it yourself"
                    # zipfile bounds what it inflates at a time, but not what it takes from bzip2 or LZMA.
                    elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        self.unread[file.name] = "is a zip that is not deflated; unpack it yourself"
                    else:
                        with archive.open(member) as content:
                            # A zip's times are local, in a zone that it does not name.
                            yield File(name, member.file_size, None, *self._counted(file.name, content.read))


class _Rationed(io.RawIOBase):
    """tarfile and zipfile read a header into memory at whatever length it claims."""

    def __init__(self, stream: BinaryIO, left: int) -> None:
        self._stream = stream
        self.left = left

    def read(self, size: int = -1) -> bytes:
        if size > self.left:
            raise ValueError("a header or index is too long")
        data = self._stream.read(self.left if size < 0 else size)
        self.left -= len(data)
        return data

    def seekable(self) -> bool:
        return self._stream.seekable()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)
