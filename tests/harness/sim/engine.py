"""Plays a program to its end, or until no rank can go on, and keeps what each rank did and when.

On gloo a thread blocks in its op. On NCCL the host runs ahead of a GPU that works in order. What never
happens has the time `math.inf`, so whether the program ends is known before any agent has seen it.
"""

import math
import os
from bisect import bisect_right
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from fr_otel.model.record import Frame, Kind
from tests.harness.sim.program import Killed, Me, Op, Spawn, Step, Sync, Wait, Work

START_NS = 1_760_000_000 * 10**9
TIMEOUT_S = 600.0
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
# The share of a kernel's time that the host needs to launch it.
_LAUNCH_SHARE = 0.3
_CALL_S = 1e-5
_CLOSED = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.1]:4242"
_BOOTSTRAP = Frame("_bootstrap", "/env/lib/python3.11/threading.py", 1000)
_HERE = os.path.dirname(__file__)


class Span(NamedTuple):
    """What the training thread does from `at` until its next span. `how` may also be `op` or `sync`."""

    at: float
    how: str
    stack: tuple[Frame, ...]
    declared_s: float | None = None


@dataclass(slots=True, eq=False)
class Call:
    """One rank's part in an op."""

    op: Op
    group: str
    peer: int | None
    # Its number among the group's collectives, or on its channel.
    seq: int
    step: int | None
    stack: tuple[Frame, ...]
    in_background: bool
    issued_at: float
    reached_at: float
    # All ranks' parts in it, by rank.
    parts: dict
    ended_at: float = math.inf
    # When its thread began to wait for it.
    waited_at: float = math.inf
    error: str | None = None
    is_decided: bool = False

    @property
    def kind(self):
        return Kind.COLLECTIVE if self.peer is None else Kind(self.op.name)

    def shapes(self, members):
        part = self.op.shape
        whole = (part[0] * members, *part[1:])
        return {"all_gather": (part, whole), "reduce_scatter": (whole, part)}.get(self.op.name, (part, part))


class End(NamedTuple):
    at: float = math.inf
    exit_code: int | None = None
    signal: str | None = None
    exception: str | None = None
    traceback: tuple[Frame, ...] = ()


@dataclass
class RankTrace:
    rank: int
    # The names of its groups, by their descriptions.
    groups: dict[str, str]
    spans: list[Span] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    # When each kernel was launched, began and ended.
    kernels: list[tuple[float, float, float]] = field(default_factory=list)
    end: End = field(default_factory=End)

    def span_at(self, at):
        return self.spans[max(0, bisect_right(self.spans, at, key=attrgetter("at")) - 1)]

    def issued(self, at):
        return self.calls[: bisect_right(self.calls, min(at, self.end.at), key=attrgetter("issued_at"))]


