"""A GPU that is slow but not stuck, with torch's default settings."""

import pytest

from fr_otel.model.lost_time import Place
from fr_otel.model.pace import Basis
from tests.gpu.scripts import TORCH
from tests.harness.matrix import verdict_of

# These jobs never rest. Side by side they would be slow for want of a core.
pytestmark = pytest.mark.xdist_group("slow")

KERNEL = """
class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        busy_kernel({seconds})
        return inputs

    @staticmethod
    def backward(context, gradient):
        busy_kernel(2 * {seconds})
        return gradient
"""
TRAINS = """
model = {model}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range({steps}):
    {before}
    Kernel.apply(model(torch.ones(4, 256, device="cuda"))).sum().backward()
    optimizer.step()
    dist.all_reduce(x)
    torch.cuda.synchronize()
"""


def trains(steps, seconds="0.01", before="pass"):
    # Before torch 2.14, DDP's own ops have no marks.
    model = "ddp_model()" if TORCH.release >= (2, 14) else 'torch.nn.Linear(256, 256, device="cuda")'
    return (KERNEL + TRAINS).format(steps=steps, seconds=seconds, before=before, model=model)


def slow_gpus(job):
    """Waits for a verdict on a GPU. On a crowded machine a rank's host may well be slow before that."""

    def found():
        return "SLOW " in job.output and [lag for lag in verdict_of(job.dir).lags if lag.place is Place.GPU]

    return job.until(found, "a slow GPU")


def sources(receiver):
    return {span.attributes.get("collective.duration_source") for span in receiver.spans}


def test_a_slow_gpu_is_named_and_spans_have_the_marks_durations(on_gpus, receiver):
    job = on_gpus(trains(100_000, seconds="(0.02 if rank == 1 else 0.005)"))
    job.wait_for("SLOW ")
    verdict = job.until(lambda: (found := verdict_of(job.dir)).lags and found, "the verdict in the folder")
    job.until(lambda: "gpu_marks" in sources(receiver), "a timed span")
    job.kill()
    (lag,) = verdict.lags
    assert (lag.rank, lag.basis, lag.place) == (1, Basis.MARKS, Place.GPU), job.output


@pytest.mark.extended
def test_a_gpu_that_is_a_tenth_slower_is_named(on_gpus):
    job = on_gpus(trains(100_000, seconds="(0.066 if rank == 1 else 0.06)"))
    assert [lag.rank for lag in slow_gpus(job)] == [1], job.output


@pytest.mark.extended
def test_a_slow_host_is_told_from_a_slow_gpu(on_gpus):
    job = on_gpus(trains(100_000, before="time.sleep(0.1 * rank)"))
    (lag,) = job.until(lambda: "SLOW " in job.output and verdict_of(job.dir).lags, "the verdict")
    assert (lag.rank, lag.place) == (1, Place.HOST)


@pytest.mark.extended
def test_no_mark_is_timed_with_one_connection_to_the_gpu(on_gpus, receiver):
    job = on_gpus(trains(30), CUDA_DEVICE_MAX_CONNECTIONS=1)
    job.succeeds()
    assert "upper_bound" in sources(receiver) and "gpu_marks" not in sources(receiver)
    assert verdict_of(job.dir).lost_time.slowdown is None


SLOW = "(0.02 if rank == 1 else 0.005)"
# Ops that run beside the job's own stream, and so have no mark at their end.
BESIDE = {
    "async_op": "work = dist.all_reduce(x, async_op=True); busy_kernel({seconds}); work.wait()",
    "functional": "busy_kernel({seconds}); functional.all_reduce(x, 'sum', dist.group.WORLD).add(1)",
    "ddp": "Kernel.apply(model(torch.ones(4, 256, device='cuda'))).sum().backward()",
    "fsdp2": "model(torch.ones(4, 256, device='cuda')).sum().backward()",
}
MODELS = {"ddp": "ddp_model()", "fsdp2": "fsdp2_model(3, between=Slow)"}
ONLY_THESE_OPS = """
class Slow(torch.nn.Module):
    def forward(self, inputs):
        return Kernel.apply(inputs)

model = {model}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    {ops}
    optimizer.step()
"""


@pytest.mark.parametrize(
    "way", [way if way == "functional" else pytest.param(way, marks=pytest.mark.extended) for way in BESIDE]
)
def test_a_slow_gpu_is_named_while_its_host_runs_ahead_and_no_op_blocks_its_stream(on_gpus, way):
    if way == "ddp" and TORCH.release < (2, 14):
        pytest.skip("DDP's own ops have marks from torch 2.14")
    loop = ONLY_THESE_OPS.format(model=MODELS.get(way, "torch.nn.Linear(1, 1)"), ops=BESIDE[way])
    # FSDP's host has much to do, and on a busy machine would be what holds the job up.
    seconds = f"3 * {SLOW}" if way == "fsdp2" else SLOW
    job = on_gpus((KERNEL + loop).format(seconds=seconds), FR_OTEL_STALL_SECONDS=60)
    assert [(lag.rank, lag.basis) for lag in slow_gpus(job)] == [(1, Basis.MARKS)], job.output
