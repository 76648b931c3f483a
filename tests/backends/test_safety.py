"""Reading the legacy NCCL recorder must not harm the GPU. The model says when it would."""

import re

import pytest

from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE, verdict_of

UNSAFE = {
    "blocking wait": {"TORCH_NCCL_BLOCKING_WAIT": 1},
    "no event cache": {"TORCH_NCCL_CUDA_EVENT_CACHE": 0},
    "by choice": {"FR_OTEL_FULL_DUMPS": 0},
}


def test_the_model_notices_a_careless_thread(on_model):
    code = """
    import threading
    rank or dist.all_reduce(x)
    model.driver.set_capturing(1)
    thread = threading.Thread(target=model.dump, args=(True, False))
    thread.start()
    load_batch()
    """
    job = on_model("nccl", code, harmless=False)
    job.wait_for("HARM: a context on GPU 0")
    job.wait_for("HARM: a broken capture")


def test_a_capture_that_another_library_began_is_not_broken_by_dumps(on_model):
    job = on_model("nccl", "step(); model.driver.set_capturing(1); rank and load_batch(); step()")
    job.wait_for(r"rank 1 \(.*never entered all_reduce #2")


def test_no_dump_is_taken_during_a_capture_and_captured_ops_are_no_stall(on_model, receiver):
    code = f"""
    step()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    dist.all_reduce(x)
    model.collective(None, "allreduce_coalesced", x, coalesced=True)
    time.sleep(2.5)
    graph.capture_end()
    step()
    time.sleep({STALL_SECONDS + 3})
    """
    job = on_model("nccl", code).succeeds()

    assert not re.search(HEADLINE, job.output), job.output
    assert sorted(span.attributes["collective.seq"] for span in receiver.spans if span.rank == 0) == [1, 4]


@pytest.mark.parametrize("why", UNSAFE)
def test_with_status_only_it_says_so_once_and_still_names_the_rank(on_model, receiver, why):
    code = """
    pair = dist.new_group([0, 2], group_desc="pair")
    for number in range(4):
        if number == 2 and rank == 1:
            load_batch()
        dist.all_reduce(x)
        rank == 1 or dist.all_reduce(x, group=pair)
        model.synchronize()
    """
    job = on_model("nccl", code, ranks=3, env=UNSAFE[why])
    job.wait_for(r"rank 1 \(.*\) is alive but never entered op #3 on default_pg")
    job.until(lambda: job.metrics().total("fr_pending_op_seconds", rank=0) > STALL_SECONDS, "the wait's age")
    job.tell("release")
    job.succeeds()

    (line,) = [line for line in job.said if "Only its counters" in line and not line.startswith("note")]
    assert next(iter(UNSAFE[why])) in line
    assert not [span for span in receiver.spans if span.state == "done"]
    assert "CLEARED" in job.output


@pytest.mark.parametrize("why", ["blocking wait", "no event cache"])
def test_with_status_only_a_pause_after_sends_is_no_stall(on_model, why):
    code = f"""
    step()
    for _ in range(3):
        (dist.recv if rank else dist.send)(x, 1 - rank)
    model.synchronize()
    time.sleep({STALL_SECONDS + 3})
    """
    job = on_model("nccl", code, env=UNSAFE[why]).succeeds()
    assert not re.search(HEADLINE, job.output), job.output


def test_with_status_only_a_rank_that_may_wait_in_a_recv_is_not_named(on_model):
    code = """
    pair = dist.new_group([0, 1])
    step()
    if rank == 2:
        load_batch()
    if rank == 1:
        dist.recv(x, 2)
        model.synchronize()
    step(pair)
    """
    job = on_model("nccl", code, ranks=3, env=UNSAFE["no event cache"])
    job.wait_for("STALL")
    verdict = job.until(lambda: (found := verdict_of(job.dir)).stalls and found, "the stall")
    assert 1 not in verdict.culprits