class Trace:
    """A program's whole run. `numbers` gives each of the program's ranks the number that it has in the job.

    With `launcher_s`, the launcher ends all ranks that long after one has crashed. Without `notices_exits`, a
    rank that ends closes no connection.
    """

    def __init__(self, program, backend="gloo", numbers=None, launcher_s=None, notices_exits=True):
        self.program, self.backend, self.size = program, backend, program.layout.size
        self.numbers = numbers = numbers or range(self.size)
        self.faulty = {numbers[rank] for rank in program.faulty}
        self.groups, self.ranks = {}, [RankTrace(rank, {}) for rank in range(self.size)]
        selves = [Me(rank, self.size, {}) for rank in range(self.size)]
        for name, (desc, members) in program.layout.groups().items():
            self.groups[name] = desc, tuple(sorted(numbers[rank] for rank in members))
            for rank in members:
                self.ranks[numbers[rank]].groups[desc], selves[rank].groups[desc] = name, members
        self._meetings, self._free_at, self._counts, self._waiting = {}, Counter(), Counter(), {}
        self._ready = deque(self._thread(self.ranks[numbers[me.rank]], me, program.main) for me in selves)
        self._run(notices_exits and backend == "gloo")
        for rank in self.ranks:
            rank.calls.sort(key=attrgetter("issued_at"))
        crashed_at = min((r.end.at for r in self.ranks if r.end.exit_code != 0), default=math.inf)
        for rank in self.ranks if launcher_s else ():
            if rank.end.at > crashed_at + launcher_s:
                rank.end = End(crashed_at + launcher_s, signal="SIGTERM")

    @property
    def ends_at(self):
        return max(rank.end.at for rank in self.ranks)

    @property
    def last_change_at(self):
        """From then on nothing new happens to any training thread."""
        times = [0.0]
        for rank in self.ranks:
            times += (
                rank.spans[-1].at,
                rank.end.at,
                *(call.ended_at for call in rank.calls if not call.in_background),
            )
        return max(at for at in times if at < math.inf)

    def members(self, call):
        return self.groups[call.group][1] if call.peer is None else (*call.parts, call.peer)

    def _run(self, notices_exits):
        while self._ready or self._waiting:
            while self._ready:
                thread = self._ready.popleft()
                if call := next(thread, None):
                    self._waiting[call] = thread
            # No thread can go on. On gloo an op fails once a rank that it lacks has gone.
            failing = {call: self._lost_peer_at(call) for call in self._waiting if notices_exits}
            first = min(failing, key=failing.get, default=None)
            if first and failing[first] < math.inf:
                self._decide(first, failing[first], _CLOSED)
            else:
                for call in list(self._waiting):
                    self._decide(call, math.inf)

    def _lost_peer_at(self, call):
        # A rank that has come, and gone again, has broken the op too.
        members = self.members(call)
        return max(call.issued_at, min(self.ranks[rank].end.at for rank in members)) + 0.005

    def _decide(self, call, at, error=None):
        call.ended_at, call.error, call.is_decided = at, error, True
        if thread := self._waiting.pop(call, None):
            self._ready.append(thread)

    def _issue(self, own, op, stack, host, gpu, in_background):
        group, peer = own.groups[op.group], None if op.peer is None else self.numbers[op.peer]
        route = None if peer is None else (own.rank, peer) if op.name == "send" else (peer, own.rank)
        lane = group, route
        self._counts[own.rank, lane] = seq = self._counts[own.rank, lane] + 1
        parts = self._meetings.setdefault((lane, seq), {})
        step = len(own.steps) - 1 if own.steps else None
        parts[own.rank] = call = Call(op, group, peer, seq, step, stack, in_background, host, gpu, parts)
        own.calls.append(call)
        if op.fails_after_s:
            self._decide(call, host + op.fails_after_s, _CLOSED)
        elif len(parts) == (2 if route else len(self.groups[group][1])):
            calls = list(parts.values())
            forms = {(c.op.name, c.op.dtype, c.op.name == "all_to_all" or c.op.shape) for c in calls}
            agree = (route or len(forms) == 1) and not any(c.is_decided for c in calls)
            began_at = max(self._free_at[lane], *(c.reached_at for c in calls)) if agree else math.inf
            self._free_at[lane] = ended_at = began_at + max(c.op.transfer_s for c in calls)
            for one in calls if ended_at < math.inf else ():
                self._decide(one, ended_at)
        return call

    def _thread(self, own, me, main, host=0.0, in_background=False):
        """Runs one thread of a rank, and yields each call whose end it has to know before it can go on."""
        code, spans = main(me), [] if in_background else own.spans
        on_gpu, gpu, pending, error, stack = self.backend != "gloo", host, [], None, ()
        spans.append(Span(host, "compute", ()))
        while host < math.inf:
            try:
                item, error = code.throw(error) if error else next(code), None
            except BaseException as raised:
                if gpu > host and isinstance(raised, StopIteration):
                    spans.append(Span(host, "sync", stack))
                    host = gpu
                own.end = own.end if in_background else _end(raised, host, spans[-1].stack)
                return
            kind, awaited = type(item), ()
            stack = (*getattr(item, "inside", ()), *_stack(code, in_background))
            if kind is Work and on_gpu and item.how == "kernel":
                spans.append(Span(host, "compute", stack))
                own.kernels.append((host, began_at := max(gpu, host), gpu := began_at + item.seconds))
                host += item.launch_s or _LAUNCH_SHARE * min(item.seconds, 1.0)
            elif kind is Work:
                spans.append(
                    Span(host, "compute" if item.how == "kernel" else item.how, stack, item.declared_s)
                )
                host += item.seconds
            elif kind is Op:
                host += _CALL_S
                call = self._issue(own, item, stack, host, max(gpu, host), in_background)
                awaited = (call,) if item.blocks else pending.append(call) or ()
                stack = stack if on_gpu else (frame_in_torch(item.name), *stack)
            elif kind is Wait:
                awaited, pending = pending, []
            elif kind is Sync and gpu > host:
                spans.append(Span(host, "sync", stack))
                host = gpu
            elif kind is Step:
                own.steps.append(host)
            elif kind is Spawn:
                self._ready.append(self._thread(own, me, item.main, host, True))
            for call in awaited:
                call.waited_at = host
                if not call.is_decided:
                    yield call
                if on_gpu:
                    gpu = max(gpu, call.ended_at)
                elif host < math.inf:
                    spans.append(Span(host, "op", stack))
                    host, error = max(host, call.ended_at), error or (call.error and RuntimeError(call.error))


play = Trace


@cache
def frame_in_torch(name):
    return Frame(name, C10D, 3000)


def _stack(code, in_background):
    """The program's own frames. The simulator's ready-made programs give theirs in each instruction."""
    found = []
    while frame := getattr(code, "gi_frame", None):
        if not frame.f_code.co_filename.startswith(_HERE):
            found.append(Frame(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno))
        code = code.gi_yieldfrom
    if not found:
        return ()
    return *reversed(found), _BOOTSTRAP if in_background else Frame("<module>", found[0].file, 1)


def _end(raised, at, stack):
    if isinstance(raised, Killed):
        return End(at, signal="SIGKILL")
    if isinstance(raised, StopIteration | SystemExit):
        return End(at, getattr(raised, "code", 0) or 0)
    # These are mistakes in the simulated program, and no faults that it was given.
    if isinstance(raised, NameError | TypeError | KeyError | AttributeError | IndexError | KeyboardInterrupt):
        raise raised
    return End(at, 1, exception=f"{type(raised).__name__}: {raised}", traceback=stack)
