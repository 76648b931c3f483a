"""Ready-made programs that run for many steps, some with slow ranks, for the tests of speed.

Their records go through the real PaceTracker. `timing` is how they were measured: `host` as on gloo, `gpu` as
on NCCL with timing, `tick` as on NCCL without, and `none` as in a dump of gloo up to torch 2.14.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from fr_otel.model.record import DurationSource, Frame, Record
from fr_otel.model.snapshot import GroupView, Job, RankSnapshot, RankState
from fr_otel.recorder.entries import make_payload
from fr_otel.recorder.pace_tracker import PaceTracker
from tests.harness.dumps import dump, entry
from tests.harness.sim.engine import START_NS, Trace
from tests.harness.sim.program import Op, Program, Step, Sync, Wait, Work

TICK_S = 0.1
# How much sooner the host issues an op than the device reaches it.
_HOST_SPEED = 0.3


def adds(share, *ranks, where="load", since=0, until=math.inf, every=1):
    """These ranks take longer by `share` of a step: in `load` (on the host) or all through `compute`."""

    def extra(rank, step, part):
        late = rank in ranks and since <= step < until and step % every == 0 and part == where
        return share if late else 0.0

    return extra


_NO_EXTRA = adds(0)


@dataclass(frozen=True)
class Run:
    # ddp, fsdp, tp_dp, pipeline (two or more stages of `size // stages` replicas) or moe.
    layout: str = "ddp"
    size: int = 4
    steps: int = 100
    step_s: float = 0.2
    extra: Callable[[int, int, str], float] = _NO_EXTRA
    # The standard deviation of a rank's work in one step, as a share of the step.
    noise: float = 0.01
    timing: str = "host"
    per_node: int = 2
    skew_s: float = 0.0
    knows_steps: bool = True
    tp: int = 2
    stages: int = 2
    seed: int = 0
    # For the layout `1f1b`, which is a pipeline of like stages.
    microbatches: int = 8
    # The standard deviation of a microbatch's work, as a share of it. It is the same on all stages.
    uneven: float = 0.0
    # From this step on, each op's transfer takes this many times as long.
    network: tuple[int, float] = (0, 1.0)

    def groups(self):
        everyone = range(self.size)
        found = {"0": ("default_pg", tuple(everyone))}
        layout = "pipeline" if self.layout == "1f1b" else self.layout
        width = {"tp_dp": self.tp, "moe": self.tp, "pipeline": self.size // self.stages}.get(layout)
        if width:
            near, far = {"tp_dp": ("tp", "dp"), "moe": ("ep", "dp"), "pipeline": ("dp", "pp")}[layout]
            for first in range(0, self.size, width):
                found[str(len(found))] = (f"mesh_{near}", tuple(everyone[first : first + width]))
            for first in range(width):
                found[str(len(found))] = (f"mesh_{far}", tuple(everyone[first::width]))
        return found


def _step(run, rank):
    """One step: a number is that share of its work, and None waits for all ops."""

    def op(group, name, *shape, blocks=True, peer=None):
        return Op(name, group, shape, peer, blocks=blocks)

    def buckets(group):
        for size in (1_000, 25_000, 24_000):
            yield from (0.1, op(group, "all_reduce", size, blocks=False))
        yield None

    if run.layout == "ddp":
        yield 0.7
        yield from buckets("default_pg")
    elif run.layout == "fsdp":
        for _ in range(4):
            yield from (op("default_pg", "all_gather", 500), 0.1)
        for _ in range(4):
            yield from (op("default_pg", "all_gather", 500), 0.15, op("default_pg", "reduce_scatter", 2_000))
    elif run.layout == "tp_dp":
        for _ in range(7):
            yield from (0.1, op("mesh_tp", "all_reduce", 8, 64))
        yield from buckets("mesh_dp")
    elif run.layout == "moe":
        hot = rank == 1
        for _ in range(2):
            yield from (0.1, op("mesh_ep", "all_to_all", 10 + rank, 64))
            yield from (0.4 if hot else 0.15, op("mesh_ep", "all_to_all", 10 + rank, 64))
        yield from (0.1, op("default_pg", "all_reduce", 25_000))
    elif run.layout == "1f1b":
        yield from _one_forward_one_backward(run, rank, op)
        yield op("mesh_dp", "all_reduce", 25_000)
    else:
        width = run.size // run.stages
        before, after = [rank - width] * (rank >= width), [rank + width] * (rank + width < run.size)
        # The last stage has the loss to compute as well.
        work = (0.1 if after else 0.15) * 3 / (run.stages + 1)
        for source, target in ((before, after), (before, after), (after, before), (after, before)):
            yield from (op("mesh_pp", "recv", 8, 64, peer=peer) for peer in source)
            yield work
            yield from (op("mesh_pp", "send", 8, 64, blocks=False, peer=peer) for peer in target)
        yield None
        yield op("mesh_dp", "all_reduce", 25_000)
    if run.layout in ("ddp", "pipeline", "1f1b"):
        yield op("default_pg", "all_reduce", 1, 1)


class _Microbatch(float):
    """Work, and the microbatch that it is for."""

    def __new__(cls, work, number):
        self = super().__new__(cls, work)
        self.number = number
        return self


def _one_forward_one_backward(run, rank, op):
    width, batches = run.size // run.stages, run.microbatches
    before, after = [rank - width] * (rank >= width), [rank + width] * (rank + width < run.size)
    ahead = min(batches, run.stages - rank // width)
    order = [(True, number) for number in range(ahead)]
    for number in range(batches):
        order += [(False, number), *[(True, number + ahead)] * (number + ahead < batches)]
    for forward, number in order:
        source, target = (before, after) if forward else (after, before)
        yield from (op("mesh_pp", "recv", 8, 64, peer=peer) for peer in source)
        yield _Microbatch((1 if forward else 2) / 3 / (batches + run.stages - 1), number)
        yield from (op("mesh_pp", "send", 8, 64, blocks=False, peer=peer) for peer in target)
    yield None


def _main(run, me):
    rank, noise = me.rank, random.Random(f"{run.seed} {me.rank}")
    program = list(_step(run, rank))
    work = sum(item for item in program if isinstance(item, float))

    @cache
    def op_at(line, slowness):
        op = program[line]
        transfer_s = slowness * run.step_s / (2000 if op.peer is not None and run.layout == "1f1b" else 200)
        return replace(
            op, transfer_s=transfer_s, inside=(Frame("train", "/job/train.py", 10 + line * op.blocks),)
        )

    for step in range(run.steps):
        yield Step()
        yield Work(run.step_s * (run.extra(rank, step, "load") + abs(noise.gauss(0, run.noise))))
        pace = max(0.1, 1 + (run.extra(rank, step, "compute") + noise.gauss(0, run.noise * 0.8)) / work)
        replica = rank % (run.size // run.stages) if run.layout == "1f1b" else rank
        lengths = random.Random(f"{run.seed} {replica} {step}") if run.uneven else noise
        sizes = [
            lengths.gammavariate(run.uneven**-2, run.uneven**2) if run.uneven else 1
            for _ in range(run.microbatches)
        ]
        for line, item in enumerate(program):
            if isinstance(item, float):
                seconds = item * run.step_s * pace * sizes[getattr(item, "number", 0)]
                yield Work(seconds, "kernel", launch_s=item * run.step_s * _HOST_SPEED)
            else:
                yield op_at(line, run.network[1] if step >= run.network[0] else 1) if item else Wait()
        yield Sync()


def _played(run):
    return Trace(Program(run, partial(_main, run)), "gloo" if run.timing in ("host", "none") else "nccl")


def _records(run, trace, rank):
    clock_s = random.Random(f"{run.seed} node {rank // run.per_node}").uniform(-run.skew_s, run.skew_s)
    phase_s = random.Random(f"{run.seed} tick {rank}").uniform(0, TICK_S)
    for call in trace.ranks[rank].calls:
        end, shapes = call.ended_at, (call.op.shape,)
        duration, source = {
            "host": (end - call.reached_at, DurationSource.HOST),
            "gpu": (end - call.reached_at, DurationSource.GPU),
            "tick": (end + (phase_s - end) % TICK_S - call.issued_at, DurationSource.UPPER_BOUND),
            "none": (None, DurationSource.UNKNOWN),
        }[run.timing]
        yield Record(
            call.group,
            call.op.name,
            call.seq,
            call.kind,
            start_ns=START_NS + int((call.issued_at + clock_s) * 1e9),
            duration_ns=None if duration is None else int(duration * 1e9),
            source=source,
            payload=make_payload(shapes, shapes, ("Float",), ("Float",)),
            backend=trace.backend,
            peer=call.peer,
            step=call.step if run.knows_steps else None,
            site=call.stack[0],
        )


def records_of(run):
    trace = _played(run)
    return {rank: list(_records(run, trace, rank)) for rank in range(run.size)}


def step_seconds(records, steps=30):
    """The mean length of the last steps."""
    ends = {record.step: record.start_ns for record in records[0]}
    return (ends[max(ends)] - ends[max(ends) - steps]) / steps / 1e9


def jobs_of(run, records=None, every=None):
    """Yields (step, the job as it stands after that step): every so many steps, and at the end."""
    groups = run.groups()
    records = records or records_of(run)
    trackers = {rank: PaceTracker() for rank in records}
    views = {
        rank: tuple(
            GroupView(key, desc, "", members, 1) for key, (desc, members) in groups.items() if rank in members
        )
        for rank in records
    }
    done = 0
    for step in (*range(every or run.steps, run.steps, every or run.steps), run.steps):
        ranks = []
        for rank, own in records.items():
            for record in own[len(own) * done // run.steps : len(own) * step // run.steps]:
                trackers[rank].add(record, len(groups.get(record.group, ("", ()))[1]))
            node = f"node-{rank // run.per_node}"
            pace = trackers[rank].pace()
            ranks.append(
                RankSnapshot(
                    rank, RankState.RUNNING, node, 1000 + rank, node, views[rank], quiet_s=0.0, pace=pace
                )
            )
        done = step
        yield step, Job(tuple(ranks), run.size, "llama", "0-abc")


def job_of(run, records=None):
    return next(jobs_of(run, records))[1]


def dumps_of(run):
    """Yields each rank with the dump that NCCL's recorder would write."""
    groups, trace = run.groups(), _played(run)
    for rank in range(run.size):
        entries = []
        for record in _records(run, trace, rank):
            desc, members = groups[record.group]
            name, numbers = f"nccl:{record.op}", {}
            if record.peer is not None:
                arrow = "->" if record.op == "send" else "<-"
                name += f" {members.index(rank)}{arrow}{members.index(record.peer)}"
                numbers = {"p2p_seq_id": len(entries) + 1, "is_p2p": True}
            entries.append(
                entry(
                    name,
                    record.seq if record.peer is None else 0,
                    group=(record.group, desc),
                    sizes=record.payload.input_shapes,
                    time_created_ns=record.start_ns,
                    time_discovered_completed_ns=record.start_ns + record.duration_ns,
                    **numbers,
                    **({"duration_ms": record.duration_ns / 1e6} if run.timing == "gpu" else {}),
                )
            )
        yield rank, dump(entries, {key: group for key, group in groups.items() if rank in group[1]})
