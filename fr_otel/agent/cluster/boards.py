"""A board holds the small named values that one attempt's agents share. Any call may block or raise OSError.

The job's store is the usual one. A folder serves where the store cannot.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from fr_otel.agent.cluster.posts import HEAD, LEADER_STATE, beat_key, report_key
from fr_otel.agent.cluster.tcp_store import MOST_VALUE_BYTES, TcpStore
from fr_otel.runfolder import files, layout
from fr_otel.text import file_name

_NODES = "nodes"


class Board(Protocol):
    # The shortest time between a node's posts: when all is calm, and in trouble.
    least_periods_s: tuple[float, float]

    def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    def put(self, key: str, value: bytes) -> None: ...

    def remove(self, keys: Sequence[str]) -> None: ...

    def enrol(self, node: int) -> None:
        """Makes sure that `nodes` lists it."""

    def nodes(self) -> set[int]: ...


def clear(board: Board) -> None:
    keys = [key(node) for node in board.nodes() for key in (beat_key, report_key)]
    board.remove([*keys, _NODES, LEADER_STATE, HEAD])


class StoreBoard:
    least_periods_s = 0.5, 0.1

    def __init__(self, store: TcpStore, attempt: str) -> None:
        self.attempt = attempt
        self.is_on_this_host = store.is_on_this_host
        self._store = store
        self._prefix = f"fr_otel/{file_name(attempt)}/"

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._store.get([self._prefix + key for key in keys])

    def put(self, key: str, value: bytes) -> None:
        if len(value) <= MOST_VALUE_BYTES:
            self._store.set(self._prefix + key, value)

    def remove(self, keys: Sequence[str]) -> None:
        self._store.delete([self._prefix + key for key in keys])

    def enrol(self, node: int) -> None:
        if node not in self.nodes():
            self._store.append(self._prefix + _NODES, b" %d " % node)

    def nodes(self) -> set[int]:
        return set(map(int, re.findall(rb" (\d{1,7}) ", self.get([_NODES])[0] or b"")))


class FolderBoard:
    least_periods_s = 2.0, 0.4

    def __init__(self, attempt: Path) -> None:
        self._folder = attempt / layout.BOARD
        files.make_folder(self._folder)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(map(self._read, keys))

    def _read(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return files.read(self._folder / key, MOST_VALUE_BYTES)[0]
        return None

    def put(self, key: str, value: bytes) -> None:
        files.write(self._folder / key, value)

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)

    def enrol(self, node: int) -> None:
        """Does nothing, since its files show that it is there."""

    def nodes(self) -> set[int]:
        names = " ".join(path.name for path in files.listed(self._folder))
        return set(map(int, re.findall(r"beat-(\d{1,7})", names)))
