"""The agent's own errors. Each stage of its work is guarded, so that one that fails stops no other."""

import contextlib
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Literal

from fr_otel import stderr
from fr_otel.catalog import activity
from fr_otel.catalog.metric import Sample
from fr_otel.scrub import scrubbed

Stage = Literal[
    "receive", "ranks", "diagnose", "tell", "save", "other_nodes", "spans", "metrics", "export", "other"
]

_DOING: dict[Stage, str] = {
    "receive": "reading a rank's message",
    "ranks": "working out a rank's state",
    "diagnose": "the diagnosis",
    "tell": "wording the verdict",
    "save": "saving the evidence",
    "other_nodes": "the exchange with other nodes",
    "spans": "building spans",
    "metrics": "building metrics",
    "export": "an export",
    "other": "the agent's background work",
}
_MOST_TRACEBACKS = 50


class Failures:
    """Counts errors by stage, and keeps the traceback of each distinct one. Any thread may add to it."""

    def __init__(self, strict: bool = False) -> None:
        self.counts: dict[Stage, int] = dict.fromkeys(_DOING, 0)
        self._strict = strict
        self._tracebacks: dict[object, str] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def guard(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.add(stage, error)

    def add(self, stage: Stage, error: BaseException) -> None:
        place = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        key = stage, type(error), *place[-1:]
        with self._lock:
            self.counts[stage] += 1
            if key in self._tracebacks or len(self._tracebacks) >= _MOST_TRACEBACKS:
                return
            lines = [scrubbed(line, 1000) for line in "".join(traceback.format_exception(error)).splitlines()]
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime())
            self._tracebacks[key] = "\n".join([f"{when}, stage {stage}", *lines[-200:], "\n"])
        stderr.say_once(
            f"{_DOING[stage]} failed, so some telemetry is lost: {scrubbed(repr(error), 300)}. "
            "The traceback is under errors/ in the run's folder",
            key=("failure", stage),
        )
        if self._strict:
            stderr.say(*lines)

    def log(self) -> str:
        with self._lock:
            return "".join(self._tracebacks.values())

    def samples(self, agent: str) -> Iterator[Sample]:
        for stage, count in self.counts.items():
            yield Sample(activity.AGENT_FAILURES, (agent, stage), count)
        yield Sample(activity.EXPORT_DROPPED, (agent, "stderr"), stderr.dropped)
