"""Lets a Unix group read the evidence. Where that fails, the evidence is still written, and stays private."""

import contextlib
import grp
import os
import stat
from pathlib import Path

from fr_otel import stderr
from fr_otel.runfolder import layout
from fr_otel.text import printable


class Sharing:
    """With no group it does nothing. Making one may block, since groups can come from a directory server."""

    def __init__(self, group: str | None) -> None:
        self._group = group or ""
        self._gid: int | None = None
        try:
            if group:
                self._gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
        except (KeyError, ValueError):
            self._fail("this host knows no such group")

    def share(self, path: Path) -> None:
        """Lets the group read it, and never write to it."""
        if self._gid is None:
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            # In this order, so that the user's own group never gets in.
            os.fchown(descriptor, -1, self._gid)
            os.fchmod(descriptor, 0o750 if is_folder else 0o640)
        except (OSError, OverflowError):
            self._fail("the job's user is not a member of it, or the file system refuses")
        finally:
            os.close(descriptor)

    def share_root(self, root: Path) -> None:
        """Shares FR_OTEL_DIR if it holds nothing but runs. It may be any folder, even a home."""
        if self._gid is None:
            return
        with contextlib.suppress(OSError):
            root = root.resolve()
            if not self._lets_in(root) and all(map(_is_run, root.iterdir())):
                self.share(root)
            if closed := next((path for path in (root, *root.parents) if not self._lets_in(path)), None):
                self._fail(f"its members cannot enter {printable(str(closed))}")

    def _lets_in(self, folder: Path) -> bool:
        found = folder.stat()
        return bool(found.st_mode & (stat.S_IXGRP if found.st_gid == self._gid else stat.S_IXOTH))

    def _fail(self, cause: str) -> None:
        group = printable(self._group, 80)
        stderr.say_once(f"cannot share evidence with {group} (FR_OTEL_UNIX_GROUP): {cause}", key="sharing")


def _is_run(path: Path) -> bool:
    """Returns whether it is a run's folder, or one that another node is only just making."""
    return (path / layout.RUN_FILE).is_file() or (
        path.is_dir() and all(name.startswith(layout.ATTEMPT_PREFIX) for name in os.listdir(path))
    )
