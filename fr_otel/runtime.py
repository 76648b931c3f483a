"""What a node's hooks and agent share: a private folder for sockets and locks."""

import contextlib
import os
import socket
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from typing import BinaryIO

# sun_path holds 108 bytes, and the longest name in the folder has about 30.
_LONGEST_FOLDER = 72
_SHARED_PARENTS = ("/tmp", "/dev/shm")
# Starts of one node's agent, the first included.
MOST_AGENT_STARTS = 4


def is_private_folder(path: str) -> bool:
    found = os.lstat(path)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077


def _lets_others_rename(path: str) -> bool:
    """Whether another user could rename a folder in here, and put one of their own in its place."""
    found = os.stat(path)
    # In a user namespace, what belongs to the host's root appears to be nobody's.
    trusted = found.st_uid in (0, os.geteuid(), 65534)
    return not trusted or bool(found.st_mode & stat.S_IWOTH and not found.st_mode & stat.S_ISVTX)


def _safest_first(parents: Iterable[str]) -> Iterator[str]:
    open_to_all = []
    for parent in parents:
        try:
            unsafe = _lets_others_rename(parent)
        except OSError:
            continue
        if unsafe:
            open_to_all.append(parent)
        else:
            yield parent
    yield from open_to_all


def _parents() -> list[str]:
    given = [os.environ.get(name) for name in ("TMPDIR", "TMP")]
    parents = [*given, *_SHARED_PARENTS, os.environ.get("XDG_RUNTIME_DIR"), os.path.expanduser("~")]
    return list(filter(None, parents))


def _folder_in(parent: str) -> str:
    return os.path.join(os.path.abspath(parent), f".fr-otel-{os.geteuid()}")


def possible_socket_folders() -> list[str]:
    return list(map(_folder_in, _parents()))


def socket_folder() -> str:
    """Returns a folder that only this user can enter. A path that someone else made first is passed over."""
    parents = _parents()
    # A Kubernetes emptyDir is open to all and has no sticky bit, so such a parent is the last resort.
    for parent in _safest_first(parents):
        path = _folder_in(parent)
        if len(os.fsencode(path)) > _LONGEST_FOLDER:
            continue
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError):
                os.mkdir(path, 0o700)
            if is_private_folder(path) and os.access(path, os.W_OK):
                return path
    raise OSError(f"no private folder for sockets could be made in {', '.join(parents)}")


def anonymous_file() -> BinaryIO:
    """Opens a file with no name.

    It is in memory, unless Python was built without memfd_create, as conda's are.
    """
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("fr-otel"), "r+b", buffering=0)
    import tempfile

    return tempfile.TemporaryFile(buffering=0, dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None)


def pid_of_peer(connection: socket.socket) -> int | None:
    """The process at the other end, or None if it is another user's."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3I"))
    pid, user, _ = struct.unpack("3I", credentials)
    return int(pid) if user == os.geteuid() else None


def note_agent_starts(lock_fd: int, count: int = 1) -> None:
    """The lock file lists when agents were started, so that all of a node's ranks share one limit."""
    os.write(lock_fd, f"{time.monotonic()}\n".encode() * count)


def agent_starts_since(lock_fd: int, since_s: float) -> int:
    """Counts the agents started since this time of the monotonic clock.

    A later reading than now is from before a reboot.
    """
    size = os.fstat(lock_fd).st_size
    lines = os.pread(lock_fd, 4096, max(0, size - 4096)).split()[-MOST_AGENT_STARTS:]
    return sum(since_s <= float(line) <= time.monotonic() for line in lines)
