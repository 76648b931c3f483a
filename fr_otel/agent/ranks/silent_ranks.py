"""Reading a rank whose hook cannot answer: its recorder through torch's own server, its stack with py-spy."""

from collections.abc import Callable
from typing import TypeVar

from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.host.worker_server import ask_worker_server
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import RankState
from fr_otel.sources.stacks.spy import spy_on

T = TypeVar("T")

_EVERY_S = 2.0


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
