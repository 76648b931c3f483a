"""How NCCL jobs end: torch's watchdog aborts a rank at a timeout, at NCCL's error, and at its GPU's."""

import pytest

from fr_otel.runfolder.outcome import read_outcomes
from tests.gpu.scripts import on_standin_only
from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import verdict_of

pytestmark = pytest.mark.gpu


def final_verdict(job):
    assert job.wait() != 0
    job.until(lambda: not job.agents(), "the agent's end")
    verdict = verdict_of(job.dir)
    return verdict.kind.value, verdict.culprits


def test_the_abort_at_a_timeout_does_not_clear_the_stall(on_gpus, receiver):
    code = f"""
    import datetime
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds={STALL_SECONDS + 5}))
    step(); absent(2); step(); step(); load_batch()
    """
    job = on_gpus(code, ranks=3, start=None)
    assert final_verdict(job) == ("absent", (2,)), job.output
    assert "never entered all_reduce #2" in job.output and "CLEARED" not in job.output, job.output
    assert not [s for s in receiver.spans if s.state == "done" and s.attributes["collective.seq"] > 1]


@on_standin_only
@pytest.mark.parametrize("host", ["load_batch()", "x[0].item()"], ids=["watchdog", "host"])
def test_a_rank_that_dies_of_its_cuda_error_with_an_op_open_is_named(on_gpus, host):
    code = f"""
    step(); rank == 2 and busy_kernel(); dist.all_reduce(x)
    if rank == 2:
        wait_for("fault"); inject("cuda_error", 700); {host}
    x[0].item()
    """
    job = on_gpus(code, ranks=4, FR_OTEL_STALL_SECONDS=60)
    job.until(lambda: job.metrics().total("fr_collective_pending_seconds", rank=2) > 1, "the open op")
    job.tell("fault")
    job.wait_for("rank 2 failed first")
    assert job.until(lambda: verdict_of(job.dir).culprits, "the crash in the folder") == (2,), job.output
    (saved,) = job.until(lambda: read_outcomes(job.dir.glob("*/attempt-*")), "the failure in the folder")
    assert (saved.failure.domain, saved.failure.is_ambiguous) == ("unknown", True), job.output


@on_standin_only
def test_a_rank_that_dies_of_a_network_error_is_not_named(on_gpus):
    code = """
    step(); inject("network_down"); dist.all_reduce(x); time.sleep(2)
    rank == 1 and inject("nccl_error", 6)
    load_batch()
    """
    job = on_gpus(code, ranks=3, FR_OTEL_STALL_SECONDS=60)
    assert final_verdict(job) == ("crashed", ()), job.output
    assert "culprit  " not in job.output, job.output
