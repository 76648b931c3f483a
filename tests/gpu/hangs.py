"""The ways in which an NCCL job hangs, each with its right answer. Four ranks run each piece of code."""

from dataclasses import dataclass, field

import pytest
from packaging.version import Version

from tests.gpu.scripts import IS_NCCL2, TORCH, on_standin_only

HAS_HOOKS = Version("2.14") <= TORCH
TIMING = {"TORCH_NCCL_ENABLE_TIMING": "1"}
# The agent reads a silent rank after 5 s, which can take as long again on busy cores.
TIME_TO_FETCH = {"FR_OTEL_STALL_SECONDS": 15}
STUCK_GPU = "its GPU is stuck in an earlier kernel"


@dataclass(frozen=True)
class Hang:
    code: str
    culprits: tuple[int, ...]
    # Part of the message.
    says: str
    start: str | None = "lazy"
    kind: str = "absent"
    env: dict = field(default_factory=dict)
    # The culprit has an ABSENT span. It has none where no recorded op names it as a member.
    traced: bool = True
    marks: tuple = ()


CONNECTING = {
    "first op": Hang("absent(2); step()", (2,), "never entered all_reduce #1 on default_pg"),
    "first op of a group": Hang(
        "step(); late = dist.new_group(group_desc='late'); absent(2); step(late)",
        (2,),
        "all_reduce #1 on late",
    ),
    "first op, behind a chain": Hang(
        "step(); tp, dp = grid(); absent(3); step(tp); step(dp)", (3,), "never entered"
    ),
    "first barrier": Hang("absent(1); dist.barrier()", (1,), "never entered barrier #1"),
    "first op of its kind": Hang("step(); absent(2); dist.broadcast(x, 0)", (2,), "broadcast #2", "eager"),
    "DDP's constructor": Hang("absent(2); ddp_model()", (2,), "#1 on default_pg"),
    "DDP's first backward": Hang(
        "model = ddp_model(); absent(2); model(x[:256]).sum().backward(); x[0].item()", (2,), "all_reduce"
    ),
    "a first functional collective": Hang(
        "tp, dp = grid(); step(dp); absent(3); functional.all_reduce(x, 'sum', tp).wait(); step(dp)",
        (3,),
        "for rank 3",
    ),
    "a first collective in a backward hook": Hang(
        """
        tp, dp = grid(); step(dp)
        weight = torch.ones_like(x, requires_grad=True)
        weight.register_hook(lambda gradient: dist.all_reduce(gradient, group=tp))
        absent(3); (weight * x).backward(x); step(dp)
        """,
        (3,),
        "for rank 3",
    ),
    "first batch of sends": Hang(
        "step(); absent(3); exchange(x); x[0].item(); exchange(x); x[0].item(); step()", (3,), "rank 2's send"
    ),
    "a batch as the first op": Hang(
        "absent(3); exchange(x); step()", (3,), "is alive but never", traced=False
    ),
    "first recv": Hang(
        "step(); absent(1); dist.recv(x, 1) if rank != 1 else None; step()", (1,), "never issued the send"
    ),
    "new_group with a device": Hang("step(); absent(3); grid()", (3,), "never entered new_group #1", "eager"),
    "new_group, where only its members are absent": Hang(
        "step(); absent(3); dist.new_group([3])", (3,), "never entered new_group #1", "eager"
    ),
    "split_group": Hang(
        "step(); absent(3); dist.split_group(split_ranks=[[0, 1], [2, 3]])",
        (3,),
        "split_group",
        "eager",
        traced=Version("2.9") <= TORCH,
    ),
    "init_device_mesh": Hang(
        "step(); absent(0); init_device_mesh('cuda', (2, 2))",
        (0,),
        "_group",
        "eager",
        traced=Version("2.9") <= TORCH,
    ),
    "no init_process_group": Hang(
        "absent(3); dist.init_process_group('nccl'); ddp_model()",
        (3,),
        "never entered",
        None,
        env={"FR_OTEL_INIT_SECONDS": 12},
        traced=not IS_NCCL2,
    ),
}

