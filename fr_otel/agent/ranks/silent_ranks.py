"""Reading a rank whose hook cannot answer: its recorder through torch's own server, its stack with py-spy."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.host.worker_server import ask_worker_server
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankState
from fr_otel.recorder.context import frames

T = TypeVar("T")

_EVERY_S = 2.0
_NO_PY_SPY = "its stack needs py-spy: pip install py-spy"
_PY_SPY_FAILED = "py-spy could not read its stack; that needs the right to ptrace (CAP_SYS_PTRACE)"


def find_py_spy() -> str | None:
    return shutil.which("py-spy", path=os.path.dirname(sys.executable)) or shutil.which("py-spy")


def spy_on(pid: int) -> tuple[Frame, ...] | str:
    """The stack of the thread that holds the GIL, or else of the main one; or why there is none."""
    program = find_py_spy()
    if program is None:
        return _NO_PY_SPY
    # --nonblocking only reads the process's memory. Without it py-spy stops the process, and resumes it.
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=10, check=True).stdout)
        threads = [
            t for t in threads if t["frames"] and not (t.get("thread_name") or "").startswith("fr-otel")
        ]
        thread = max(threads, key=lambda t: (t["owns_gil"], t.get("thread_name") == "MainThread"))
        return frames((f["name"], f["filename"], f["line"]) for f in thread["frames"][:100])
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError):
        return _PY_SPY_FAILED


class SilentRankReader:
    def __init__(self, loop: Loop, stall_s: float) -> None:
        self._loop = loop
        self._outside = loop.outside
        # Holding the GIL for a few seconds is ordinary, and reading a rank costs it some CPU.
        self._after_s = max(0.0, min(5.0, stall_s - 3))
        self._next_at: dict[object, float] = {}

    def read_if_silent(self, tracker: RankTracker, now: float) -> None:
        if tracker.departure and tracker.exiting and now - tracker.departure.at >= max(2.0, self._after_s):
            self.spy(
                tracker.hello.pid,
                lambda found: tracker.see_stack_from_outside(found, self._outside.now()),
                now,
            )
        elif tracker.unheard and not tracker.departure and now - tracker.heard_at >= self._after_s:
            heard_at = tracker.heard_at

            def show(found: tuple[Frame, ...] | str) -> None:
                if tracker.heard_at == heard_at and not tracker.departure:
                    tracker.see_stack_from_outside(found, self._outside.now())

            self.spy(tracker.hello.pid, show, now)
            if tracker.state is RankState.SILENT and tracker.hello.worker_socket:
                self._read(tracker, tracker.hello.worker_socket, now)

    def spy(self, pid: int, then: Callable[[tuple[Frame, ...] | str], None], now: float) -> None:
        self._in_background(("stack", pid), lambda: self._outside.call(spy_on, pid), then, now)

    def _read(self, tracker: RankTracker, path: str, now: float) -> None:
        requests = {
            recorder: dump.server_request
            for recorder, dump in tracker.records.dumps.items()
            if dump.server_request
        }

        def ask(request: str) -> bytes | None:
            return self._outside.call(ask_worker_server, path, request)

        def read() -> tuple[dict[str, bytes | None], bytes | None, float, int]:
            taken = self._outside.now(), self._outside.now_ns()
            dumps = {recorder: ask(request) for recorder, request in requests.items()}
            return dumps, ask("wait_counter_values"), *taken

        def take(result: tuple[dict[str, bytes | None], bytes | None, float, int]) -> None:
            dumps, counters, taken_at, taken_ns = result
            if tracker.heard_at > taken_at or tracker.departure:
                return
            for recorder, blob in dumps.items():
                if blob:
                    tracker.take_from_server(recorder, blob, taken_at, taken_ns)
            if counters:
                tracker.counters.update(counters.decode(errors="replace"), taken_at)

        self._in_background(("records", tracker.rank), read, take, now)

    def _in_background(
        self, key: object, work: Callable[[], T], then: Callable[[T], None], now: float
    ) -> None:
        def done(result: T | None) -> None:
            self._next_at[key] = self._outside.now() + _EVERY_S
            if result is not None:
                then(result)

        if now >= self._next_at.get(key, 0.0):
            self._next_at[key] = float("inf")
            self._loop.in_background(work, done)
