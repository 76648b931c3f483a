"""A ready-made program: the steps of a mesh, with faults at chosen places."""

import math
from dataclasses import dataclass, replace

from fr_otel.model.record import Frame
from tests.harness.sim.program import MOVING, STILL, Killed, Layout, Op, Program, Step, Sync, Work

HALTS = ("sleep", "gil", "stop", "kill", "raise")
CHANGES = ("wrong_op", "wrong_shape", "wrong_dtype")
IN_A_STEP = (Frame("step", "/job/train.py", 80),)
IN_THE_FAULT = (Frame("load_batch", "/job/train.py", 159),)
_CHANGED = {
    "wrong_op": {"name": "broadcast"},
    "wrong_shape": {"shape": (7,)},
    "wrong_dtype": {"dtype": "Int"},
    "network": {"transfer_s": math.inf},
}


@dataclass(frozen=True)
class Fault:
    # A way to spend time, one of CHANGES, or `kill`, `raise`, `leave`, `skip`, `swap` or `network`.
    kind: str
    rank: int
    # How far through its ops, from 0 to 1.
    at: float = 0.5
    seconds: float = math.inf


def ops_of_a_step(layout, rank):
    width = layout.tp * layout.dp
    stage = rank // width
    before, after = [rank - width] * (stage > 0), [rank + width] * (stage < layout.pp - 1)
    ops = []
    for source, target, name in ((before, after, "all_gather"), (after, before, "reduce_scatter")):
        ops += [Op("recv", "mesh_pp", peer=peer) for peer in source]
        ops += [Op(name, "mesh_tp", (128 + stage,))] * (layout.tp > 1)
        ops += [Op("all_to_all", "mesh_dp", (10 + rank,))] * (layout.moe and layout.dp > 1)
        ops += [Op("send", "mesh_pp", peer=peer) for peer in target]
    ops += [Op("all_reduce", "mesh_dp", (size + stage,)) for size in (1000, 300) if layout.dp > 1]
    return [replace(op, inside=IN_A_STEP) for op in (*ops, Op(shape=(1,)))]


def _inject(ops, fault):
    """Changes the list of a rank's ops, or gives the place before which it does something else."""
    index = int(fault.at * (len(ops) - 1))
    if fault.kind not in (*_CHANGED, "skip", "swap"):
        return index
    index = next(i for i in range(index, len(ops)) if ops[i].name not in ("send", "recv", "all_to_all"))
    if fault.kind == "skip":
        ops[index] = None
    elif fault.kind == "swap":
        ops[index - 1 : index + 1] = ops[index - 1 : index + 1][::-1]
    else:
        ops[index] = replace(ops[index], **_CHANGED[fault.kind])
    return None


def _halt(fault):
    if fault.kind in (*MOVING, *STILL, "kernel"):
        yield Work(fault.seconds, fault.kind, IN_THE_FAULT)
        return
    yield Sync(IN_THE_FAULT)
    yield Work(0.001, inside=IN_THE_FAULT)
    raise {"kill": Killed(), "raise": ValueError("bad batch"), "leave": SystemExit()}[fault.kind]


def training(layout=Layout(), *faults, step_s=0.2, background=()):  # noqa: B008
    """On NCCL the host waits for its GPU at the end of each step."""

    def main(me):
        step = ops_of_a_step(layout, me.rank)
        ops = step * layout.steps
        halts = {_inject(ops, fault): fault for fault in faults if fault.rank == me.rank}
        for index, op in enumerate(ops):
            if index % len(step) == 0:
                yield from (Sync(IN_A_STEP), Step(), Work(step_s, "kernel", IN_A_STEP))
            if index in halts:
                yield from _halt(halts[index])
            if op:
                yield op

    return Program(layout, main, background, frozenset(f.rank for f in faults if f.kind != "network"))