EXCHANGES = "[exchange(x) for _ in range(3)]"
CAPTURE = "graph = capture(lambda: dist.all_reduce(x))"
GRID = "tp, dp = grid(); step(tp); step(dp)\n"
STUCK = {
    "marks": Hang("step(); rank == 2 and busy_kernel(); step()", (2,), STUCK_GPU),
    "past the ops that are sampled": Hang(
        "[dist.all_reduce(x) for _ in range(1200)]; step(); rank == 2 and busy_kernel(); step()",
        (2,),
        STUCK_GPU,
    ),
    "timing": Hang("step(); rank == 2 and busy_kernel(); step()", (2,), STUCK_GPU, env=TIMING),
    "its host waits too": Hang(
        "step(); rank == 2 and (busy_kernel(), x[0].item()); step()", (2,), "never entered"
    ),
    "two of them": Hang(
        GRID + "rank > 1 and busy_kernel(); step(tp); step(dp)", (2, 3), "their GPUs are stuck"
    ),
    "in a grid": Hang(
        GRID + "rank == 3 and busy_kernel(); [dist.all_reduce(x, group=g) for g in (tp, dp) * 3]; step()",
        (3,),
        STUCK_GPU,
    ),
    "async ops in opposite orders": Hang(
        GRID
        + "rank == 2 and busy_kernel(); order = (tp, dp) if rank in (0, 3) else (dp, tp)\n"
        + "[work.wait() for work in [dist.all_reduce(x, group=g, async_op=True) for g in order]]; step()",
        (2,),
        STUCK_GPU,
    ),
    "in a pipeline": Hang(
        f"step(); exchange(x); x[0].item(); rank == 2 and busy_kernel(); {EXCHANGES}; step()",
        (2,),
        STUCK_GPU,
    ),
    "far behind its host": Hang(
        "step(); rank == 1 and busy_kernel(); [dist.all_reduce(x) for _ in range(3000)]", (1,), STUCK_GPU
    ),
    "before DDP's backward": Hang(
        """
        model = ddp_model()
        for number in range(4):
            loss = model(x[:256]).sum()
            number == 3 and rank == 2 and busy_kernel()
            loss.backward(); x[0].item()
        """,
        (2,),
        STUCK_GPU,
    ),
    "in DDP's backward": Hang(
        """
        model = ddp_model()
        for number in range(4):
            output = model(x[:256])
            number == 3 and rank == 2 and output.register_hook(lambda _: busy_kernel())
            output.sum().backward(); x[0].item()
        """,
        (2,),
        STUCK_GPU,
        marks=(pytest.mark.skipif(not HAS_HOOKS, reason="DDP's own ops have marks from torch 2.14"),),
    ),
    "before DTensor's op": Hang(
        """
        from torch.distributed.tensor import DTensor, Partial
        partial = DTensor.from_local(x, init_device_mesh("cuda", (4,)), [Partial()])
        partial.full_tensor()[0].item(); rank == 1 and busy_kernel(); partial.full_tensor()[0].item()
        """,
        (1,),
        STUCK_GPU,
    ),
    "before a replay": Hang(
        f"{CAPTURE}; rank == 2 and busy_kernel(); graph.replay(); x[0].item()",
        (2,),
        STUCK_GPU,
    ),
}

