"""Where the agents of different worlds meet: the stores of shared groups, and folders. Any call may block."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from fr_otel import runtime
from fr_otel.agent.cluster.boards import Board, FolderBoard, StoreBoard
from fr_otel.agent.cluster.tcp_store import TcpStore
from fr_otel.agent.outside import Outside
from fr_otel.runfolder import files

Address = tuple[str, int]

_MOST_STORES = 32
# A new connection can hold torch's server for 5 s.
_TIMEOUT_S = 8.0
_RETRY_S = 30.0
_KEPT_S = 3600.0
_TOKEN = re.compile(rb"[0-9a-f]{16}")


class WorldsFolder(FolderBoard):
    """It exists only while it holds a post, so a healthy job that is alone leaves no trace."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, key: str, value: bytes) -> None:
        files.make_folder(self._folder)
        super().put(key, value)

    def remove(self, keys: Sequence[str]) -> None:
        super().remove(keys)
        with contextlib.suppress(OSError):
            self._folder.rmdir()


def folders_of_worlds(evidence_dir: str, names: tuple[str, ...]) -> list[Board]:
    """Returns the folder of this user on this host, and then one in the evidence for each of the names."""
    digests = (hashlib.sha256(ascii(name).encode()).hexdigest()[:16] for name in names)
    paths = [Path(runtime.socket_folder(), "worlds"), *(Path(evidence_dir, f".worlds-{d}") for d in digests)]
    for folder in (paths[0], *(Path(evidence_dir).glob(".worlds-*") if names else ())):
        _remove_old_posts(folder)
    return list(map(WorldsFolder, paths))


def _remove_old_posts(folder: Path) -> None:
    """Agents that were killed, and worlds that ended together, have left theirs."""
    with contextlib.suppress(OSError):
        posts = [] if folder.is_symlink() else files.listed(folder, prefix="beat-")
        if old := [path.name for path in posts if time.time() - path.lstat().st_mtime > _KEPT_S]:
            WorldsFolder(folder).remove(old)


class Stores:
    """Holds one connection to each store. One that has closed is left alone until a new group names it."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self._open: dict[Address, TcpStore] = {}
        self._retry_at: dict[Address, float] = {}

    def connect(self, address: Address, is_new: bool) -> None:
        """Connects to a store.

        `is_new` says that a group has just been made there, so the store may be a new one on an old port.
        """
        if is_new and (store := self._open.get(address)):
            with contextlib.suppress(OSError, ValueError):
                store.get(["fr_otel/worlds/nodes"])
                return
            self._drop(address)
        now = self._outside.now()
        if address in self._open or not (is_new or now >= self._retry_at.get(address, now + 1)):
            return
        self._retry_at.pop(address, None)
        try:
            self._open[address] = self._outside.call(TcpStore, *address, _TIMEOUT_S)
        except ConnectionError:
            pass
        except (OSError, ValueError):
            self._retry_at[address] = now + _RETRY_S
        for old in list(self._open)[:-_MOST_STORES]:
            self._drop(old)

    def token(self, address: Address, group: str) -> str | None:
        """Returns the random text that all members of a group get, and no group on a later store."""
        if store := self._open.get(address):
            with contextlib.suppress(OSError, ValueError):
                found = store.first(f"fr_otel/worlds/group/{group}", os.urandom(8).hex().encode())
                return found.decode() if _TOKEN.fullmatch(found) else None
        return None

    def boards(self) -> Iterable[tuple[Address, Board]]:
        for address, store in list(self._open.items()):
            try:
                if not store.is_silent():
                    yield address, StoreBoard(store, "worlds")
            except (OSError, ValueError):
                self._drop(address)

    def note_failure(self, address: Address, error: OSError | ValueError) -> None:
        """A connection outlasts a timeout, since new ones are what costs a store most."""
        if not (isinstance(error, TimeoutError) and error.errno is None):
            self._drop(address)

    def _drop(self, address: Address) -> None:
        if store := self._open.pop(address, None):
            store.close()

    def close(self) -> None:
        for address in list(self._open):
            self._drop(address)
