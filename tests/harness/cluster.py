"""A simulated job: layouts, faults and a scheduler, for sizes and back ends that cannot run here.

It models gloo (a rank issues one op and blocks) and NCCL (the CPU runs ahead of a device that works in
order) as dumps of real hangs show them. `live` and `tests.harness.dumps` turn the result into input.
"""

from collections import Counter, deque
from dataclasses import dataclass, field, replace

from fr_otel.model.record import Frame, Kind, Record, Status
from fr_otel.model.snapshot import Ending, GroupView, Job, RankSnapshot, RankState
from fr_otel.recorder.entries import make_payload

HALTS = ("sleep", "gil", "stop", "kill", "raise")
GPU_ERRORS = ("gpu", "gpu_ahead")
CHANGES = ("wrong_op", "wrong_shape", "wrong_dtype")
START_NS = 1_760_000_000 * 10**9


@dataclass(frozen=True)
class Call:
    group: str
    op: str
    elements: int = 64
    peer: int | None = None
    dtype: str = "Float"
    seq: int = 0

    @property
    def kind(self):
        return Kind.COLLECTIVE if self.peer is None else Kind(self.op)


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    dp: int = 4
    moe: bool = False
    steps: int = 3

    @property
    def size(self):
        return self.tp * self.pp * self.dp

    def groups(self):
        """name -> (description, members), in the order of creation."""
        found = {"0": ("default_pg", tuple(range(self.size)))}
        dimensions = (("tp", 1, self.tp), ("dp", self.tp, self.dp), ("pp", self.tp * self.dp, self.pp))
        for desc, stride, length in dimensions:
            for first in range(self.size):
                if length > 1 and first // stride % length == 0:
                    found[str(len(found))] = (
                        f"mesh_{desc}",
                        tuple(range(first, first + stride * length, stride)),
                    )
        return found

    def program(self, rank, own):
        stage, width = rank // (self.tp * self.dp), self.tp * self.dp
        pp = own.get("mesh_pp")
        before = [rank - width] if stage else []
        after = [rank + width] if stage < self.pp - 1 else []
        step = []
        for source, target, op in ((before, after, "all_gather"), (after, before, "reduce_scatter")):
            step += [Call(pp, "recv", peer=peer) for peer in source]
            step += [Call(own["mesh_tp"], op, 128 + stage)] if self.tp > 1 else []
            step += [Call(own["mesh_dp"], "all_to_all", 10 + rank)] if self.moe and self.dp > 1 else []
            step += [Call(pp, "send", peer=peer) for peer in target]
        step += [Call(own["mesh_dp"], "all_reduce", n + stage) for n in (1000, 300) if self.dp > 1]
        return [*step, Call("0", "all_reduce", 1)] * self.steps


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    # How far through its program, from 0 to 1.
    at: float = 0.5


