"""Reading NCCL's recorder queries CUDA events. That must leave captures and contexts alone."""

import re

import pytest

from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE

pytestmark = pytest.mark.gpu

# An op stays unfinished on rank 0 all through the capture, so that each dump has an event to query.
AROUND_AN_OPEN_OP = """
step()
graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
y = torch.zeros(4, device="cuda").add_(1)
torch.cuda.synchronize()
if rank == 0:
    work = dist.all_reduce(x, async_op=True)
    with torch.cuda.stream(side):
        {begin}(graph)
        y.add_(1)
        {meanwhile}
        {end}(graph)
    open("release", "w").close()
    graph.replay()
    show("replayed", y[0].item())
else:
    load_batch()
    step()
"""
PYTHON = {"begin": "torch.cuda.CUDAGraph.capture_begin", "end": "torch.cuda.CUDAGraph.capture_end"}
# As a C++ library would, past the methods that the hook follows.
NATIVE = {
    "begin": "(lambda g: torch._C._CUDAGraph.capture_begin(g, None, 'global'))",
    "end": "torch._C._CUDAGraph.capture_end",
}


def test_a_careless_thread_does_break_a_capture(on_gpus):
    dump = "import threading as t; t.Thread(target=torch._C._distributed_c10d._dump_nccl_trace).start()"
    job = on_gpus(AROUND_AN_OPEN_OP.format(**PYTHON, meanwhile=f"{dump}; time.sleep(2)"), FR_OTEL=None)
    assert job.wait() != 0 and "captur" in job.output, job.output


@pytest.mark.parametrize("how", [PYTHON, NATIVE], ids=["python", "native"])
def test_a_capture_beside_an_unfinished_op_survives(on_gpus, how):
    job = on_gpus(AROUND_AN_OPEN_OP.format(**how, meanwhile="time.sleep(4)"), FR_OTEL_STALL_SECONDS=30)
    assert "replayed 2.0" in job.succeeds().output


@pytest.mark.parametrize("timing", ["0", "1"])
def test_captured_ops_replay_and_are_no_stall(on_gpus, receiver, timing):
    code = f"""
    def ops():
        dist.all_reduce(x)
        with dist._coalescing_manager():
            dist.all_reduce(x)
            dist.all_reduce(y)
        (dist.recv if rank else dist.send)(y, 1 - rank)
        both = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, z, 1 - rank)]
        for work in dist.batch_isend_irecv(both):
            work.wait()
    y, z = torch.ones_like(x), torch.ones_like(x)
    for _ in range(2):
        ops()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ops()
            time.sleep(2.5)
        x.fill_(1)
        graph.replay()
        show("replayed", z[0].item())
        step()
    time.sleep({STALL_SECONDS + 3})
    del graph
    """
    job = on_gpus(code, TORCH_NCCL_ENABLE_TIMING=timing).succeeds()

    assert job.output.count("replayed 4.0") == 4, job.output
    assert not re.search(HEADLINE, job.output), job.output
    assert {span.state for span in receiver.spans} == {"done"}
    assert {len(spans) for spans in receiver.traces().values()} == {3}


def test_no_context_is_made_that_the_job_did_not_make(launch):
    code = """
    import device
    def contexts(when):
        found = [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]
        show("rank", rank, when, "has", [n for n in found if when == "before" or n != gpu.index], "too many")
    gpu = device.prepare_nccl()
    dist.init_process_group("nccl")
    wait_for("release")
    contexts("before")
    torch.cuda.set_device(gpu)
    time.sleep(3 * (rank == 0))
    dist.all_reduce(torch.ones(4, device=gpu))
    time.sleep(3 * (rank == 0))
    dist.all_reduce(torch.ones(4, device=gpu))
    torch.cuda.synchronize()
    contexts("after")
    dist.destroy_process_group()
    """
    job = launch(script="script.py", args=[code], ranks=2, cold=True, env={"FR_OTEL_STALL_SECONDS": 30})
    job.until(lambda: job.metrics().total("fr_rank_state", state="running") == 2, "both ranks")
    job.tell("release")
    assert job.succeeds().output.count("has [] too many") == 4, job.output
