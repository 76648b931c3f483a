"""Models of XCCL's and torchcomms' recorders, written from their sources, for a rank of a real gloo job.

`install` puts one behind `torch.distributed`. Its ops run in order on a thread that stands for the device's
stream, and each ends when all its ranks have reached it.
"""

import collections
import json
import os
import pickle
import queue
import sys
import threading
import time
import types

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d as python_side

TIMES = ("time_discovered_started_ns", "time_discovered_completed_ns")


def in_background(function):
    threading.Thread(target=function, daemon=True).start()


class Work:
    def __init__(self, model, backend, meetings):
        self.model, self.backend, self.meetings = model, backend, meetings
        self.entries, self.number = [], 0
        self.started_ns, self.done = None, threading.Event()

    def wait(self):
        return True


class Backend:
    """A group's counters."""

    def __init__(self, group, uid):
        self.group, self.uid = group, uid
        self.collectives = self.transfers = self.ops = 0
        self.channels = collections.Counter()
        self.status = None


class Model:
    """What the recorders have in common: the ring, the stream, and a watchdog that retires."""

    config, prefix, tick_s = "xpu:xccl", "xccl", 0.1

    def __init__(self, timing=False, retire_after_s=0.0, late_durations=False, config=None):
        self.timing, self.retire_after_s, self.late_durations = timing, retire_after_s, late_durations
        self.undelivered = []
        self.config = config or self.config
        self.ring = collections.deque(maxlen=int(os.environ["TORCH_FR_BUFFER_SIZE"]))
        self.next_id, self.backends, self.unretired, self.last = 0, {}, [], None
        self.lock, self.stream = threading.RLock(), queue.SimpleQueue()
        in_background(self._run)
        in_background(self._watch)

    def backend_of(self, group):
        group = group or dist.group.WORLD
        return self.backends.setdefault(group.group_name, Backend(group, len(self.backends)))

    def _run(self):
        store = dist.FileStore("device", -1)
        while work := self.stream.get():
            work.started_ns = time.time_ns()
            for key, _ in work.meetings:
                store.add(key, 1)
            while any(store.add(key, 0) < size for key, size in work.meetings):
                time.sleep(0.005)
            work.ended_ns = time.time_ns()
            work.done.set()

    def _watch(self):
        while True:
            time.sleep(self.tick_s)
            for work in list(self.unretired):
                if work.done.is_set() and time.time_ns() - work.ended_ns >= self.retire_after_s * 1e9:
                    self.unretired.remove(work)
                    with self.lock:
                        self.retire(work)

    def retire(self, work):
        work.backend.status["last_completed_collective"] = work.number
        for entry in work.entries:
            entry.update(self.discovered(work), retired=True, work=None)
            if self.timing:
                took_ms = (work.ended_ns - work.started_ns) / 1e6
                if self.late_durations:
                    self.undelivered.append((entry, took_ms))
                else:
                    entry["duration_ms"] = took_ms

    def discovered(self, work):
        started = time.time_ns() if self.timing and work.started_ns else None
        ended = time.time_ns() + 1 if work.done.is_set() else None
        state = "completed" if ended else "started" if started else "scheduled"
        return {**dict(zip(TIMES, (started, ended), strict=True)), "state": state}

    def record(self, backend, name, tensor=None, work=None, is_p2p=False):
        sizes, dtypes = ([], []) if tensor is None else ([list(tensor.shape)], ["Float"])
        group = backend.group
        entry = {"record_id": self.next_id, "pg_id": backend.uid, "op_id": backend.ops, "is_p2p": is_p2p}
        entry |= {"process_group": (group.group_name, group.group_desc), "work": work}
        entry |= {"collective_seq_id": backend.collectives, "p2p_seq_id": backend.transfers}
        entry |= {"profiling_name": f"{self.prefix}:{name}", "time_created_ns": time.time_ns()}
        entry |= {
            "input_sizes": sizes,
            "output_sizes": sizes,
            "input_dtypes": dtypes,
            "output_dtypes": dtypes,
        }
        entry |= {"state": "scheduled", **dict.fromkeys(TIMES), "retired": False, "timeout_ms": 600_000}
        with self.lock:
            self.next_id += 1
            self.ring.append(entry)
            backend.status = backend.status or {
                "last_enqueued_collective": -1,
                "last_completed_collective": -1,
            }
        if work:
            work.entries.append(entry)
        return entry

    def enqueue(self, work, number):
        work.backend.status["last_enqueued_collective"] = work.number = number
        self.last = work
        self.unretired.append(work)
        self.stream.put(work)
        return work

    def collective(self, group, name, tensor):
        backend = self.backend_of(group)
        backend.collectives += 1
        backend.ops += 1
        group = backend.group
        work = Work(self, backend, [(f"{group.group_name}/{backend.collectives}", group.size())])
        self.record(backend, name, tensor, work)
        return self.enqueue(work, backend.collectives)

    def transfer(self, group, tensor, *parts):
        """One send or recv, or a batch. Each part is (op, peer)."""
        backend = self.backend_of(group)
        own, work = backend.group.rank(), Work(self, backend, [])
        backend.transfers += 1
        for op, peer in parts:
            backend.ops += 1
            ends = (own, peer) if op == "send" else (peer, own)
            backend.channels[ends] += 1
            work.meetings.append((f"{backend.group.group_name}/{ends}/{backend.channels[ends]}", 2))
            name = f"{op} {own}{'->' if op == 'send' else '<-'}{peer}"
            self.record_part(backend, name, tensor, work, batched=len(parts) > 1)
        self.close_batch(backend, work, batched=len(parts) > 1)
        return self.enqueue(work, backend.transfers)

    def record_part(self, backend, name, tensor, work, batched):
        self.record(backend, name, tensor, None if batched else work, is_p2p=True)

    def close_batch(self, backend, work, batched):
        if batched:
            self.record(backend, "coalesced", work=work)

    def synchronize(self):
        self.last.done.wait()

    def shown(self, entry):
        return {key: value for key, value in entry.items() if key != "work"}

    def dump(self, entries=True, stacks=True, only_active=False):
        assert not only_active
        with self.lock:
            statuses = {str(b.uid): dict(b.status) for b in self.backends.values() if b.status}
            found = {"entries": [self.shown(entry) for entry in self.ring]} if entries else {}
            # torch lets go of its lock between retiring an entry and giving it a duration.
            while entries and self.undelivered:
                entry, took_ms = self.undelivered.pop()
                entry["duration_ms"] = took_ms
        return pickle.dumps({"version": "2.10", "pg_config": {}, "pg_status": statuses, **found}, 2)


