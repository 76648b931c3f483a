"""Real NCCL. `make test-gpu` runs these on a machine with two GPUs; elsewhere they skip."""

import re
import shutil
import subprocess

import pytest

from tests.harness.matrix import HEADLINE


def count_gpus():
    if not shutil.which("nvidia-smi"):
        return 0
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout.count("GPU ")


pytestmark = [pytest.mark.gpu, pytest.mark.skipif(count_gpus() < 2, reason="needs two CUDA devices")]

START = """
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
x = torch.ones(1 << 20, device="cuda")
def step():
    dist.all_reduce(x)
    torch.cuda.synchronize()
step()
"""


@pytest.fixture
def on_gpus(launch, receiver):
    def run(code, **env):
        env = {**receiver.env, "FR_OTEL_STALL_SECONDS": 5, "FR_OTEL_INIT_SECONDS": 120, **env}
        return launch(script="script.py", args=[START + code], ranks=2, cold=True, env=env)

    return run


@pytest.mark.parametrize(("timing", "source"), [("0", "upper_bound"), ("1", "gpu")])
def test_collectives_become_whole_traces(on_gpus, receiver, timing, source):
    on_gpus("for _ in range(9): step()\ntime.sleep(4)", TORCH_NCCL_ENABLE_TIMING=timing).succeeds()

    assert [len(spans) for spans in receiver.traces().values()] == [3] * 10
    assert {s.attributes["collective.duration_source"] for s in receiver.spans if s.parent_id} == {source}


@pytest.mark.parametrize("setting", ["", "TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_CUDA_EVENT_CACHE"])
def test_an_absent_rank_is_named(on_gpus, setting):
    env = {setting: int("WAIT" in setting)} if setting else {}
    job = on_gpus("rank and wait_for('release')\nstep()", **env)
    job.wait_for(r"rank 1 \(.*\) is alive but never entered")


def test_a_graph_capture_survives_and_is_no_stall(on_gpus):
    code = """
for _ in range(5):
    graph = torch.cuda.CUDAGraph()
    dist.all_reduce(x)
    with torch.cuda.graph(graph):
        dist.all_reduce(x)
        time.sleep(2.5)
    graph.replay()
    step()
del graph
"""
    assert not re.search(HEADLINE, on_gpus(code).succeeds().output)


def test_no_context_is_made_on_another_gpu(on_gpus):
    code = """
if rank == 0:
    time.sleep(4)
step()
show("rank", rank, "has", [n for n in range(2) if torch._C._cuda_hasPrimaryContext(n)])
"""
    assert "rank 1 has [1]" in on_gpus(code).succeeds().output
