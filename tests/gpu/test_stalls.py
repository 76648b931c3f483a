"""Hangs on NCCL: the log, the run's folder, the metrics and the trace all name the culprit, and no other."""

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.sources.load import load_job
from tests.gpu import standin
from tests.gpu.hangs import HANGS, HAS_HOOKS, STUCK_GPU, TIMING, as_params
from tests.gpu.scripts import IS_NCCL2, legacy_only
from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE, alarm_of, read_verdicts

pytestmark = pytest.mark.gpu

# NCCL's calls return at once, so a rank that waits is held somewhere in CUDA, perhaps with its locks.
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
BLAMES_THE_NETWORK = ("nobody: a dead network", "nobody: a connection that never forms")
STATUS_ONLY = ["TORCH_NCCL_BLOCKING_WAIT=1", "TORCH_NCCL_CUDA_EVENT_CACHE=0", "FR_OTEL_FULL_DUMPS=0"]


def assert_named(job, kind, *culprits):
    job.wait_for(HEADLINE)
    verdict = alarm_of(job)
    assert (verdict.kind.value, verdict.culprits) == (kind, culprits), job.output
    told = job.until(lambda: read_verdicts(job.dir), "the message in the folder")
    assert [saved.verdict.culprits for saved in told] == [culprits], job.output


@pytest.mark.parametrize("name", as_params(HANGS))
def test_the_culprit_is_named_everywhere(on_gpus, receiver, name):
    hang = HANGS[name]
    job = on_gpus(hang.code, ranks=4, start=hang.start, **hang.env)
    assert_named(job, hang.kind, *hang.culprits)
    assert hang.says in job.output, job.output
    assert ("suspect the network" in job.output) == (name in BLAMES_THE_NETWORK), job.output

    job.until(lambda: not hang.culprits or job.metrics().find("fr_verdict_culprit"), "the metrics to follow")
    metrics = job.metrics()
    assert {int(sample.labels["rank"]) for sample in metrics.find("fr_verdict_culprit")} == set(hang.culprits)
    if hang.traced:
        assert max(sample.value for sample in metrics.find("fr_collective_pending_seconds")) >= STALL_SECONDS

        def blamed():
            return {s.rank for s in receiver.spans if s.state == "absent" and "waits for" not in s.name}

        job.until(
            lambda: (blamed() and any(s.state == "stuck" for s in receiver.spans)) or not hang.culprits,
            "spans",
        )
        assert blamed() == set(hang.culprits), job.output


@pytest.mark.extended
@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_the_absent_rank_is_named_wherever_the_others_are_held(on_gpus, way):
    if way in ("print", "new kernel") and standin.is_loaded():
        pytest.skip("the stand-in loads no kernels")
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


@legacy_only
@pytest.mark.parametrize("setting", STATUS_ONLY)
def test_with_status_only_the_rank_is_still_named(on_gpus, setting):
    code = "step(); rank == 1 and load_batch(); step()"
    job = on_gpus(code, ranks=3, **dict([setting.split("=")]))
    assert_named(job, "absent", 1)
    job.tell("release")
    assert "Only its counters" in job.succeeds().output and "CLEARED" in job.output


@legacy_only
def test_with_status_only_a_rank_that_may_wait_in_a_recv_is_not_named(on_gpus):
    code = """
    pair = dist.new_group([0, 1])
    rank and (dist.recv if rank == 1 else dist.send)(x, 3 - rank)
    step(); rank < 2 and step(pair); absent(2)
    rank == 1 and (dist.recv(x, 2), torch.cuda.synchronize())
    step(pair)
    """
    job = on_gpus(code, ranks=3, FR_OTEL_FULL_DUMPS=0)
    job.wait_for("STALL")
    verdict = alarm_of(job)
    assert 1 not in verdict.culprits, job.output


@legacy_only
def test_torchs_own_dumps_show_a_stuck_gpu_where_timing_is_on(on_gpus):
    code = """
    step(); rank == 2 and busy_kernel(); dist.all_reduce(x)
    def dump():
        return torch._C._distributed_c10d._dump_nccl_trace_json()
    while rank != 2 and b'"started"' not in dump():
        time.sleep(0.1)
    os.makedirs("dumps", exist_ok=True)
    open(f"dumps/rank_{rank}", "wb").write(dump())
    show("dumped"); load_batch()
    """
    job = on_gpus(code, ranks=4, FR_OTEL=None, TORCH_FR_BUFFER_SIZE=100, **TIMING)
    job.until(lambda: job.output.count("dumped") == 4, "the dumps")
    dumps = load_job(str(job.folder / "dumps"))
    verdict = diagnose(dumps)
    assert (verdict.kind.value, verdict.culprits, verdict.confidence.value) == ("absent", (2,), "certain")
    assert STUCK_GPU in explain(dumps, verdict).text()


@pytest.mark.skipif(not HAS_HOOKS, reason="before torch 2.14 the methods are wrapped")
def test_the_stacks_that_torch_records_have_no_frame_of_ours(on_gpus):
    code = f"""
    import pickle
    step(); exchange(x); c10d = torch._C._distributed_c10d
    dump = c10d._dump_fr_trace(backend="nccl2") if {IS_NCCL2} else c10d._dump_nccl_trace()
    show("files", *(f["filename"] for entry in pickle.loads(dump)["entries"] for f in entry["frames"]))
    """
    files = on_gpus(code).succeeds().wait_for("files (.*)")[1]
    assert "distributed_c10d.py" in files and "fr_otel" not in files