class Xccl(Model):
    """A dump asks the device about every entry that has not retired."""

    def shown(self, entry):
        return {**super().shown(entry), **(self.discovered(entry["work"]) if entry["work"] else {})}

    def attach(self):
        c10d._dump_xccl_trace = self.dump


class Torchcomms(Model):
    """One counter for all communicators and kinds of op, no peers, no status, and JSON only."""

    config, prefix, tick_s = "cuda:nccl", "ncclx", 0.005

    def __init__(self, prefix="ncclx", under_c10d=True, **options):
        self.prefix, self.under_c10d = prefix, under_c10d
        super().__init__(timing=True, **options)

    def name_of(self, group):
        return group.group_name if self.under_c10d else group.group_desc

    def record(self, backend, name, tensor=None, work=None, is_p2p=False):
        with self.lock:
            entry = super().record(backend, name.partition(" ")[0], tensor, work)
            entry |= {"collective_seq_id": entry["record_id"], "p2p_seq_id": 0, "pg_id": 0}
            entry["process_group"] = (self.name_of(backend.group), self.prefix)

    def record_part(self, backend, name, tensor, work, batched):
        if not batched:
            self.record(backend, name, tensor, work)

    def close_batch(self, backend, work, batched):
        if batched:
            self.record(backend, "batch_op_issue", work=work)

    def dump_json(self, include_completed=True):
        with self.lock:
            entries = [{**self.shown(e), **{name: e[name] or 0 for name in TIMES}} for e in self.ring]
        config = {}
        for group in (backend.group for backend in list(self.backends.values())):
            ranks = str(dist.get_process_group_ranks(group)).replace(" ", "")
            config[self.name_of(group)] = {"name": self.name_of(group), "desc": self.prefix, "ranks": ranks}
        top = {
            "version": "2.10",
            "pg_config": config,
            "pg_status": {},
            **({"entries": entries} if entries else {}),
        }
        return json.dumps(top, separators=(",", ":"))

    def attach(self):
        def hook(max_entries=2048, isolated=False):
            assert not isolated
            return types.SimpleNamespace(dump_json=self.dump_json, size=lambda: self.next_id)

        sys.modules["torchcomms"] = types.ModuleType("torchcomms")
        sys.modules["torchcomms.hooks"] = types.SimpleNamespace(FlightRecorderHook=hook)
        # To the hook it looks switched on, while torch itself goes on making gloo groups.
        asker = "fr_otel.hook.torch.recorders"
        python_side._use_torchcomms_enabled = lambda: (
            self.under_c10d and sys._getframe(1).f_globals["__name__"] == asker
        )


def install(kind, **options):
    """Before `init_process_group("gloo")`."""
    model = {"xccl": Xccl, "torchcomms": Torchcomms}[kind](**options)
    model.attach()
    group_type = c10d.ProcessGroup
    group_type.allreduce = lambda group, tensors, _: model.collective(group, "all_reduce", tensors[0])
    group_type.send = lambda group, tensors, peer, _: model.transfer(group, tensors[0], ("send", peer))
    group_type.recv = lambda group, tensors, peer, _: model.transfer(group, tensors[0], ("recv", peer))
    python_side.BackendConfig.__repr__ = lambda _: model.config
    return model
