"""A rank that waits for its GPU spins, and so does NCCL's proxy. That CPU time must not pass for work."""

import re

import pytest

from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE, verdict_of

# Each job takes up to four cores, so they run one after another.
pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("spinning"), pytest.mark.usefixtures("aborts")]
KERNELS = 3 * STALL_SECONDS * 20
MOVING = {
    "all GPUs have a long queue": f"[busy_kernel(0.05) for _ in range({KERNELS})]",
    "one GPU evaluates": f"rank and [(busy_kernel(0.05), x[0].item()) for _ in range({KERNELS})]",
}


@pytest.mark.parametrize("name", MOVING)
def test_a_job_whose_gpus_compute_is_paused_and_never_ended(on_gpus, name):
    job = on_gpus(f"step(); {MOVING[name]}; step()", STANDIN_SPIN=1).succeeds()
    assert "PAUSED" in job.output and not re.search(HEADLINE, job.output), job.output


def test_a_job_is_ended_when_one_ranks_kernel_is_stuck_under_item(on_gpus):
    job = on_gpus("step(); rank and (busy_kernel(), x[0].item()); step()", STANDIN_SPIN=1)
    assert job.wait(timeout=90) != 0 and "fr-otel: ABORT" in job.settles().output, job.output
    assert verdict_of(job.dir).culprits == (1,) and "waits for its GPU" in job.output, job.output
