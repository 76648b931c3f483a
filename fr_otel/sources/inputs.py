"""The paths that a user has given, as files to go through, as often as need be."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fr_otel.model.errors import InputError
from fr_otel.runfolder.listing import is_attempt, list_folders
from fr_otel.sources.archive import File, Unpacker, named_like_an_archive
from fr_otel.sources.streams import OverLimit, decompressor, with_head
from fr_otel.text import printable

STANDARD_INPUT = "standard input"
# Data sets come as archives too, so those that were only found in a folder are opened up to these sizes.
_LARGEST_UNASKED = 256 << 20
_MOST_UNASKED = 2 << 30
_MOST_PIPED = 4 << 30


class Request(NamedTuple):
    """What the user has asked for, beside the paths. `load_job` describes the fields."""

    world_size: int | None
    run: str | None
    attempt: str | None
    history: bool
    most_records: int | None


class Inputs:
    """The files and attempts under the paths, and the open pipes. `stack` clears up after it."""

    def __init__(self, targets: Sequence[str], stack: contextlib.ExitStack) -> None:
        self._stack = stack
        paths = [Path(os.path.expanduser(target)) for target in dict.fromkeys(targets) if target != "-"]
        folders: list[Path] = []
        given: list[Path] = []
        pipes: dict[str, BinaryIO] = {}
        if "-" in targets:
            if sys.stdin is None:
                raise InputError("standard input is closed")
            pipes[STANDARD_INPUT] = sys.stdin.buffer
        gone: dict[Path, str] = {}
        for path in paths:
            if not path.is_symlink() and not path.exists():
                raise InputError(f"{printable(str(path))} does not exist")
            if not os.path.exists(path):
                gone[path] = f"is a link to {os.readlink(path)}, which is not there"
            elif stat.S_ISFIFO(mode := path.stat().st_mode):
                pipes[str(path)] = self._open_pipe(path)
            elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
                (folders if stat.S_ISDIR(mode) else given).append(path)
            else:
                raise InputError(f"{printable(str(path))} is neither a folder nor a regular file")
        around = [*folders, *(path.parent for path in (*given, *gone))]
        self._base = os.path.commonpath([os.path.abspath(path) for path in around]) if around else ""
        self._alone = len(targets) == 1 and not folders
        self.location = str(paths[0]) if len(paths) == 1 and not pipes else self._base or None
        self.shown = printable(self.location or STANDARD_INPUT)

        listing = list_folders(folders)
        self.attempts, self.cut = listing.attempts, listing.cut
        # The attempt that the paths are a part of, if there is one.
        self.within = (
            list(filter(is_attempt, (Path(self._base), *Path(self._base).parents)[:3])) if around else []
        )
        self.closed = {self._name(path): why for path, why in (listing.closed | gone).items()}
        self.files = {self._name(path): path for path in (*given, *listing.files)}
        # What was named by itself, and not only found.
        self.given = {*map(self._name, (*given, *gone)), *pipes}
        # Text from a pipe can be read once only, and may be too long to keep.
        self.piped: list[File] = []
        for name, pipe in pipes.items():
            self._take_pipe(name, pipe)

    def _name(self, path: Path) -> str:
        return os.path.abspath(path)[len(self._base) :].lstrip("/")

    def _open_pipe(self, path: Path) -> BinaryIO:
        # `dumps/*` takes in torch's own FIFO, which has no writer to wait for.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        return self._stack.enter_context(open(descriptor, "rb"))

    def temporary_folder(self) -> Path:
        return Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="fr-otel-")))

    def _take_pipe(self, name: str, pipe: BinaryIO) -> None:
        head, stream = with_head(pipe.read)
        if not (decompressor(head) or head.startswith((b"PK\3\4", b"\x80")) or head[257:262] == b"ustar"):
            self.piped.append(File(name, None, None, head, stream))
            return
        self.files[name] = self.temporary_folder() / "piped"
        with self.files[name].open("wb") as copy:
            while part := stream.read(1 << 20):
                copy.write(part)
                if copy.tell() > _MOST_PIPED:
                    raise OverLimit(
                        f"{name} is an archive of more than {_MOST_PIPED >> 30} GiB; give its path"
                    )

    def read(self, unpacker: Unpacker, names: Collection[str]) -> Iterator[tuple[str, File]]:
        """Yields every file in the named ones of `files`, each after the name that it came from."""
        unasked = 0
        for name in names:
            path = self.files[name]
            if name not in self.given and named_like_an_archive(name) and os.path.exists(path):
                size = os.path.getsize(path)
                if size > _LARGEST_UNASKED or unasked + size > _MOST_UNASKED:
                    unpacker.unread[name] = "is a large archive; to read it, give it as a path"
                    continue
                unasked += size
            for file in unpacker.files_in(path, name, self._alone):
                yield name, file
