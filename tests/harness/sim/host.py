"""What the host's readers would find for the ranks of a trace. A method stands for the reader of its name."""

from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

from fr_otel.host.connections import Connection
from fr_otel.host.system_calls import Call
from fr_otel.host.usage import Counts, Task, Usage
from fr_otel.model.snapshot import KernelView
from tests.harness.sim.hook import JOINED_S, pid_of


class Rates(NamedTuple):
    """What a thread or a child uses in a second, and the call that it is seen in."""

    cpu: float = 0.0
    wakes: float = 0.0
    read: float = 0.0
    written: float = 0.0
    sent: float = 0.0
    call: str = "unknown"
    waits_on: tuple[str, ...] = ()


_COMPUTES = Rates(0.97, 30)
_SOCKET, _LOGGERS_SOCKET = "socket:[1]", "socket:[2]"
_TRAINING_THREAD = {
    "compute": _COMPUTES,
    "gil": _COMPUTES,
    "write": Rates(0.05, 200, written=5e6, call="transfer", waits_on=("/ckpt/shard",)),
    "read": Rates(0.05, 200, read=5e6, call="transfer", waits_on=("/data/shard",)),
    "upload": Rates(0.004, 80, sent=5e6, call="transfer", waits_on=(_SOCKET,)),
    "thread": Rates(call="lock"),
    "child": Rates(call="poll"),
    "sleep": Rates(call="sleep"),
    "poll": Rates(0.001, 10, call="sleep"),
    "reply": Rates(call="transfer", waits_on=(_SOCKET,)),
    "lock": Rates(call="lock"),
    "stop": Rates(),
    "op": Rates(call="lock"),
    # A host that waits for its GPU spins.
    "sync": Rates(1.0, 10),
}
_BACKGROUND = {
    "logger": Rates(0.004, 4, written=300, sent=2e3, call="poll"),
    "proxy": Rates(1.0, 10),
    "monitor": Rates(0.002, 2, call="poll"),
}
# A monitor is a child process, which reads /proc in a burst this often.
_BURST_EVERY_S, _BURST_BYTES, _BURST_CPU_S = 5.0, 400e3, 0.03
# A rank's process is this old at time 0.
_START_UP_S = JOINED_S + 4.0


class Host:
    """`blind` names the readers that find nothing, as py-spy does without the right to ptrace."""

    def __init__(self, trace, hooks, clock, sockets, blind=()):
        self._sockets = sockets
        self._trace, self._clock, self._blind = trace, clock, blind
        self._hooks = {pid_of(hook.own.rank): hook for hook in hooks}

    def answer(self, function, *args):
        name = function.__name__
        # The job's source is real.
        if name in ("blocks_around", "branches_around"):
            return function(*args)
        return getattr(self, name)(*args)

    def _span(self, pid):
        return self._hooks[pid].own.span_at(self._clock.now)

    def is_stopped(self, pid):
        return self._span(pid).how == "stop"

    def spy_on(self, pid):
        return (
            "py-spy may not read it"
            if "spy_on" in self._blind or pid not in self._hooks
            else self._span(pid).stack
        )

    def ask_worker_server(self, path, request):
        pid = pid_of(int(path.removeprefix("rank-")))
        answers = (
            request in ("ring", "status")
            and "ask_worker_server" not in self._blind
            and not self.is_stopped(pid)
        )
        return self._hooks[pid].ring(self._clock.now) if answers else None

    def name_of(self, pid):
        return "python"

    def kernel_view(self, pid, thread):
        runs = pid in self._hooks and _TRAINING_THREAD[self._span(pid).how].cpu > 0.5
        return KernelView("R" if runs else "S", "", "", None)

    def HealthMonitor(self):
        return SimpleNamespace(read=self.read)

    def read(self, *_):
        return ()

    def sockets_of(self, pids):
        return None if "sockets_of" in self._blind else self._sockets(self._clock.now)

    def port_counts(self):
        return ()

    def ras_signals(self, *_):
        return ()

    def throttle_reasons(self, gpu):
        return ()

    def _seconds(self, pid):
        """For how long the training thread has done each thing, and how often it has begun something."""
        now, spent = self._clock.now, {}
        spans = [span for span in self._hooks[pid].own.spans if span.at <= now]
        for span, later in pairwise((*spans, spans[-1]._replace(at=now))):
            spent[span.how] = spent.get(span.how, 0.0) + later.at - span.at
        return spent, len(spans)

    def _in_ops_s(self, pid):
        """For how long the rank's GPU has been in ops. NCCL's proxy spins meanwhile."""
        now, total_s, until = self._clock.now, 0.0, 0.0
        for call in self._hooks[pid].own.issued(now):
            total_s += max(0.0, min(call.ended_at, now) - max(call.reached_at, until))
            until = max(until, call.ended_at)
        return total_s

    def usage(self, pid, thread):
        spent, begun = self._seconds(pid)
        used = [sum(s * _TRAINING_THREAD[how][n] for how, s in spent.items()) for n in range(5)]

        def task(number, age_s, cpu_s, wakes, read, written, rates, name=None):
            seen = (Call.UNKNOWN, ()) if "ptrace" in self._blind else (Call(rates.call), rates.waits_on)
            holds = (f"pid:{number}",) if name else ()
            return Task(number, age_s, Counts(cpu_s, 0.0, int(wakes), read, written), *seen, name, holds)

        now, span = self._clock.now, self._span(pid)
        if "usage" in self._blind or self._hooks[pid].own.end.at <= now:
            return None
        own = _TRAINING_THREAD[span.how]
        own = own._replace(waits_on=(f"pid:{pid + 2}",)) if span.how == "child" else own
        cpu_s, wakes = 4.0 + used[0] + 2e-5 * begun, used[1] + begun
        tasks = [task(pid, _START_UP_S + now, cpu_s, wakes, *used[2:4], own)]
        if span.how in ("thread", "child"):
            age_s, name = now - span.at, "worker" if span.how == "child" else None
            tasks.append(task(pid + 1 + bool(name), age_s + 0.01, age_s, 30 * age_s, 0, 0, _COMPUTES, name))
        connections = {_SOCKET: Connection("10.0.3.9:443", 443, int(used[4]), 0)}
        ran_s = _START_UP_S + now - spent.get("stop", 0.0)
        for number, kind in enumerate(self._trace.program.background, pid + 10):
            rates, is_child = _BACKGROUND[kind], kind == "monitor"
            busy_s = self._in_ops_s(pid) if kind == "proxy" else ran_s
            cpu_s, wakes, read, written, sent = (busy_s * rate for rate in rates[:5])
            bursts = (1 + ran_s // _BURST_EVERY_S) * is_child
            cpu_s, read = cpu_s + bursts * _BURST_CPU_S, read + bursts * _BURST_BYTES
            tasks.append(
                task(number, _START_UP_S + now, cpu_s, wakes, read, written, rates, kind * is_child or None)
            )
            connections |= {_LOGGERS_SOCKET: Connection("10.0.7.7:443", 443, int(sent), 0)} if sent else {}
        return Usage(tuple(tasks), connections, (f"pid:{pid}", *connections))
