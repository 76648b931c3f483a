"""What a rank's hook would send, without a rank: for loads and node counts that real ones cannot reach."""

import json
import os
import struct
import time
from collections import deque

from fr_otel import wire
from fr_otel.text import rank_ranges

RING = 2000
_OPS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
_COUNTERS = (
    *(f"TCPStore__{call}" for call in ("add", "check", "compareSet", "get", "init", "set", "wait")),
    *("FlightRecorder__dump", "c10d.init_process_group", "c10d.new_group"),
)


class TorchPickler:
    """Writes as torch's C++ does, which keeps only strings in the memo. Python's form loads more slowly."""

    def __init__(self):
        self.strings = {}
        self._inline = False

    def dumps(self, value):
        """Each string is defined where it is first used. With `write` alone, `memo` must come first."""
        self._inline = True
        return b"\x80\x02" + self.write(value) + b"."

    def write(self, value):
        if isinstance(value, float):
            return b"G" + struct.pack(">d", value)
        if isinstance(value, str):
            new = value not in self.strings
            index = self.strings.setdefault(value, len(self.strings))
            if new and self._inline:
                return _definition(value, index)
            return b"h" + bytes([index]) if index < 256 else b"j" + struct.pack("<I", index)
        if isinstance(value, bytes):
            return value
        if value is None or isinstance(value, bool):
            return {None: b"N", True: b"\x88", False: b"\x89"}[value]
        if isinstance(value, int):
            return _integer(value)
        if isinstance(value, dict):
            return b"}(" + b"".join(self.write(part) for pair in value.items() for part in pair) + b"u"
        parts = b"".join(map(self.write, value))
        return parts + b"\x86" if isinstance(value, tuple) else b"](" + parts + b"e"

    def memo(self):
        return b"".join(_definition(text, index) + b"0" for text, index in self.strings.items())


def _definition(text, index):
    put = b"q" + bytes([index]) if index < 256 else b"r" + struct.pack("<I", index)
    return b"X" + struct.pack("<I", len(text.encode())) + text.encode() + put


def _integer(value):
    if 0 <= value < 1 << 16:
        return b"K" + bytes([value]) if value < 256 else b"M" + struct.pack("<H", value)
    return b"J" + struct.pack("<i", value) if value < 1 << 31 else b"\x8a\x08" + struct.pack("<q", value)


