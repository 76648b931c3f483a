"""NCCL's calls return at once, so a rank that waits is held somewhere in CUDA, perhaps with its locks."""

import re

import pytest

from tests.harness.matrix import HEADLINE, verdict_of

pytestmark = pytest.mark.gpu

WAYS_TO_WAIT = {
    "synchronize": "torch.cuda.synchronize()",
    "item": "x[0].item()",
    "print": "str(x)",
    "copy": "x.copy_(torch.ones(len(x)))",
    "barrier": "dist.barrier()",
    "free": "torch.empty(1 << 28, device='cuda'); torch.cuda.empty_cache()",
    "pinned": "torch.empty(1 << 24, pin_memory=True)",
    "new kernel": "torch.special.i0e(x.double()).sort()",
    "new library": "x.view(256, 256) @ x.view(256, 256)",
    "full queue": "[x.add_(1) for _ in range(50_000)]",
    "full of ops": "[dist.all_reduce(x) for _ in range(1500)]",
    "destroy": "dist.destroy_process_group(); os._exit(0)",
}
STATUS_ONLY = ["TORCH_NCCL_BLOCKING_WAIT=1", "TORCH_NCCL_CUDA_EVENT_CACHE=0", "FR_OTEL_FULL_DUMPS=0"]


def assert_named(job, kind, rank):
    job.wait_for(HEADLINE, timeout=40)
    verdict = job.until(lambda: (found := verdict_of(job.dir)).alarming and found, "the stall in the folder")
    assert (verdict.kind.value, verdict.culprits) == (kind, (rank,)), job.output
    assert re.findall(r"^ranks? (\S+) \(", "\n".join(job.said), re.MULTILINE) == [str(rank)], job.output


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_the_absent_rank_is_named_wherever_the_others_are_held(on_gpus, way):
    code = f"""
    x.add_(1)
    step()
    if rank == 1:
        load_batch()
    dist.all_reduce(x)
    {WAYS_TO_WAIT[way]}
    torch.cuda.synchronize()
    """
    job = on_gpus(code, ranks=3)
    assert_named(job, "absent", 1)
    assert "never entered all_reduce #2" in job.output, job.output


@pytest.mark.parametrize(
    "first_use",
    [
        "step(group)",
        "dist.barrier(group)",
        "dist.recv(x, 1) if rank != 1 else [dist.send(x, n) for n in (0, 2)]",
    ],
    ids=["collective", "barrier", "recv"],
)
@pytest.mark.parametrize("lazy", ["", "1"], ids=["eager", "lazy"])
def test_a_rank_that_is_absent_while_nccl_connects_is_named(on_gpus, lazy, first_use):
    code = f"""
    step()
    group = dist.new_group(group_desc="late")
    if rank == 1:
        load_batch()
    {first_use}
    step()
    """
    assert_named(on_gpus(code, ranks=3, JOB_LAZY=lazy), "absent", 1)


@pytest.mark.parametrize("setting", STATUS_ONLY)
def test_with_status_only_the_rank_is_still_named(on_gpus, setting):
    code = "step(); rank == 1 and load_batch(); step()"
    job = on_gpus(code, ranks=3, **dict([setting.split("=")]))
    assert_named(job, "absent", 1)
    job.tell("release")
    assert "Only its counters" in job.succeeds().output and "CLEARED" in job.output


@pytest.mark.parametrize("timing", ["0", "1"])
def test_a_rank_whose_gpu_is_stuck_before_the_op_leaves_no_innocent_named(on_gpus, timing):
    code = """
    torch.cuda._sleep(1)
    step()
    if rank == 1:
        torch.cuda._sleep(40 * 10**9)
    step()
    """
    job = on_gpus(code, ranks=3, TORCH_NCCL_ENABLE_TIMING=timing)
    job.wait_for(HEADLINE)
    verdict = job.until(lambda: (found := verdict_of(job.dir)).alarming and found, "the stall in the folder")
    assert set(verdict.culprits) <= {1}, job.output
