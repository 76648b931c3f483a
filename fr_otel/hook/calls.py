"""The calls that issue ops: from which line, when, and whether they have returned.

A call to NCCL returns as soon as the op is queued. One that does not return is making a connection, for which
it needs its peers.
"""

import os
import threading
import time
import weakref
from collections import deque
from types import CodeType
from typing import Any

from fr_otel.hook.groups import backends_of_group, is_nccl
from fr_otel.hook.sites import Sites
from fr_otel.hook.torch import cuda, new_groups
from fr_otel.hook.torch.marks import KEPT, Marks
from fr_otel.hook.torch.state import tables
from fr_otel.hook.torch.timed_marks import Begun, TimedMarks
from fr_otel.wire import CALL

_get_ident, _time_ns, _pack = threading.get_ident, time.time_ns, CALL.pack


class Target:
    """What the calls on one process group have in common."""

    def __init__(self, group: Any) -> None:
        backends = backends_of_group(group)
        self.name: str = tables().pg_names.get(group, "")
        self.on_gloo = "gloo" in backends
        self.on_nccl = is_nccl(backends)
        # Its GPU, once an op has shown that. It stays -1 where some ops go to gloo, so each op is looked at.
        self.device = -1
        self.has_p2p = False
        # An op has been issued on it, and so NCCL has made its communicator.
        self.used = False


class Call:
    """One call. The thread that makes it fills it in, and the hook's thread reads it."""

    target: Target
    before_ns: int
    # 0 until it returns.
    after_ns = 0
    # -1 for an op that does not go to NCCL.
    device = -1
    site: int | None = None
    mark: int | None = None
    # In a step with timed marks: what `TimedMarks.op_begins` has returned.
    timed: Begun | None = None
    # torch's name of the op, and the other end of a send or recv.
    op = ""
    peer = -1
    # In their place while the call lasts: the arguments of torch's hook, which are slow to read.
    arguments: Any = None
    # Where the caller stood. torch's hooks say nothing of a call that raises, so only this shows that it did.
    code: CodeType | None = None
    instruction = 0


class _ThreadEnd:
    """Lives in a thread's own storage, and so is deleted as the thread ends."""

    def __init__(self, latest: dict[int, Call]) -> None:
        self._latest, self._thread, self._pid = latest, _get_ident(), os.getpid()

    def __del__(self) -> None:
        if _get_ident() == self._thread and os.getpid() == self._pid:
            self._latest.pop(self._thread, None)
            cuda.issuing_thread_ends()


class Calls:
    """`begin` and `end` run for every op, on the thread that issues it, so they do as little as can be."""

    def __init__(self, sites: Sites | None) -> None:
        self.sites = sites
        self.marks: Marks | None = None
        # Marks are needless for ops while torch's own timing is on.
        self.marks_ops = False
        self.timed_marks: TimedMarks | None = None
        self.targets: dict[str, Target] = {}
        # By thread.
        self.latest: dict[int, Call] = {}
        self.marked: deque[Call] = deque(maxlen=KEPT)
        # The names of the groups that have had an op in the latest graph capture.
        self.captured: set[str] = set()
        # A packed CALL for each call that has a site.
        self.packed: deque[bytes] = deque(maxlen=20_000)
        # By the wall clock: before and after the call that issued an op, and its failure. Then the error.
        self.failures: deque[tuple[int, int, int, str]] = deque(maxlen=1024)
        # gloo's calls by their Work; and by thread, the one that is being waited for and since when.
        self.works: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()
        self.has_works = False
        self.waited_for: dict[int, tuple[Call, float]] = {}
        # torch hands the caller the same object as its hook only if that is still alive.
        self.last_work: Any = None
        # The GPU of its first op, and that GPU's UUID.
        self.device = -1
        self.gpu: str | None = None
        self._threads = threading.local()

    def begin(self, target: Target, device: int) -> Call:
        call, thread = Call(), _get_ident()
        call.target = target
        earlier = self.latest.get(thread)
        if earlier is not None and not earlier.after_ns:
            self.raised(earlier)
        if sites := self.sites:
            call.site = sites.here(2)
        if device >= 0:
            call.device = device
            if not target.on_gloo:
                target.device = device
            if earlier is None or earlier.device < 0:
                self._follow_thread()
                if self.device < 0:
                    self.device, self.gpu = device, cuda.uuid_of(device)
            if cuda.capturing:
                self.captured.add(target.name)
            elif self.marks_ops:
                call.mark = self.marks.record(device)  # type: ignore[union-attr]
                self.marked.append(call)
                if (timed := self.timed_marks) and timed.wants_ops:
                    call.timed = timed.op_begins(device)
        if not target.used:
            new_groups.adding_begins()
        call.before_ns = _time_ns()
        self.latest[thread] = call
        return call

    def end(self, call: Call) -> None:
        call.after_ns = after_ns = _time_ns()
        call.arguments = None
        if not call.target.used:
            call.target.used = True
            new_groups.adding_ends()
        if call.site is not None:
            self.packed.append(_pack(call.before_ns, after_ns, call.site))

    def raised(self, call: Call) -> None:
        """If the recorder had made an entry for the op, nothing will ever finish it."""
        call.after_ns, call.arguments = _time_ns(), None
        self.failures.append((call.before_ns, call.after_ns, call.before_ns, "the call raised an exception"))
        cuda.has_orphans |= call.device >= 0

    def mark_backward(self) -> None:
        """Where DDP's own ops cannot have marks, one is put at the start of the backward pass."""
        call = self.latest.get(_get_ident())
        device = call.device if call and call.device >= 0 else cuda.device_in_use()
        if self.marks and self.marks_ops and device >= 0 and not cuda.capturing:
            start = Call()
            start.mark = self.marks.record(device)
            start.before_ns = start.after_ns = _time_ns()
            self.marked.append(start)

    def _follow_thread(self) -> None:
        if not hasattr(self._threads, "end") and threading.current_thread() is not threading.main_thread():
            self._threads.end = _ThreadEnd(self.latest)