class SimulatedHook:
    """One rank of a node, in `groups` groups that all have every rank. Each method returns frames."""

    def __init__(self, rank, world_size=8, local_size=8, backend="nccl", groups=4, counters=_COUNTERS):
        self.rank, self.backend, self.count = rank, backend, 0
        self._world_size, self._local_size, self._counters = world_size, local_size, counters
        self._seqs = [0] * groups
        self._pickler = TorchPickler()
        self._patterns = {}
        self._ring = deque(maxlen=RING)
        self._progress_at = time.monotonic()

    def hello(self):
        node, first = self.rank // self._local_size, self.rank - self.rank % self._local_size
        now_ns, members = time.time_ns(), rank_ranges(range(self._world_size))
        hello = {"type": "hello", "rank": self.rank, "world_size": self._world_size, "host": f"node-{node}"}
        hello |= {"pid": os.getpid(), "run": "simulated", "attempt": "1-00000000", "node_rank": node}
        hello |= {"local_ranks": rank_ranges(range(first, first + self._local_size)), "ring_size": RING}
        hello |= {"since_ns": now_ns, "torch": "2.13.0", "attributes": {}}
        common = {"event": "ready", "ranks": members, "timeout_s": 600, "since_ns": now_ns}
        groups = [
            {**common, "name": str(n), "key": str(n), "desc": f"mesh_{n}", "backends": [self.backend]}
            for n in range(len(self._seqs))
        ]
        sites = [[f"layer_{n}", "/job/model.py", n] for n in range(16)]
        identity = {"type": "identity", "run": "simulated", "attempt": "1-00000000"}
        return [(hello, b""), (identity, b""), ({"type": "news", "groups": groups, "sites": sites}, b"")]

    def _pattern(self, group, op, size, done):
        key = group, op, size, done
        if key not in self._patterns:
            gap, noticed = b"\0GAP\0", done and self.backend != "gloo"
            entry = {"record_id": gap, "pg_id": group, "process_group": (str(group), f"mesh_{group}")}
            entry |= {"thread_name": "python", "thread_id": "140409416330112", "collective_seq_id": gap}
            entry |= {"p2p_seq_id": 0, "op_id": gap, "profiling_name": f"{self.backend}:{op}"}
            entry |= {"time_created_ns": gap, "input_sizes": [[size]], "input_dtypes": ["Float"]}
            entry |= {"output_sizes": [[size]], "output_dtypes": ["Float"]}
            entry |= {"state": "completed" if noticed else "scheduled", "time_discovered_started_ns": None}
            entry |= {"time_discovered_completed_ns": gap, "retired": done, "timeout_ms": 600_000}
            self._patterns[key] = self._pickler.write({**entry, "is_p2p": False}).split(gap)
        return self._patterns[key]

    def issue(self, count, seconds, done=True):
        """`count` ops, spread over the `seconds` that have just passed; 100 of them make a step."""
        now, now_ns, spacing_ns = time.monotonic(), time.time_ns(), int(seconds * 1e9 / count)
        news, calls = {"steps": [], **({"stamps": []} if self.backend == "gloo" else {})}, []
        for left in range(count, 0, -1):
            number, start_ns = self.count, now_ns - left * spacing_ns
            group, site = number % len(self._seqs), number % 16
            self._seqs[group] = seq = self._seqs[group] + 1
            if number % 100 == 0:
                news["steps"].append([number // 100, start_ns, now - left * spacing_ns / 1e9])
            took_ns = spacing_ns // 2 + number % 7 * 1000
            if self.backend != "gloo":
                calls.append(wire.CALL.pack(start_ns - 1000, start_ns + 20_000, site))
            elif done:
                news["stamps"].append([str(group), seq - 1, seq, took_ns, True, None, site, None])
            ended = _integer(start_ns + took_ns) if done and self.backend != "gloo" else b"N"
            a, b, c, d, e, f = self._pattern(group, _OPS[group % 4], 1024 << site // 4, done)
            parts = (
                a,
                _integer(number),
                b,
                _integer(seq),
                c,
                _integer(seq),
                d,
                _integer(start_ns),
                e,
                ended,
                f,
            )
            self._ring.append(b"".join(parts))
            self.count += 1
        self._progress_at = now
        return [({"type": "news", **news}, b"".join(calls))]

    def dump(self):
        top = {"version": "2.10", "pg_config": {}, "pg_status": {}, "entries": list(self._ring)}
        body = self._pickler.write(top)
        about = {"recorder": self.backend, "taken_at": time.monotonic(), "taken_ns": time.time_ns()}
        about["probe"] = self.backend == "gloo"
        return [({"type": "dump", **about}, b"\x80\x02" + self._pickler.memo() + body + b".")]

    def report(self, whole=True):
        report = {"type": "report", "at": time.monotonic(), "progress_at": self._progress_at, "unread": 0}
        if whole:
            values = {"active_count": 0, "total_calls": self.count, "total_time_us": 9, "max_time_us": 3}
            report["counters"] = json.dumps({f"pytorch.wait_counter.{n}": values for n in self._counters})
            report |= {"initialized": True, "current": True, "unrecorded": [], "open_ops": [], "expected": []}
            report |= {"probe": self.backend == "gloo", "stack": [["train", "/job/train.py", 10]] * 20}
        return [(report, b"")]

    def bye(self, **more):
        return [({"type": "bye", "reason": "destroy", "at_ns": time.time_ns(), **more}, b"")]


def encoded(frames):
    return b"".join(wire.encode(*frame) for frame in frames)
