"""Reads the files of /proc. A process may end at any moment, so what cannot be read is empty."""

import contextlib
import os
import re


def read(*parts: object) -> bytes:
    """The file at these parts of a path under /proc, as in `read(pid, "task", thread, "io")`."""
    with contextlib.suppress(OSError), open("/".join(map(str, ("/proc", *parts))), "rb", buffering=0) as file:
        return file.read()
    return b""


def text(*parts: object) -> str:
    return read(*parts).decode(errors="replace").strip()


def link(*parts: object) -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/".join(map(str, ("/proc", *parts))))
    return ""


def numbers(*parts: object) -> list[int]:
    """The numbered entries of a folder: processes, or a process's threads or descriptors."""
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir("/".join(map(str, ("/proc", *parts)))) if name.isdigit()]
    return []


def stat(*parts: object) -> list[bytes]:
    """The fields of a process's or a thread's `stat` after its name, so that the state is first."""
    return read(*parts, "stat").rpartition(b") ")[2].split()


def lives(pid: int) -> bool:
    return stat(pid)[:1] not in ([], [b"Z"], [b"X"])


def owner(pid: int) -> int | None:
    """The id of a process's user. None if there is no such process."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid
    return None


def environment(pid: int) -> dict[str, str]:
    """Returns a process's variables as they were when it began, without what a script has set since."""
    pairs = (
        variable.partition("=") for variable in read(pid, "environ").decode(errors="replace").split("\0")
    )
    return {name: value for name, _, value in pairs}


def sleeps(pid: int, thread: int) -> int:
    """How often a thread has given up its core to wait."""
    found = re.search(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", text(pid, "task", thread, "status"))
    return int(found[1]) if found else 0