PIPELINE = f"step(); {EXCHANGES}; step(); time.sleep(2.5); absent(0); {EXCHANGES}\n"
VICTIMS = {
    "replays": Hang(
        """
        graph = capture(lambda: dist.all_reduce(x))
        for number in range(5):
            number == 3 and absent(2)
            graph.replay(); x[0].item()
        """,
        (2,),
        "never entered the CUDA graph replay",
    ),
    "replays without marks": Hang(
        f"{CAPTURE}; graph.replay(); absent(1); graph.replay(); x[0].item()",
        (1,),
        "never entered the CUDA graph replay",
        env={"FR_OTEL_GPU_MARKS": "0"},
        traced=False,
    ),
    "replays between ops": Hang(
        GRID
        + "graph = capture(lambda: dist.all_reduce(x, group=tp))\n"
        + "for number in range(5): number == 3 and absent(3); graph.replay(); x[0].item(); step(dp)",
        (3,),
        "never entered",
    ),
    "the GIL held after a collective": Hang(
        GRID + "time.sleep(2.5); absent(3); dist.all_reduce(x, group=tp); dist.all_reduce(x, group=dp)\n"
        "synchronize_with_the_gil()",
        (3,),
        "rank 3",
        env=TIME_TO_FETCH,
        traced=False,
    ),
    "the GIL held after sends": Hang(
        PIPELINE + "rank == 1 and synchronize_with_the_gil(); x[0].item()",
        (0,),
        "rank 0",
        env=TIME_TO_FETCH,
        traced=False,
    ),
    "CUDA's lock held after sends": Hang(
        "inject('free_holds_lock')\n"
        + PIPELINE
        + "rank == 1 and (torch.empty(1 << 24, device='cuda').shape, torch.cuda.empty_cache()); x[0].item()",
        (0,),
        "rank 0",
        traced=False,
        marks=(on_standin_only,),
    ),
    "a recv on a gloo group": Hang(
        """
        step(); cpu = dist.new_group(backend="gloo"); absent(3)
        rank == 2 and dist.irecv(torch.ones(1), 3, group=cpu).wait()
        step()
        """,
        (3,),
        "rank 3",
    ),
    "a barrier on a gloo group": Hang(
        "step(); cpu = dist.new_group(backend='gloo'); absent(2)\n"
        "rank < 2 and dist.all_reduce(x); dist.barrier(cpu)",
        (2,),
        "never entered",
    ),
    "a scatter": Hang(
        """
        parts = [torch.ones_like(x) for _ in range(4)] if rank == 0 else None
        dist.scatter(x, parts, 0); step(); absent(2); dist.scatter(x, parts, 0); step()
        """,
        (2,),
        "never entered",
        "eager",
    ),
}

NOBODY = {
    "a dead network": Hang(
        "import every_op; every_op.issue(rank, world); inject('network_down'); step()",
        (),
        "every GPU has reached all_reduce",
        "eager",
        "all_waiting",
        marks=(on_standin_only,),
    ),
    "a dead network, without marks": Hang(
        "step(); inject('network_down'); step()",
        (),
        "whether every GPU has reached it is not known",
        kind="all_waiting",
        env={"FR_OTEL_GPU_MARKS": "0"},
        marks=(on_standin_only,),
    ),
    "a kernel inside a graph": Hang(
        "graph = capture(lambda: (torch.cuda.is_current_stream_capturing() and rank == 1 and busy_kernel(),\n"
        "    dist.all_reduce(x))); graph.replay(); x[0].item()",
        (),
        "any kernel of the graph may be stuck",
        kind="all_waiting",
    ),
    "a connection that never forms": Hang(
        "inject('connect_seconds', 900); dist.init_process_group('nccl'); step()",
        (),
        "suspect the network" if IS_NCCL2 else "they cannot connect",
        None,
        kind="all_waiting",
        traced=not IS_NCCL2,
        env={"FR_OTEL_INIT_SECONDS": 12},
        marks=(on_standin_only,),
    ),
}

HANGS = {
    f"{family}: {name}": hang
    for family, hangs in (
        ("connecting", CONNECTING),
        ("stuck GPU", STUCK),
        ("victims", VICTIMS),
        ("nobody", NOBODY),
    )
    for name, hang in hangs.items()
}


# Close variants of other cases, which only `make test-matrix` and `make test-gpu` run.
_VARIANTS = (
    "connecting: first op of a group",
    "connecting: first op, behind a chain",
    "connecting: first barrier",
    "connecting: first op of its kind",
    "connecting: a batch as the first op",
    "connecting: first recv",
    "connecting: split_group",
    "stuck GPU: its host waits too",
    "stuck GPU: two of them",
    "stuck GPU: async ops in opposite orders",
    "stuck GPU: far behind its host",
    "stuck GPU: before DDP's backward",
    "victims: replays without marks",
    "victims: the GIL held after a collective",
    "victims: CUDA's lock held after sends",
    "victims: a barrier on a gloo group",
    "nobody: a dead network, without marks",
    "nobody: a connection that never forms",
)


def as_params(names):
    extended = dict.fromkeys(_VARIANTS, (pytest.mark.extended,))
    return [pytest.param(name, marks=(*HANGS[name].marks, *extended.get(name, ()))) for name in names]
