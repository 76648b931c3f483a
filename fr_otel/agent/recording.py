"""Writes down all that an agent sees, so that it can be replayed. It is a tool for fr-otel's developers.

A recording has one JSON list on each line: the monotonic time, a kind, and what was seen. It holds the job's
text as the ranks sent it, unscrubbed, and grows without limit.
"""

import base64
import dataclasses
import json
import os
import socket
import threading
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from fr_otel import wire
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.loop import Loop
from fr_otel.agent.outside import Outside
from fr_otel.agent.server import Connection, Server
from fr_otel.host.processes import Process

P = ParamSpec("P")
T = TypeVar("T")

# It names the folder for the recordings, which must exist.
SWITCH = "_FR_OTEL_RECORD"
# Beside the limits in seconds, these bear on a verdict.
_SETTINGS = ("idle_groups", "expected_functions", "call_sites", "store")


def plain(value: object) -> Any:
    """The value as JSON, with the type of whatever JSON lacks. What is not plain data becomes null."""
    kind = type(value)
    name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, Enum):
        return {"$": name, "value": value.value}
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        names = getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", ())
        return {"$": name, **{field: plain(getattr(value, field)) for field in names}}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {"$": "dict", "value": [[plain(key), plain(item)] for key, item in value.items()]}
    if isinstance(value, tuple | set | frozenset):
        return {"$": kind.__name__, "value": list(map(plain, value))}
    if isinstance(value, list):
        return list(map(plain, value))
    return value if isinstance(value, str | int | float) else None


class Recorder(Outside):
    """Holds the file. Each line is written at once, since a test may kill the agent."""

    def __init__(self, folder: str) -> None:
        path = Path(folder, f"{os.getpid()}.jsonl")
        self._file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", buffering=1)
        self._lock = threading.Lock()
        self.write("clock", self.now_ns())

    def write(self, kind: str, *seen: object) -> None:
        line = json.dumps([self.now(), kind, *seen])
        with self._lock:
            self._file.write(f"{line}\n")

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        began_at, result = self.now(), function(*args, **kwargs)
        self.write("call", began_at, function.__name__, plain([*args, *kwargs.values()]), plain(result))
        return result


class _RecordedProcess:
    """Passes on what is read of a process, and writes down each change."""

    def __init__(self, process: Process, recorder: Recorder) -> None:
        self._process, self._recorder = process, recorder
        self._last: dict[str, object] = {}

    def __getattr__(self, name: str) -> object:
        value = getattr(self._process, name)
        if value != self._last.get(name):
            self._last[name] = value
            self._recorder.write("process", self._process.pid, name, plain(value))
        return value


class RecordingServer(Server):
    def __init__(self, loop: Loop, hosting: Hosting, recorder: Recorder) -> None:
        super().__init__(loop, hosting)
        self._recorder = recorder
        names = (field.name for field in dataclasses.fields(hosting.settings))
        kept = {n: getattr(hosting.settings, n) for n in names if n.endswith("_seconds") or n in _SETTINGS}
        recorder.write("settings", plain(kept))

    def add(self, sock: socket.socket, process: Process | None = None) -> None:
        super().add(sock, process and cast(Process, _RecordedProcess(process, self._recorder)))

    def _tick(self) -> None:
        self._recorder.write("tick")
        super()._tick()

    def _dispatch(self, connection: Connection, message: wire.Message, blob: bytes) -> None:
        self._recorder.write("message", connection.tracker and connection.tracker.rank, message, plain(blob))
        super()._dispatch(connection, message, blob)

    def _disconnect(self, connection: Connection, last_op: bytes) -> None:
        self._recorder.write("disconnect", connection.tracker and connection.tracker.rank, plain(last_op))
        super()._disconnect(connection, last_op)