@dataclass
class Cluster:
    layout: Layout = Layout()
    faults: tuple[Fault, ...] = ()
    backend: str = "gloo"
    # Stops the whole job after this many ops, wherever each rank is: a healthy job caught in mid-step.
    budget: int | None = None
    halted: dict[int, tuple[str, int]] = field(default_factory=dict)

    def __post_init__(self):
        self.size = self.layout.size
        self.groups = self.layout.groups()
        self.groups_of = [{} for _ in range(self.size)]
        for name, (desc, members) in self.groups.items():
            for rank in members:
                self.groups_of[rank][desc] = name
        self.programs = [self.layout.program(rank, own) for rank, own in enumerate(self.groups_of)]
        self.cut = set()
        for fault in self.faults:
            self._inject(fault)
        self.programs = [_numbered(program) for program in self.programs]
        self.cut = {self._key(rank, self.programs[rank][index]) for rank, index in self.cut}
        self.done = [0] * self.size
        self._run()
        ahead = 1 if self.backend == "gloo" else 9
        self.issued = [min(done + ahead, self._end(rank)) for rank, done in enumerate(self.done)]
        for rank, (kind, index) in self.halted.items():
            if kind.startswith("gpu") and self.done[rank] == index:
                # The host stopped noticing ends a while before the device stopped, and may have issued more.
                self.done[rank] = max(0, index - 6)
                self.issued[rank] = min(index + 4 * (kind == "gpu_ahead"), len(self.programs[rank]))

    def _inject(self, fault):
        program = self.programs[fault.rank]
        index = int(fault.at * (len(program) - 1))
        if fault.kind in (*HALTS, *GPU_ERRORS):
            self.halted[fault.rank] = (fault.kind, index)
            return
        index = next(
            i for i in range(index, len(program)) if program[i].op not in ("send", "recv", "all_to_all")
        )
        call = program[index]
        if fault.kind == "network":
            self.cut.add((fault.rank, index))
        elif fault.kind == "skip":
            del program[index]
        elif fault.kind == "swap":
            program[index - 1 : index + 1] = program[index - 1 : index + 1][::-1]
        else:
            change = {
                "wrong_op": {"op": "broadcast"},
                "wrong_shape": {"elements": 7},
                "wrong_dtype": {"dtype": "Int"},
            }
            program[index] = replace(call, **change[fault.kind])

    def _end(self, rank):
        return self.halted[rank][1] if rank in self.halted else len(self.programs[rank])

    @staticmethod
    def _key(rank, call):
        ends = () if call.peer is None else (rank, call.peer) if call.op == "send" else (call.peer, rank)
        return call.group, call.seq, *ends

    def _run(self):
        ready = deque(range(self.size))
        inside = {}
        budget = self.budget
        while ready and budget != 0:
            rank = ready.popleft()
            if self.done[rank] >= self._end(rank):
                continue
            call = self.programs[rank][self.done[rank]]
            key = self._key(rank, call)
            arrived = inside.setdefault(key, {})
            arrived[rank] = (call.op, call.dtype, call.op == "all_to_all" or call.elements)
            needed = len(self.groups[call.group][1]) if call.peer is None else 2
            if (
                len(arrived) == needed
                and key not in self.cut
                and (call.peer is not None or len(set(arrived.values())) == 1)
            ):
                for member in inside.pop(key):
                    self.done[member] += 1
                    ready.append(member)
                budget = budget and budget - 1

    def fault_of(self, rank):
        """The fault that halts the rank, if it got that far."""
        kind, index = self.halted.get(rank, (None, None))
        return kind if self.issued[rank] == index else None

    @property
    def hangs(self):
        return any(done < issued for done, issued in zip(self.done, self.issued, strict=True))

    def shapes(self, call):
        members = len(self.groups[call.group][1])
        part, whole = (call.elements,), (call.elements * members,)
        return {"all_gather": (part, whole), "reduce_scatter": (whole, part)}.get(call.op, (part, part))

    def live(self, age_s=45.0, ranks=None, **job):
        snapshots = tuple(
            self._snapshot(rank, age_s) for rank in (range(self.size) if ranks is None else ranks)
        )
        return Job(snapshots, self.size, "sim", "1-abc", **job)

    def _snapshot(self, rank, age_s):
        issued = self.programs[rank][: self.issued[rank]]
        records = []
        for index, call in enumerate(issued):
            inputs, outputs = self.shapes(call)
            is_open = index >= self.done[rank]
            records.append(
                Record(
                    call.group,
                    call.op,
                    call.seq,
                    call.kind,
                    Status.OPEN if is_open else Status.DONE,
                    START_NS + index * 1000,
                    None if is_open else 500,
                    payload=make_payload((inputs,), (outputs,), (call.dtype,), (call.dtype,)),
                    backend=self.backend,
                    timeout_s=600.0,
                    peer=call.peer,
                    age_s=age_s if is_open else None,
                )
            )
        entered = {call.group: call.seq for call in issued if call.peer is None}
        fault = self.fault_of(rank)
        waits = self.done[rank] < len(issued)
        state = {
            "gil": RankState.SILENT,
            "stop": RankState.STOPPED,
            "kill": RankState.CRASHED,
            "raise": RankState.CRASHED,
        }
        finished = not waits and rank not in self.halted and self.budget is None
        stack = (Frame("load_batch" if fault else "step", "/job/train.py", 159 if fault else 80),)
        if waits and not fault:
            stack = (Frame(issued[-1].op, "/env/torch/distributed/distributed_c10d.py", 3000), *stack)
        ending = {
            "kill": Ending(START_NS + 10**9, signal="SIGKILL"),
            "raise": Ending(START_NS + 10**9, 1, exception="ValueError: bad batch", traceback=stack),
        }
        return RankSnapshot(
            rank,
            state.get(fault, RankState.ENDED if finished else RankState.RUNNING),
            f"node-{rank // 8}",
            4000 + rank,
            groups=tuple(
                GroupView(name, desc, self.backend, self.groups[name][1], entered.get(name, 0))
                for desc, name in self.groups_of[rank].items()
            ),
            records=tuple(records),
            records_current=fault not in ("stop", "kill"),
            quiet_s=age_s,
            data_age_s=0.1,
            stack=stack,
            ending=ending.get(fault),
        )


def _numbered(program):
    counts = Counter()
    numbered = []
    for call in program:
        lane = (call.group, call.kind, call.peer)
        counts[lane] += 1
        numbered.append(Call(call.group, call.op, call.elements, call.peer, call.dtype, counts[lane]))
    return numbered
