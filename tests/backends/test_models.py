"""The real hook and agent on models of the recorders that no test can run: XCCL's and torchcomms'."""

import re

import pytest

from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE, verdict_of

BACKENDS = {"xccl": "xccl", "torchcomms": "ncclx"}
PAIRS = """
    pairs = [dist.new_group(ranks, group_desc=desc) for ranks, desc in LAYOUT]
    tp, dp = pairs[rank // 2], pairs[2 + rank % 2]
""".replace("LAYOUT", "(([0, 1], 'tp'), ([2, 3], 'tp'), ([0, 2], 'dp'), ([1, 3], 'dp'))")


def ranks_by_trace(receiver):
    return sorted(sorted(s.rank for s in spans if s.parent_id) for spans in receiver.traces().values())


def values(receiver, name):
    return {span.attributes.get(f"collective.{name}") for span in receiver.spans if span.parent_id}


def assert_quiet(job):
    assert not re.search(HEADLINE, job.succeeds().output), job.output


@pytest.mark.parametrize("kind", BACKENDS)
def test_ranks_are_joined_over_groups_and_a_chain_of_waiting_is_followed(on_model, receiver, kind):
    code = """
    for number in range(4):
        if number == 2 and rank == 3:
            load_batch()
        for _ in range(1 + rank // 2):
            step(tp)
        step(dp)
    """
    job = on_model(kind, PAIRS + code, ranks=4)
    job.wait_for(r"rank 3 \(.*\) is alive but never entered all_reduce #(5 on tp|3 on dp)")
    job.wait_for("rank 0 waits for rank 2")
    job.tell("release")
    job.succeeds()

    receiver.spans[:] = [span for span in receiver.spans if span.state == "done"]
    assert ranks_by_trace(receiver) == [[0, 1]] * 4 + [[0, 2]] * 4 + [[1, 3]] * 4 + [[2, 3]] * 8
    assert values(receiver, "backend") == {BACKENDS[kind]}
    assert values(receiver, "duration_source") == {"host" if kind == "torchcomms" else "upper_bound"}
    assert values(receiver, "bus_bandwidth") == {None}
    assert {span.attributes.get("code.function.name") for span in receiver.spans if span.parent_id} == {
        "step"
    }


@pytest.mark.parametrize("late", [False, True])
def test_with_timing_durations_are_the_devices_even_when_they_come_a_poll_late(on_model, receiver, late):
    code = """
    for _ in range(3):
        time.sleep(0.4 * (rank == 3))
        step()
    wait_for("finish")
    """
    job = on_model("xccl", code, ranks=4, timing=True, late_durations=late)
    job.until(lambda: len(receiver.spans) == 15, "the spans")

    assert values(receiver, "duration_source") == {"gpu"}
    for spans in receiver.traces().values():
        children = [span for span in spans if span.parent_id]
        assert min(children, key=lambda span: span.seconds).rank == 3
        for span in children:
            rate = span.attributes["collective.algorithm_bandwidth"]
            assert rate == pytest.approx(1024 / span.seconds)
            assert span.attributes["collective.bus_bandwidth"] == pytest.approx(rate * 2 * 3 / 4)


@pytest.mark.extended
def test_a_finished_op_that_is_retired_late_is_no_stall(on_model, receiver):
    code = f"""
    step()
    time.sleep(2.2 * rank)
    step()
    time.sleep({STALL_SECONDS + 5})
    """
    assert_quiet(on_model("xccl", code, retire_after_s=600, env={"FR_OTEL_STALL_SECONDS": 5}))
    assert ranks_by_trace(receiver) == [[0, 1]] * 2


@pytest.mark.extended
def test_an_op_that_a_destroyed_group_left_unfinished_is_no_stall(on_model):
    code = f"""
    group = dist.new_group()
    model.record(model.backend_of(group), "all_reduce", x)["collective_seq_id"] = 1
    step()
    wait_for("release")
    dist.destroy_process_group(group)
    time.sleep({2 * STALL_SECONDS + 3})
    """
    job = on_model("xccl", code, env={"FR_OTEL_STALL_SECONDS": 2 * STALL_SECONDS})
    job.until(lambda: job.metrics().total("fr_collective_pending_seconds"), "the open op")
    job.tell("release")
    assert_quiet(job)


@pytest.mark.parametrize(("prefix", "under_c10d"), [("rccl", True), ("gloo", True), ("ncclx", False)])
def test_torchcomms_counter_is_not_taken_for_the_groups(on_model, receiver, prefix, under_c10d):
    code = """
    if rank < 2:
        (dist.recv if rank else dist.send)(x, 1 - rank, group=tp)
        model.transfer(tp, x, ("send", 1 - rank), ("recv", 1 - rank))
    step(tp); step(dp); step(tp)
    """
    assert_quiet(on_model("torchcomms", PAIRS + code, ranks=4, prefix=prefix, under_c10d=under_c10d))

    receiver.spans[:] = [span for span in receiver.spans if span.attributes["collective.op"] == "all_reduce"]
    assert ranks_by_trace(receiver) == [[0, 1], [0, 1], [0, 2], [1, 3], [2, 3], [2, 3]]
    assert values(receiver, "backend") == {prefix}


def test_torchcomms_blames_nobody_by_a_count_that_has_missed_ops(on_model):
    code = """
    step()
    wait_for("overrun")
    with model.lock:
        for _ in range(40): dist.all_reduce(x)
    model.synchronize()
    rank == 0 and step()
    load_batch()
    """
    job = on_model("torchcomms", code, ranks=3, env={"TORCH_FR_BUFFER_SIZE": 16})
    job.until(lambda: job.metrics().total("fr_collectives_total") == 3, "the first op")
    job.tell("overrun")
    job.wait_for("overran its Flight Recorder")
    job.wait_for("STALL")
    job.until(lambda: verdict_of(job.dir).stalls, "the stall")
    assert (verdict_of(job.dir).kind.value, verdict_of(job.dir).culprits) == ("unknown", ())


def test_a_back_end_that_nothing_records_is_said_and_never_looks_healthy(on_model):
    job = on_model("xccl", "load_batch()", config="cuda:ucc")
    job.wait_for("does not record this ucc back end")
    job.until(lambda: job.metrics().find("fr_verdict", verdict="unknown"), "an unknown verdict")
    assert job.output.count("does not record") == 1
