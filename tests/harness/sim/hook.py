"""The messages that a rank's hook would send, read off its trace. On gloo it has the probe, on NCCL marks."""

import json
import math
import pickle
from functools import cache

from fr_otel import wire
from fr_otel.text import rank_ranges
from tests.harness.sim.engine import TIMEOUT_S, frame_in_torch
from tests.harness.sim.recorder import dump_of, ns, numbered

HEARTBEAT_S = 0.6
# A rank has been in the job for this long before time 0.
JOINED_S = 60.0
_DUMP_EVERY_S, _STILL_S, _RING = 1.5, 0.7, 2000
_RUNS_PYTHON = ("compute", "read", "write")


def pid_of(rank):
    return 4000 + 100 * rank


def _rows(stack):
    return [[frame.function, frame.file, frame.line] for frame in stack]


@cache
def _as_in_a_dump(frame):
    return {"name": frame.function, "filename": frame.file, "line": frame.line}


class Hook:
    """Holds what has been sent. `zero_at` and `zero_ns` are what its node's clocks read at time 0."""

    def __init__(self, trace, rank, zero_at, zero_ns):
        self.trace, self.own, self.must_dump = trace, trace.ranks[rank], True
        self._zero_at, self._zero_ns, self._gloo = zero_at, zero_ns, trace.backend == "gloo"
        self._op_ids = {call: collectives + more for call, collectives, more in numbered(self.own.calls)}
        self._sites, self._sent = {}, {}
        self._sites_sent = self._issued = self._steps = 0
        self._unended = []
        self._progress_at = self._dumped_at = 0.0
        self._behind = None

    def is_silent(self, at):
        return self.own.span_at(at).how in ("gil", "stop")

    def hello(self, run, node, local_ranks):
        rank = self.own.rank
        hello = {"type": "hello", "rank": rank, "world_size": self.trace.size, "host": f"node-{node}"}
        hello |= {"pid": pid_of(rank), "run": run, "attempt": "0-00000000", "node_rank": node}
        hello |= {"local_ranks": list(local_ranks), "local_rank": rank - local_ranks[0], "ring_size": _RING}
        hello |= {"since_ns": ns(-JOINED_S, self._zero_ns), "torch": "2.13.0", "point": "tcp://node-0:29500"}
        hello["worker_socket"] = f"rank-{rank}"
        groups = [
            {"event": "ready", "name": name, "key": name, "desc": desc, "backends": [self.trace.backend]}
            | {"ranks": rank_ranges(self.trace.groups[name][1]), "timeout_s": TIMEOUT_S}
            | {"since_ns": self._zero_ns}
            for desc, name in self.own.groups.items()
        ]
        identity = {"type": "identity", "run": run, "attempt": "0-00000000"}
        return hello, [(identity, b""), ({"type": "news", "groups": groups}, b"")]

    def ring(self, at):
        return json.dumps(dump_of(self.trace, self.own.rank, at, ring=_RING, zero_ns=self._zero_ns)).encode()

    def stacks(self, at):
        """The answer when the agent asks for the ring with each op's stack."""
        calls = [call for call in self.own.issued(at) if call.peer is None or not self._gloo]
        made = dump_of(self.trace, self.own.rank, at, ring=_RING, zero_ns=self._zero_ns)
        for raw in made["entries"]:
            call = calls[raw["record_id"]]
            raw["frames"] = list(map(_as_in_a_dump, (frame_in_torch(call.op.name), *call.stack)))
        about = {"type": "stacks", "recorder": self.trace.backend, "taken_ns": ns(at, self._zero_ns)}
        return [(about, pickle.dumps(made, 2))]

    def tick(self, at):
        frames = self._news(at)
        changed = self._progress_at > self._dumped_at
        if self.must_dump or (changed and at - self._dumped_at >= _DUMP_EVERY_S):
            about = {"type": "dump", "recorder": self.trace.backend, "probe": self._gloo}
            about |= {"taken_at": self._zero_at + at, "taken_ns": ns(at, self._zero_ns)}
            about |= {"server_request": "ring" if self._gloo else "status", "server_gives_ring": self._gloo}
            frames.append((about, self.ring(at)))
            self.must_dump, self._dumped_at = False, at
        state = self._state(at)
        changes = {name: value for name, value in state.items() if self._sent.get(name, ...) != value}
        self._sent |= changes
        times = {"at": self._zero_at + at, "progress_at": self._zero_at + self._progress_at}
        return [
            *frames,
            ({"type": "report", "unread": 0, **times, **changes, "sites": self._new_sites()}, b""),
        ]

    def bye(self):
        """A rank that a signal ends says nothing."""
        end = self.own.end
        if end.signal:
            return []
        self.must_dump = True
        bye = {"type": "bye", "reason": "exit", "at_ns": ns(end.at, self._zero_ns)}
        bye |= {"exception": end.exception, "traceback": _rows(end.traceback)} if end.exception else {}
        return [*self.tick(end.at), *(self.stacks(end.at) if end.exception else ()), (bye, b"")]

    def _site(self, call):
        return self._sites.setdefault(
            call.stack[len(call.op.inside) :][:1] or call.stack[:1], len(self._sites)
        )

    def _new_sites(self):
        new, self._sites_sent = list(self._sites)[self._sites_sent :], len(self._sites)
        return [_rows(site)[0] for site in new]

    def _news(self, at):
        own, news = self.own, {"steps": [], **({"stamps": [], "ops": []} if self._gloo else {})}
        while self._steps < len(own.steps) and (began_at := own.steps[self._steps]) <= at:
            news["steps"].append([self._steps, ns(began_at, self._zero_ns), self._zero_at + began_at])
            self._steps += 1
        new = own.issued(at)[self._issued :]
        self._issued += len(new)
        ended = [call for call in (*self._unended, *new) if call.ended_at <= at]
        self._unended = [call for call in (*self._unended, *new) if call.ended_at > at]
        self._progress_at = max(
            [self._progress_at, *(c.issued_at for c in new), *(c.ended_at for c in ended)]
        )
        for call in ended if self._gloo else ():
            took_ns, op_id = round((call.ended_at - call.issued_at) * 1e9), self._op_ids[call]
            if call.peer is None:
                stamp = call.group, op_id - 1, op_id, took_ns, True, None, self._site(call), call.error
                news["stamps"].append(stamp)
            else:
                news["ops"].append(
                    {**self._row(call), "duration_ns": took_ns, "exact": True, "error": call.error}
                )
        packed = b"".join(wire.CALL.pack(*self._around(c), self._site(c)) for c in new if not self._gloo)
        if not (packed or any(news.values())):
            return []
        return [({"type": "news", **news, "sites": self._new_sites()}, packed)]

    def _around(self, call):
        return ns(call.issued_at, self._zero_ns) - 1000, ns(call.issued_at, self._zero_ns) + 1000

    def _row(self, call):
        row = {"key": call.group, "op": call.op.name, "seq": call.seq, "site": self._site(call)}
        row |= {"start_ns": ns(call.issued_at, self._zero_ns), "shape": call.op.shape, "dtype": call.op.dtype}
        return {**row, "peer": self.trace.groups[call.group][1].index(call.peer)}

    def _state(self, at):
        span, still_s = self.own.span_at(at), at - self._progress_at
        state = {"every_s": HEARTBEAT_S, "initialized": True, "unrecorded": [], "probe": self._gloo}
        state |= {"current": self._progress_at <= self._dumped_at, "step_is_counted": bool(self.own.steps)}
        state |= {"stack": _rows(span.stack), "thread": pid_of(self.own.rank), "handling": None}
        state["threads"] = [("Thread-1", _rows(c.stack)) for c in self._unended if c.in_background][:1]
        state["position"] = 0 if still_s < 0.5 else -int(at * 10) if span.how in _RUNS_PYTHON else 2
        block = {"reason": "declared", "seconds": span.declared_s, "began_at": self._zero_at + span.at}
        ended = [{"ended_at": self._zero_at + at, **old} for old in self._sent.get("expected", ())]
        state["expected"] = [block] if span.declared_s else ended
        waited = (call for call in self._unended if call.peer is not None and call.waited_at <= at)
        state["open_ops"] = [
            {**self._row(c), "at": self._zero_at + c.waited_at} for c in waited if self._gloo
        ]
        return state if self._gloo else state | self._gpu_state(at, still_s)

    def _gpu_state(self, at, still_s):
        marked = self._unended if still_s >= _STILL_S else ()
        state = {
            "gpu": f"GPU-{self.own.rank}",
            "marks": [(*self._around(c), c.reached_at <= at) for c in marked],
        }
        # The hook records an event behind all that is queued, and another once the GPU has passed it.
        issued = [call for call in self.own.issued(at) if not call.in_background]
        if issued and at - issued[-1].issued_at < _STILL_S:
            self._behind = None
        elif self._behind is None or self._behind[1] <= at:
            ends = [end for launched_at, _, end in self.own.kernels if launched_at <= at][-1:]
            ends += (call.ended_at for call in issued if call.waited_at <= at)
            self._behind = (at, done_at) if (done_at := max(ends, default=-math.inf)) > at else None
        return state | {"gpu_behind_since": self._behind and self._zero_at + self._behind[0]}
