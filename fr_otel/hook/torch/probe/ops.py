"""The ops that the probe has seen start, until it sees them end."""

import contextlib
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from fr_otel.hook.groups import Groups
from fr_otel.hook.sites import Sites
from fr_otel.hook.torch import new_groups, shared_groups
from fr_otel.hook.torch.probe.last_op import LastOp, what_of
from fr_otel.hook.torch.probe.track import TAG_BUCKETS, Track
from fr_otel.wire import BETWEEN_OPS, IN_AN_OP, LAST_OP

_MOST_UNFINISHED = 4096
_MS = 1_000_000
_write_note = LAST_OP.pack_into

clock = time.monotonic_ns


class Op:
    """An op from its start until its row is queued. Most keep most of these defaults."""

    track: Track
    start: int
    site: int | None = None
    # What the user called, if it finishes only inside wait().
    call: str | None = None
    # The recorder's op ids that it became; or, where it has no entry, its own details.
    before = last = 0
    own: dict[str, Any] | None = None
    # In `Probe.unfinished`: the id of its Work for as long as that lives, and else its own.
    key = 0
    work: Any = None
    ref: Callable[[], Any] | None = None
    storage = 0
    watched = False
    # It is the group's first that the recorder sees.
    is_first = False
    waited_since = 0


class Probe:
    """`begin`, `issued` and `finish` run on the training thread for every op, where each call counts."""

    def __init__(self, groups: Groups, sites: Sites | None, last_op: LastOp | None = None) -> None:
        self._note = last_op.memory if last_op else None
        self._latest: Op | None = None
        self._live = groups.live
        self._tracks: dict[str, Track] = {}
        self._sites = sites
        # Rows for the hook's thread to send: the ends of recorded ops, and whole ops that have no entry.
        self.stamps: deque[tuple[Any, ...]] = deque(maxlen=50_000)
        self.own_ops: deque[dict[str, Any]] = deque(maxlen=20_000)
        self.active_at = 0
        self.unfinished: dict[int, Op] = {}
        self._watched: dict[Op, None] = {}
        self._stopped = False
        self._resting = False
        self._alarm = threading.Lock()
        self._alarm.acquire()
        self._thread = threading.Thread(target=self._watch, name="fr-otel-probe", daemon=True)
        self._thread.start()

    def begin(self, group: Any, name: str, tensor: Any, splits: bytes = b"") -> Op | None:
        """Notes an op before it is handed to gloo, which may abort the process in it.

        Returns None on another back end. `name` is the op's in the recorder, and `tensor` is its input, where
        that says how large it is.
        """
        known = self._live.get(group.group_name) or self._live.get(shared_groups.names.get(group, ""))
        if known is None:
            return None
        track = self._tracks.get(known["name"])
        if track is None or track.group is not known:
            track = self._tracks[known["name"]] = Track(known)
        if not track.on_gloo:
            return None
        op = self._latest = Op()
        op.track = track
        if name and not track.used:
            op.is_first = track.used = True
            new_groups.adding_begins()
        op.before = before = group._get_sequence_number_for_group()
        op.site = site = self._sites.here(2) if self._sites else None
        op.start = start = clock()
        if self._note is not None:
            seq = before - track.transfers + 1 if name and track.counted else 0
            elements, dtype = -1, None
            if type(tensor) is list:
                tensor = tensor[0] if len(tensor) == 1 else None
            if tensor is not None:
                elements, dtype, seq = tensor.numel(), tensor.dtype, 0 if tensor.is_sparse else seq
            what = track.notes.get((name, dtype))
            if what is None:
                what = track.notes[name, dtype] = what_of(track.key, name, dtype)
            _write_note(
                self._note, 0, IN_AN_OP, seq, start, -1 if site is None else site, elements, what + splits
            )
        return op

    def left(self, op: Op) -> None:
        if self._latest is op and not self.unfinished and self._note is not None:
            self._note[0] = BETWEEN_OPS

    def issued(self, op: Op, work: Any, polled: bool) -> None:
        op.work = work
        op.key = key = id(work)
        self.unfinished[key] = op
        if polled:
            op.watched = True
            self._watched[op] = None
            if self._resting:
                self._ring()

    def describe_p2p(self, op: Op, tensor: Any, peer: int | None, tag: int) -> None:
        op.own = {"key": op.track.key, "start_ns": time.time_ns(), "tag": tag % TAG_BUCKETS}
        op.own.update(shape=tuple(tensor.shape), dtype=str(tensor.dtype))
        op.track.transfers += 1
        self._number(op, peer)
        self.active_at = op.start

    def describe_barrier(self, op: Op, timeout_s: float) -> None:
        """Notes a monitored barrier, which has no Work, and takes up numbers that the op ids do not show."""
        track = op.track
        if track.group["since_ns"]:
            op.own = {"key": track.key, "start_ns": time.time_ns(), "seq": op.before - track.transfers + 1}
            op.own["timeout_s"] = timeout_s
            op.waited_since = self.active_at = op.start
            track.counted = False
            self._file_without_work(op)

    def _file_without_work(self, op: Op) -> None:
        op.key = id(op)
        self.unfinished[op.key] = op

    def _number(self, op: Op, peer: int | None) -> None:
        assert op.own is not None
        seq = 0 if peer is None else op.track.next_message(op.call, peer, op.own["tag"])
        op.own.update(peer=peer, seq=seq)

    def ops_writing(self, tensor: Any) -> list[Op]:
        waited = [op for op in list(self.unfinished.values()) if op.storage]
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
        before = op.waited_since - op.start
        late = before > 5 * _MS and now - op.waited_since < max(_MS, before // 10)
        self.finish(op, now, not late, error)

    def finish(self, op: Op, now: int | None, exact: bool, error: BaseException | None = None) -> None:
        # Several threads may see the same end, and one wins here.
        if self.unfinished.pop(op.key, None) is None:
            return
        op.key = 0
        op.work = op.ref = text = None
        if op.watched:
            self._watched.pop(op, None)
        if error is None:
            self.left(op)
        else:
            text = f"{type(error).__name__}: {str(error)[:400]}"
        duration = None if now is None else now - op.start
        if op.own is None:
            self.stamps.append((op.track.key, op.before, op.last, duration, exact, op.call, op.site, text))
        else:
            self.own_ops.append({**self._row(op), "duration_ns": duration, "exact": exact, "error": text})
            self.active_at = now or self.active_at

    def _row(self, op: Op) -> dict[str, Any]:
        return {**(op.own or {}), "op": op.call, "site": op.site}

    def open_own_ops(self) -> list[dict[str, Any]]:
        """Returns the sends and recvs that a thread waits for. Only those are known to be unfinished."""
        waited = [op for op in list(self.unfinished.values()) if op.own and op.waited_since]
        return [{**self._row(op), "at": op.waited_since / 1e9} for op in waited]

    def has_unfinished(self, from_ns: int, until_ns: int) -> bool:
        return any(from_ns <= op.start <= until_ns for op in list(self.unfinished.values()))

    def sweep(self) -> None:
        """Lets go of ops that nobody waits for in Python, since a Work keeps its tensors alive."""
        now = clock()
        unfinished = list(self.unfinished.values())
        excess = len(unfinished) - _MOST_UNFINISHED
        for index, op in enumerate(unfinished):
            age, work = now - op.start, op.work
            if op.waited_since or op.watched or age < 20 * _MS:
                continue
            if work is not None and work.is_completed():
                self.finish(op, now, False, _failure_of(work) if op.call is None else None)
            elif work is not None and op.call is not None and age > 1000 * _MS:
                op.ref, op.work = weakref.ref(work, functools.partial(self._work_died, op.key)), None
            elif index < excess or (op.ref and op.ref() is None and age > 60_000 * _MS):
                self.finish(op, None, False)
        if len(self._tracks) > len(self._live):
            for name in self._tracks.copy().keys() - self._live.copy().keys():
                self._tracks.pop(name, None)

    def _work_died(self, key: int, _ref: object) -> None:
        """Forgets a Work that has been freed, since its id may be another's from now on."""
        if op := self.unfinished.pop(key, None):
            self._file_without_work(op)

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
        self.let_go()

    def let_go(self) -> None:
        """Lets go of every op's Work, which keeps its group's sockets open."""
        for op in list(self.unfinished.values()):
            work = op.work
            if work is not None and op.call is None and work.is_completed():
                self.finish(op, clock(), op.watched, _failure_of(work))
            elif op.own and not op.waited_since:
                self.finish(op, None, False)
            op.work = None
            if not op.waited_since:
                self.unfinished.pop(op.key, None)
            self._watched.pop(op, None)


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
