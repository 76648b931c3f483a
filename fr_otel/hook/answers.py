"""What only the rank itself can tell `fr-otel inspect`. The hook's thread never waits for any of it."""

import datetime
import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from fr_otel.hook import sites
from fr_otel.hook.torch.state import tables, without_prefix
from fr_otel.scrub import scrubbed
from fr_otel.wire import Message

if TYPE_CHECKING:
    from fr_otel.hook.session import Session

_MOST_THREADS = 200
_MOST_KEYS = 100_000
_LONGEST_KEY = 300
_CONNECT_S = 3.0

Answer = tuple[Message, bytes]


def _refusal(problem: str) -> Answer:
    return {"problem": problem}, b""


def _keys_of(store: Any) -> Answer:
    store = without_prefix(store)
    if not hasattr(store, "list_keys"):
        return _refusal(f"torch {sys.modules['torch'].__version__} cannot list a store's keys")
    keys = store.list_keys()
    note = f"{_MOST_KEYS:,} of its {len(keys):,} keys" if len(keys) > _MOST_KEYS else None
    return {"keys": [key[:_LONGEST_KEY] for key in keys[:_MOST_KEYS]], "note": note}, b""


class Answers:
    def __init__(self, session: "Session") -> None:
        self.ready: deque[Answer] = deque()
        self._session = session
        self._connecting = threading.Lock()

    def ask(self, question: Message) -> None:
        what = question["what"]
        if what == "stacks":
            self._answer(question, self._stacks)
        elif what == "store":
            self._in_background(question, self._keys_by_new_connection)
        elif what == "profile":
            self._in_background(question, lambda: self._profile(question))
        else:
            self._answer(question, self._report_now)

    def _answer(self, question: Message, work: Callable[[], Answer]) -> None:
        try:
            message, blob = work()
        except Exception as error:
            message, blob = _refusal(scrubbed(f"{type(error).__name__}: {error}", 300))
        self.ready.append(({**message, "type": "answer", "id": question["id"]}, blob))
        self._session.link.wake()

    def _in_background(self, question: Message, work: Callable[[], Answer]) -> None:
        threading.Thread(target=self._answer, args=(question, work), name="fr-otel-ask", daemon=True).start()

    def _report_now(self) -> Answer:
        if not self._session.link.backed_up:
            self._session.reporter.refresh()
            self._session.reporter.tick()
        return {}, b""

    def _stacks(self) -> Answer:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        running = list(sys._current_frames())
        candidates = (
            self._session.sites.thread,
            self._session.reporter.first_thread,
            threading.main_thread().ident,
        )
        trainer = next((ident for ident in candidates if ident in running), None)
        threads = [
            {"name": name, "training": ident == trainer, "frames": sites.stack_of(ident)}
            for ident in sorted(running, key=lambda ident: ident != trainer)[:_MOST_THREADS]
            if not (name := names.get(ident, "unnamed")).startswith("fr-otel")
        ]
        return {"threads": threads}, b""

    def _keys_by_new_connection(self) -> Answer:
        """The job's own client may be held in a wait."""
        where = urlsplit(self._session.reporter.world.point)
        if where.scheme != "tcp":
            store = tables().pg_map.get(tables().default_pg, (None, None))[1]
            return _refusal("it has no store yet") if store is None else _keys_of(store.clone())
        if not self._connecting.acquire(blocking=False):
            return _refusal("the store has not answered an earlier request")
        try:
            timeout = datetime.timedelta(seconds=_CONNECT_S)
            connect = sys.modules["torch.distributed"].TCPStore
            return _keys_of(connect(where.hostname, where.port, is_master=False, timeout=timeout))
        finally:
            self._connecting.release()

    def _profile(self, question: Message) -> Answer:
        if (
            self._session.sites.thread or self._session.reporter.first_thread
        ) != threading.main_thread().ident:
            return _refusal("it trains on another thread than the main one, which cannot be profiled safely")
        from fr_otel.hook.torch import profiler

        def has_open_ops(from_ns: int, until_ns: int) -> bool:
            probe = self._session.reporter.probe
            return bool(probe and not self._session.finished and probe.has_unfinished(from_ns, until_ns))

        try:
            trace, note = profiler.capture(
                question["seconds"], question["gpu"], question["patience_s"], has_open_ops
            )
        except profiler.Refused as why:
            return _refusal(str(why))
        return {"note": note}, trace
