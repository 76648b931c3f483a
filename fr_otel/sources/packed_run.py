"""A run's folder that somebody has packed, to send it or to keep it."""

import os
import re
import shutil
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path, PurePosixPath

from fr_otel.runfolder import layout
from fr_otel.sources.archive import File
from fr_otel.sources.streams import OverLimit
from fr_otel.text import file_name, printable

_MOST_BYTES = 4 << 30
_PACKED = rf"(?:{layout.NODES}|{layout.HISTORY}|{layout.PEERS})/\w[\w.-]{{0,150}}{re.escape(layout.SUFFIX)}"
_HEADS = "|".join(
    map(re.escape, (layout.RUN_FILE, layout.ATTEMPT_FILE, layout.INCIDENT_FILE, layout.FAILURE_FILE))
)
# Only names of this shape are written, so that no member chooses where it goes.
_OURS = re.compile(rf"(?:(.*)/)?({_HEADS}|{_PACKED})", re.ASCII)


def is_of_a_run(file: File) -> bool:
    match = _OURS.fullmatch(file.name)
    if match is None:
        return False
    if "/" not in match[2] or PurePosixPath(match[1] or "").name.startswith(layout.ATTEMPT_PREFIX):
        return True
    # An attempt's folder that was renamed, or packed from inside; unless it is somebody's `nodes` of dumps.
    try:
        return zlib.decompressobj(31).decompress(file.head, 9) in (b'{"agent":', b'{"ranks":')
    except zlib.error:
        return False


class UnpackedRuns:
    """The runs' files that have been written into a folder, laid out as FR_OTEL_DIR is."""

    def __init__(self, make_folder: Callable[[], Path]) -> None:
        self._folder = cache(make_folder)
        self._total = 0
        # Each attempt that has a node's report, and its name in the input.
        self.attempts: dict[Path, str] = {}

    def add(self, file: File) -> None:
        """Raises what reading the file does."""
        match = _OURS.fullmatch(file.name)
        assert match
        self._total += file.size or 0
        if self._total > _MOST_BYTES:
            raise OverLimit(
                f"with {printable(file.name, 200)} the packed runs hold more than {_MOST_BYTES >> 30} GiB; "
                "unpack them yourself"
            )
        inside, is_head = PurePosixPath(match[1] or ""), match[2] == layout.RUN_FILE
        run = inside if is_head else inside.parent
        folder = self._folder() / file_name(str(run.parent)) / file_name(run.name or "run")
        if not is_head:
            folder /= file_name(inside.name or "attempt")
        path = folder / match[2]
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as target:
            shutil.copyfileobj(file.stream, target)
        # A report that is as new as its copy would pass for that of a job which still runs.
        os.utime(path, (0, min(max(file.modified_s or 0, 0), 1 << 33)))
        if path.parent.name == layout.NODES:
            self.attempts[folder] = str(inside)
