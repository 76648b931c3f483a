"""What healthy NCCL jobs send."""

import re
import statistics

import pytest

from fr_otel.sampling import is_sampled
from tests.gpu import standin
from tests.gpu.scripts import IS_NCCL2, TORCH
from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE, verdict_of

pytestmark = pytest.mark.gpu
TIMING = [("0", "upper_bound"), ("1", "gpu")]


def children(receiver):
    return [span for span in receiver.spans if span.parent_id]


def assert_whole_and_quiet(job, receiver):
    assert not re.search(HEADLINE, job.succeeds().output), job.output
    assert {span.state for span in receiver.spans} == {"done"}
    for spans in receiver.traces().values():
        (root,) = [span for span in spans if not span.parent_id]
        assert len(spans) - 1 == root.attributes["collective.group_size"]
    assert verdict_of(job.dir).kind.value == "healthy"


@pytest.mark.parametrize(("timing", "source"), TIMING)
def test_each_kind_of_op_becomes_a_whole_trace(on_gpus, receiver, timing, source):
    code = f"import every_op; every_op.issue(rank, world); time.sleep({STALL_SECONDS + 3})"
    assert_whole_and_quiet(on_gpus(code, ranks=3, TORCH_NCCL_ENABLE_TIMING=timing), receiver)

    own = sorted((span for span in children(receiver) if span.rank == 0), key=lambda span: span.start_ns)
    assert sorted(span.attributes["collective.op"] for span in own) == sorted(
        "all_reduce broadcast reduce all_gather all_gather reduce_scatter all_to_all all_to_all gather "
        "scatter barrier all_gather all_reduce all_reduce send send recv all_reduce".split()
    )
    marked = set() if source == "gpu" else {"gpu_marks"}
    assert {span.attributes["collective.duration_source"] for span in own} - marked == {source}
    assert {span.attributes["collective.backend"] for span in own} == {"nccl2" if IS_NCCL2 else "nccl"}
    assert [span.name for span in own if span.attributes.get("code.function.name") != "issue"] == []


@pytest.mark.parametrize("lazy", ["", pytest.param("1", marks=pytest.mark.extended)], ids=["eager", "lazy"])
@pytest.mark.parametrize("workload", ["ddp", "fsdp2", "tp_dp", "pipeline", "moe", "compiled"])
def test_a_workload_is_traced_and_its_losses_are_untouched(launch, receiver, workload, lazy):
    env = {"JOB_LAZY": lazy, "FR_OTEL_STALL_SECONDS": 60}
    job = launch(workload, steps=5, env={**receiver.env, **env})
    assert_whole_and_quiet(job, receiver)
    assert {span.rank for span in children(receiver)} == {0, 1, 2, 3}

    if standin.is_loaded():
        return  # It does no arithmetic.
    plain = launch(workload, steps=5, env={"FR_OTEL": None, **env}).succeeds()
    ours, theirs = (sorted(re.findall(r"rank \d losses .*", one.output)) for one in (job, plain))
    assert ours == theirs and len(ours) == 4


@pytest.mark.extended
@pytest.mark.parametrize(("timing", "source"), TIMING)
def test_the_wait_for_a_late_rank_is_in_the_others_spans(on_gpus, receiver, timing, source):
    code = """
    for _ in range(10):
        time.sleep(0.5 * rank)
        step()
    """
    job = on_gpus(code, TORCH_NCCL_ENABLE_TIMING=timing).succeeds()

    seconds = [statistics.median(s.seconds for s in children(receiver) if s.rank == rank) for rank in (0, 1)]
    print(f"{source}: {seconds}")
    assert seconds[0] > 0.45 and seconds[1] < seconds[0] - 0.3, job.output
    assert all(("collective.bus_bandwidth" in s.attributes) == (source == "gpu") for s in children(receiver))


def test_a_group_with_gloo_and_nccl_is_traced_on_both(launch, receiver):
    code = """
    import device
    torch.cuda.set_device(device.prepare_nccl())
    dist.init_process_group("cpu:gloo,cuda:nccl")
    for place in ("cuda", "cuda", "cpu") * 3:
        dist.all_reduce(torch.ones(4, device=place))
    torch.cuda.synchronize()
    dist.destroy_process_group()
    """
    assert_whole_and_quiet(launch(script="script.py", args=[code], ranks=2, env=receiver.env), receiver)

    own = [span.attributes for span in children(receiver) if span.rank == 0]
    # From torch 2.16 the two back ends share one counter.
    on_nccl, on_gloo = ((1, 2, 4, 5, 7, 8), (3, 6, 9)) if IS_NCCL2 else (range(1, 7), range(1, 4))
    assert sorted((a["collective.group"], a["collective.seq"]) for a in own) == [
        *(("0", seq) for seq in on_nccl),
        *(("0:gloo", seq) for seq in on_gloo),
    ]


def test_the_members_of_a_batch_end_with_it_and_pair_up(on_gpus, receiver):
    job = on_gpus(
        f"step(); [exchange(x) for _ in range(3)]; step(); time.sleep({STALL_SECONDS + 3})", ranks=3
    )
    assert not re.search(HEADLINE, job.succeeds().output), job.output
    traces = sorted(sorted(s.rank for s in spans if s.parent_id) for spans in receiver.traces().values())
    assert traces == [[0, 1]] * 3 + [[0, 1, 2]] * 2 + [[1, 2]] * 3


@pytest.mark.skipif(TORCH.release < (2, 10), reason="this torch cannot reset its recorder")
def test_a_reset_repeats_nothing_and_what_follows_is_seen(on_gpus, receiver):
    reset = "_reset_fr_trace('nccl2')" if IS_NCCL2 else "_reset_fr_recording_nccl()"
    code = f"""
    for _ in range(3): step()
    wait_for("release")
    torch._C._distributed_c10d.{reset}
    for _ in range(5): step()
    """
    job = on_gpus(code)
    job.until(lambda: len(receiver.spans) == 9, "the first spans")
    job.tell("release")
    job.succeeds()
    assert sorted(s.attributes["collective.seq"] for s in receiver.spans if s.rank == 0) == [*range(1, 9)]


def test_later_ops_that_are_traced_have_their_line(on_gpus, receiver):
    code = """
    def issue():
        dist.all_reduce(x)
    def gather():
        with dist._coalescing_manager():
            for _ in range(2):
                dist.all_gather_into_tensor(x, x[: len(x) // 2])
    for number in range(1, 1600):
        (issue if number % 7 else gather)()
    torch.cuda.synchronize()
    load_batch()
    """
    job = on_gpus(code, FR_OTEL_STALL_SECONDS=60)
    # An exit waits only briefly for an agent that is still starting.
    job.until(lambda: job.metrics().total("fr_collectives_total") >= 2 * 1599, "all ops")
    job.tell("release")
    job.succeeds()

    def spans():
        return {(span.attributes["collective.seq"], span.rank): span for span in children(receiver)}

    sampled = list(filter(is_sampled, range(990, 1600)))
    job.until(lambda: spans().keys() >= {(seq, rank) for seq in sampled for rank in (0, 1)}, "their spans")
    for seq in sampled:
        functions = {spans()[seq, rank].attributes.get("code.function.name") for rank in (0, 1)}
        assert functions == {"issue" if seq % 7 else "gather"}, seq
