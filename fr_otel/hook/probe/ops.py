"""The ops that the probe has seen start, until it sees them end."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from fr_otel.hook.groups import Groups
from fr_otel.hook.probe.last_op import LastOp
from fr_otel.hook.sites import Sites

_MOST_UNFINISHED = 4096
# Sends and recvs are numbered for each tag. A job may use a new tag each step, so tags share counters.
_TAG_BUCKETS = 1024
_MS = 1_000_000

clock = time.monotonic_ns


class Op:
    """An op from its start until its row is queued."""

    __slots__ = (
        "call",
        "group",
        "ids",
        "own",
        "ref",
        "site",
        "start",
        "storage",
        "waited_since",
        "watched",
        "work",
    )

    def __init__(self, group: str, call: str | None, start: int, site: int | None) -> None:
        self.group, self.call, self.start, self.site = group, call, start, site
        # The recorder's op ids that it became, as (before, last); or, where it has no entry, its own details.
        self.ids = (0, 0)
        self.own: dict[str, Any] | None = None
        self.work: Any = None
        self.ref: Callable[[], Any] | None = None
        self.storage = 0
        self.watched = False
        self.waited_since = 0


class Probe:
    def __init__(self, groups: Groups, sites: Sites | None, last_op: LastOp | None = None) -> None:
        self._last_op = last_op
        self._latest: Op | None = None
        # Groups whose collectives' numbers no longer follow from their op ids.
        self._miscounted: set[str] = set()
        self.groups = groups
        self.sites = sites
        # Rows for the hook's thread to send: the ends of recorded ops, and whole ops that have no entry.
        self.stamps: deque[tuple[Any, ...]] = deque(maxlen=50_000)
        self.own_ops: deque[dict[str, Any]] = deque(maxlen=20_000)
        self.own_count = 0
        self.active_at = 0
        self._unfinished: dict[Op, None] = {}
        self._by_work: dict[int, Op] = {}
        self._watched: dict[Op, None] = {}
        self._p2p_counts: dict[tuple[Any, ...], int] = {}
        self._transfers: dict[str, int] = {}
        self._stopped = False
        self._resting = False
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self._thread = threading.Thread(target=self._watch, name="fr-otel-probe", daemon=True)
        self._thread.start()

    def entering(self, op: Op, group: dict[str, Any], op_id: int, name: str, tensors: Any) -> None:
        """Before the op is handed to gloo, which may abort the process in it."""
        if self._last_op is None:
            return
        self._latest = op
        key = group["key"]
        counted = group["since_ns"] and key not in self._miscounted
        seq = op_id - self._transfers.get(key, 0) + 1 if counted else 0
        self._last_op.note(key, name, seq, op.site, tensors)

    def left(self, op: Op) -> None:
        if self._last_op and self._latest is op and not self._unfinished:
            self._last_op.clear()

    def issued(self, op: Op, work: Any, asynchronous: bool) -> None:
        op.work = work
        self._unfinished[op] = None
        self._by_work[id(work)] = op
        if asynchronous and op.call is None:
            op.watched = True
            self._watched[op] = None
            if self._resting:
                self._ring()

    def describe_p2p(self, op: Op, key: str, tensor: Any, peer: int | None, tag: int) -> None:
        op.own = {"key": key, "start_ns": time.time_ns(), "tag": tag % _TAG_BUCKETS}
        op.own.update(shape=tuple(tensor.shape), dtype=str(tensor.dtype))
        self._transfers[key] = self._transfers.get(key, 0) + 1
        self._number(op, peer)
        self.active_at = op.start

    def describe_barrier(self, op: Op, key: str, op_id: int) -> None:
        # gloo's op ids count sends and recvs too; its collectives' numbers do not.
        seq = op_id - self._transfers.get(key, 0) + 1
        op.own = {"key": key, "start_ns": time.time_ns(), "seq": seq}
        op.waited_since = self.active_at = op.start
        self._miscounted.add(key)
        self._unfinished[op] = None

    def _count(self, *channel: Any) -> int:
        self._p2p_counts[channel] = count = self._p2p_counts.get(channel, 0) + 1
        return count

    def _number(self, op: Op, peer: int | None) -> None:
        assert op.own is not None
        seq = 0 if peer is None else self._count(op.own["key"], op.call, peer, op.own["tag"])
        op.own.update(peer=peer, seq=seq)

    def op_of(self, work: Any) -> Op | None:
        op = self._by_work.get(id(work))
        return op if op and (op.work is work or (op.ref and op.ref() is work)) else None

    def ops_writing(self, tensor: Any) -> list[Op]:
        waited = [op for op in list(self._unfinished) if op.storage]
        storage = storage_of(tensor) if waited else 0
        return [op for op in waited if op.storage == storage]

    def waited(self, op: Op, work: Any, error: BaseException | None) -> None:
        now = clock()
        if op.call is None:
            if error is None or work.is_completed():
                self.finish(op, now, True, error)
            else:
                op.waited_since = 0  # Only this wait timed out.
            return
        if error is None and work is not None and op.own and op.own["peer"] is None:
            self._number(op, work._source_rank())
        # A late wait that returns at once says only that the op ended at some time before.
        late = op.waited_since - op.start > 5 * _MS and now - op.waited_since < _MS
        self.finish(op, now, not late, error)

    def finish(self, op: Op, now: int | None, exact: bool, error: BaseException | None = None) -> None:
        # Several threads may see the same end, and one wins here.
        if self._unfinished.pop(op, False) is False:
            return
        self._watched.pop(op, None)
        if error is None:
            self.left(op)
        work = op.work if op.ref is None else op.ref()
        if self._by_work.get(id(work)) is op:
            self._by_work.pop(id(work), None)
        op.work = None
        duration = None if now is None else now - op.start
        text = None if error is None else f"{type(error).__name__}: {str(error)[:400]}"
        if op.own is None:
            self.stamps.append((op.group, *op.ids, duration, exact, op.call, op.site, text))
        else:
            self.own_count += 1
            self.own_ops.append({**self._row(op), "duration_ns": duration, "exact": exact, "error": text})
            self.active_at = now or self.active_at

    def _row(self, op: Op) -> dict[str, Any]:
        return {**(op.own or {}), "op": op.call, "site": op.site}

    def open_own_ops(self) -> list[dict[str, Any]]:
        """A send or recv is known to be unfinished only while someone waits for it."""
        waited = [op for op in list(self._unfinished) if op.own and op.waited_since]
        return [{**self._row(op), "at": op.waited_since / 1e9} for op in waited]

    def has_unfinished(self, from_ns: int, until_ns: int) -> bool:
        return any(from_ns <= op.start <= until_ns for op in list(self._unfinished))

    def sweep(self) -> None:
        """Let go of ops that nobody waits for in Python, since a Work keeps its tensors alive."""
        now = clock()
        unfinished = list(self._unfinished)
        excess = len(unfinished) - _MOST_UNFINISHED
        for index, op in enumerate(unfinished):
            age, work = now - op.start, op.work
            if op.waited_since or op.watched or age < 20 * _MS:
                continue
            if work is not None and work.is_completed():
                self.finish(op, now, False, _failure_of(work) if op.call is None else None)
            elif work is not None and op.call is not None and age > 1000 * _MS:
                key = id(work)
                op.ref, op.work = weakref.ref(work, lambda _, key=key: self._by_work.pop(key, None)), None  # type: ignore[misc]
            elif index < excess or (op.ref and op.ref() is None and age > 60_000 * _MS):
                self.finish(op, None, False)

    def _ring(self) -> None:
        self._resting = False
        with contextlib.suppress(RuntimeError):
            self._alarm.release()

    def _watch(self) -> None:
        while not self._stopped:
            # Set before looking, so that an op that is issued meanwhile rings.
            self._resting = True
            now = clock()
            youngest = 0
            for op in list(self._watched):
                work = op.work
                if work is not None and work.is_completed():
                    self.finish(op, now, True, _failure_of(work))
                else:
                    youngest = op.start
            op = work = None  # type: ignore[assignment]
            if not youngest:
                self._alarm.acquire()
                time.sleep(0.0005)
            elif (age_s := (now - youngest) / 1e9) < 1:
                self._resting = False
                time.sleep(min(0.002, max(0.0005, age_s / 10)))
            else:
                self._alarm.acquire(timeout=min(0.05, age_s / 500))

    def stop(self) -> None:
        self._stopped = True
        self._ring()
        self._thread.join(0.2)
        for op in list(self._unfinished):
            work = op.work
            if work is not None and op.call is None and work.is_completed():
                self.finish(op, clock(), op.watched, _failure_of(work))
            elif op.own and not op.waited_since:
                self.finish(op, None, False)
            op.work = None


def _failure_of(work: Any) -> Exception | None:
    try:
        work.get_future().value()
    except Exception as error:
        return error.with_traceback(None)
    return None


def storage_of(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return 0
