"""Answers `fr-otel inspect` on a socket in the private folder. Each caller gets a thread to wait on."""

import contextlib
import itertools
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fr_otel import runtime, wire
from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.model.inspection import (
    CARD_SUFFIX,
    LONGEST_PROFILE_S,
    SOCKET_SUFFIX,
    TIMEOUTS_S,
    WHOLE_JOB,
    Card,
    Question,
    Reply,
    Thread,
)
from fr_otel.model.record import Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.recorder.context import frames
from fr_otel.runfolder import codec, files
from fr_otel.scrub import scrub, scrubbed
from fr_otel.sources.stacks.spy import spy_on

T = TypeVar("T")
Answer = tuple[wire.Message, bytes]

_MOST_CALLERS = 8
_CALLER_S = 30.0
_WHY_MUTE = {
    RankState.NOT_STARTED: "it has not reached init_process_group",
    RankState.SILENT: "it holds the GIL",
    RankState.STOPPED: "it is stopped",
    RankState.ENDED: "it has ended",
    RankState.CANCELLED: "it was cancelled",
    RankState.CRASHED: "it has crashed",
}
_STUCK_PROFILE = "it hung, or left an op open, during the profile; the profiler stops once it moves on"


class Inspector:
    def __init__(
        self,
        loop: Loop,
        trackers: Mapping[int, RankTracker],
        look: Callable[[], Job | None],
        save_whole_job: Callable[[], bool],
    ) -> None:
        """`look` brings the node up to date, and returns its ranks. `save_whole_job` is True once done."""
        self._save_whole_job = save_whole_job
        self._loop = loop
        self._trackers = trackers
        self._look = look
        self._card: Card | None = None
        self._stem = ""
        self._listener: socket.socket | None = None
        self._callers = threading.Semaphore(_MOST_CALLERS)
        self._numbers = itertools.count()
        self._inboxes: dict[int, queue.SimpleQueue[tuple[int, Answer]]] = {}

    def announce(self, job: Job, evidence_dir: str) -> None:
        pids = tuple(tracker.hello.pid for tracker in self._trackers.values())
        card = Card(job.run or "", job.attempt or "", job.world_size or 0, evidence_dir, os.getpid(), pids)
        if card == self._card:
            return
        self._card = card
        # A job must not suffer because it cannot be inspected.
        with contextlib.suppress(OSError):
            if not self._listener:
                self._stem = os.path.join(runtime.socket_folder(), f"{os.getpid()}-{os.urandom(4).hex()}")
                self._listener = listener = socket.socket(socket.AF_UNIX)
                listener.bind(self._stem + SOCKET_SUFFIX)
                listener.listen()
                listener.setblocking(False)
                self._loop.on_readable(listener, lambda: self._accept(listener))
            files.save(Path(self._stem + CARD_SUFFIX), card)

    def withdraw(self) -> None:
        listener, self._listener, self._card = self._listener, None, None
        if listener:
            self._loop.forget(listener)
            listener.close()
            for suffix in (CARD_SUFFIX, SOCKET_SUFFIX):
                with contextlib.suppress(OSError):
                    os.unlink(self._stem + suffix)

    def hear(self, tracker: RankTracker, message: wire.Message, blob: bytes) -> None:
        if inbox := self._inboxes.get(message["id"]):
            inbox.put((tracker.rank, (message, blob)))

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            caller = listener.accept()[0]
            if runtime.pid_of_peer(caller) is None or not self._callers.acquire(blocking=False):
                caller.close()
            else:
                threading.Thread(target=self._serve, args=(caller,), name="fr-otel-ask", daemon=True).start()

    def _serve(self, caller: socket.socket) -> None:
        # A caller that goes away, or sends nonsense, only sees the connection close early.
        gone_or_garbled = contextlib.suppress(OSError, ValueError, IndexError, wire.WireError)
        with self._loop.failures.guard("other"), gone_or_garbled, caller:
            caller.settimeout(_CALLER_S)
            question = codec.decode(Question, wire.Decoder().feed(caller.recv(1 << 16))[0][0])
            if question.what == WHOLE_JOB:
                deadline = time.monotonic() + question.timeout_s
                while not self._on_loop(self._save_whole_job) and time.monotonic() < deadline:
                    time.sleep(0.15)
                caller.sendall(wire.encode({"type": "end"}), socket.MSG_NOSIGNAL)
            elif question.what in TIMEOUTS_S and 0 <= question.seconds <= LONGEST_PROFILE_S:
                for reply, blob in self._replies(question):
                    caller.sendall(
                        wire.encode({"type": "reply", **codec.encode(reply)}, blob), socket.MSG_NOSIGNAL
                    )
                caller.sendall(wire.encode({"type": "end"}), socket.MSG_NOSIGNAL)
        self._callers.release()

    def _on_loop(self, work: Callable[[], T]) -> T:
        result: queue.SimpleQueue[T] = queue.SimpleQueue()
        self._loop.call_soon(lambda: result.put(work()))
        return result.get(timeout=_CALLER_S)

    def _replies(self, question: Question) -> Iterator[tuple[Reply, bytes]]:
        asked, answers = self._ask(question)
        snapshots = self._on_loop(lambda: self._snapshots(question))
        if question.what == "store" and asked:
            snapshots = [snapshot for snapshot in snapshots if snapshot.rank in asked]

        def reply(snapshot: RankSnapshot) -> tuple[Reply, bytes]:
            if answer := answers.get(snapshot.rank):
                return _from_answer(snapshot, answer[0]), answer[1]
            return _without_answer(snapshot, question), b""

        with ThreadPoolExecutor(4, "fr-otel-ask") as pool:
            yield from pool.map(reply, snapshots)

    def _ask(self, question: Question) -> tuple[list[int], dict[int, Answer]]:
        number = next(self._numbers)
        inbox = self._inboxes[number] = queue.SimpleQueue()
        message = {"type": "ask", "id": number, "what": question.what, "patience_s": question.timeout_s}
        message |= {"seconds": question.seconds, "gpu": question.gpu}

        def can_answer(tracker: RankTracker) -> bool:
            return tracker.connected and not tracker.departure and not tracker.unheard

        def send() -> list[RankTracker]:
            chosen = [
                tracker
                for rank, tracker in sorted(self._trackers.items())
                if can_answer(tracker) and (question.ranks is None or rank in question.ranks)
            ][: 1 if question.what == "store" else None]
            for tracker in chosen:
                tracker.send(message)
            return chosen

        answers: dict[int, Answer] = {}
        try:
            asked = self._on_loop(send)
            deadline = time.monotonic() + question.timeout_s
            while time.monotonic() < deadline and (
                not inbox.empty() or any(w.rank not in answers and w.connected for w in asked)
            ):
                with contextlib.suppress(queue.Empty):
                    answers.update([inbox.get(timeout=0.1)])
        finally:
            del self._inboxes[number]
        return [tracker.rank for tracker in asked], answers

    def _snapshots(self, question: Question) -> list[RankSnapshot]:
        job = self._look()
        found = []
        for snapshot in job.ranks if job else ():
            if question.ranks is None or snapshot.rank in question.ranks:
                tracker = self._trackers.get(snapshot.rank)
                history = list(tracker.op_log.history) if tracker and question.what == "records" else []
                known = {(r.start_ns, r.group, r.seq, r.kind): r for r in (*history, *snapshot.records)}
                done = sorted(key for key, record in known.items() if record.status is not Status.OPEN)
                for key in done[: max(0, len(done) - question.last)]:
                    del known[key]
                records = tuple(known[key] for key in sorted(known))
                found.append(replace(snapshot, records=records, pace=None))
        return found


def _from_answer(snapshot: RankSnapshot, answer: wire.Message) -> Reply:
    threads = tuple(
        Thread(scrubbed(thread["name"], 100), frames(thread["frames"]), bool(thread["training"]))
        for thread in answer.get("threads", ())
    )
    keys = tuple(sorted(map(scrub, answer["keys"]))) if "keys" in answer else None
    return Reply(snapshot, "rank", threads, keys, answer.get("problem") or answer.get("note"))


def _without_answer(snapshot: RankSnapshot, question: Question) -> Reply:
    slow = {"store": "the store does not answer it", "profile": _STUCK_PROFILE}
    why = _WHY_MUTE.get(snapshot.state) or slow.get(question.what, "it did not answer in time")
    if question.what == "stacks" and snapshot.pid and snapshot.ending is None:
        found = spy_on(snapshot.pid)
        if not isinstance(found, str):
            return Reply(snapshot, "py-spy", (Thread("", found, True),), note=why)
        why = f"{why}; {found}"
    return Reply(snapshot, "agent", note=why)
