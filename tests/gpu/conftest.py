"""Real NCCL, which `make test-gpu` turns on. Ranks share a GPU where there are too few."""

import textwrap

import pytest

from tests.harness.jobs import ON_GPUS

START = """
import device
device.init()
x = torch.ones(1 << 16, device="cuda")
def step(group=None):
    dist.all_reduce(x, group=group)
    torch.cuda.synchronize()
def load_batch():
    wait_for("release")
"""


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not ON_GPUS:
        pytest.skip("needs a CUDA device: make test-gpu")


@pytest.fixture
def on_gpus(launch, receiver):
    """Runs Python text on the ranks of an NCCL job."""

    def run(code, ranks=2, cold=False, **env):
        text = START + textwrap.dedent(code) + "\ndist.destroy_process_group()"
        return launch(script="script.py", args=[text], ranks=ranks, cold=cold, env={**receiver.env, **env})

    return run
