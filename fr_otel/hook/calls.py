"""The calls that issue ops: from which line, when, and whether they have returned.

A call to NCCL returns as soon as the op is queued. One that does not return is making a connection, for which
it needs its peers.

Most calls to NCCL get only their times and a mark. All else, such as the line, is noted for a sample of them.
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
from fr_otel.hook.torch import counts, cuda, new_groups, recorders
from fr_otel.hook.torch.marks import Mark, Marks
from fr_otel.hook.torch.state import tables
from fr_otel.hook.torch.timed_marks import Begun, TimedMarks
from fr_otel.sampling import FIRST_OPS, next_sampled
from fr_otel.wire import CALL

_get_ident, _time_ns, _pack = threading.get_ident, time.time_ns, CALL.pack
_capturing = cuda.capturing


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
        # How many calls may pass before the next that is sampled, and the number of the last of them.
        self.unsampled = self._counted_until = 0
        # Its numbers count collectives, and a batch of calls is one. nccl2's count every call.
        self._numbered_group = weakref.ref(group) if recorders.is_legacy_nccl("nccl") else None

    def plan_sample(self) -> None:
        """Works out how many of the next calls are not sampled. It is called in one that is."""
        seq = self._counted_until - max(0, self.unsampled) + 1
        if seq > FIRST_OPS and self._numbered_group:
            seq = counts.entered_in(self._numbered_group()) + 1
        self._counted_until = next_sampled(seq) - 1
        self.unsampled = self._counted_until - seq


class Call(Mark):
    """One call. The thread that makes it fills it in, and the hook's thread reads it."""

    target: Target
    before_ns = 0
    # 0 until it returns.
    after_ns = 0
    # -1 for an op that does not go to NCCL.
    device = -1
    # It has gone through `Calls.begin`, and so must go through `Calls.end`.
    is_detailed = False
    site: int | None = None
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
    """`begin` and `end` run on the thread that issues an op. From torch 2.14 most ops go past them."""

    def __init__(self, sites: Sites | None) -> None:
        self.sites = sites
        self.samples_all = False
        self.marks: Marks | None = None
        # The same, unless torch's own timing makes them needless for ops.
        self.op_marks: Marks | None = None
        self.timed_marks: TimedMarks | None = None
        self.targets: dict[str, Target] = {}
        # By thread.
        self.latest: dict[int, Call] = {}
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
        call.target, call.device = target, device
        earlier = self.latest.get(thread)
        if target.unsampled > 0 and earlier and earlier.after_ns and earlier.device >= 0 and not _capturing:
            target.unsampled -= 1
        else:
            self._sample(call, earlier)
        call.is_detailed = True
        if device >= 0 and self.op_marks and not _capturing:
            self.op_marks.record(device, call)
            if timed := self.timed_marks:
                call.timed = timed.op_begins(device)
        call.before_ns = _time_ns()
        self.latest[thread] = call
        return call

    def _sample(self, call: Call, earlier: Call | None) -> None:
        """Notes the details of a call that is sampled, or that is out of the ordinary."""
        target, device = call.target, call.device
        if earlier is not None and not earlier.after_ns:
            self.raised(earlier)
        if sites := self.sites:
            call.site = sites.here(3)
        if device >= 0:
            if earlier is None or earlier.device < 0:
                self._follow_thread()
                if self.device < 0:
                    self.device, self.gpu = device, cuda.uuid_of(device)
            if _capturing:
                self.captured.add(target.name)
            if not target.on_gloo:
                target.device = device
            # Sends and recvs have numbers of their own, which are not known here.
            if target.on_gloo or target.has_p2p or self.samples_all or _capturing:
                target.unsampled = 0
            else:
                target.plan_sample()
        if not target.used:
            new_groups.adding_begins()

    def end(self, call: Call) -> None:
        call.after_ns = _time_ns()
        call.arguments = None
        if not call.target.used:
            call.target.used = True
            new_groups.adding_ends()
        if call.site is not None:
            self.packed.append(_pack(call.before_ns, call.after_ns, call.site))

    def raised(self, call: Call) -> None:
        """Notes that a call has raised.

        If the recorder had made an entry for the op, nothing will ever finish it.
        """
        call.after_ns, call.arguments = _time_ns(), None
        self.failures.append((call.before_ns, call.after_ns, call.before_ns, "the call raised an exception"))
        cuda.has_orphans |= call.device >= 0

    def forget_groups(self) -> None:
        """Forgets the destroyed groups. A call that has raised must not keep its tensors."""
        self.targets.clear()
        self.last_work = None
        for call in list(self.latest.values()):
            call.arguments = None

    def mark_backward(self) -> None:
        """Where DDP's own ops cannot have marks, one is put at the start of the backward pass."""
        call = self.latest.get(_get_ident())
        device = call.device if call and call.device >= 0 else cuda.device_in_use()
        if self.op_marks and device >= 0 and not _capturing:
            start = Call()
            self.op_marks.record(device, start)
            start.before_ns = start.after_ns = _time_ns()

    def _follow_thread(self) -> None:
        if not hasattr(self._threads, "end") and threading.current_thread() is not threading.main_thread():
            self._threads.end = _ThreadEnd(self.latest)
