"""Causes that need no real job: errors' texts, and what a machine reports."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.health import HealthSignal
from fr_otel.model.record import Frame, Payload
from fr_otel.model.snapshot import Ending, RankState
from tests.diagnosis import live
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault

XID = HealthSignal("gpu", "GPU 3 reported Xid 79")
PORT = HealthSignal("network", "InfiniBand port mlx5_0/1 went down")


def hung(fault, rank=2, **changes):
    job = Simulated(Layout(), (Fault(fault, rank),), "nccl").job()
    return replace(job, ranks=tuple(replace(r, **changes) if r.rank == rank else r for r in job.ranks))


def answer(job):
    verdict = diagnose(job)
    return verdict.culprits, verdict.cause.name, verdict.cause.domain.value


@pytest.mark.parametrize(
    ("text", "cause", "domain"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", "out_of_memory", "code"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "out_of_memory", "code"),
        ("AcceleratorError: CUDA error: uncorrectable ECC error encountered", "gpu_error", "machine"),
        ("AcceleratorError: CUDA error: an illegal memory access was encountered", "cuda_error", "unknown"),
        ("RuntimeError: CUDA error: unknown error", "cuda_error", "unknown"),
        ("RuntimeError: CUDA error: unspecified launch failure", "cuda_error", "unknown"),
        ("RuntimeError: CUDA error 911", "cuda_error", "unknown"),
        ("RuntimeError: CUDA error 214", "gpu_error", "machine"),
        ("RuntimeError: NVRM: Xid (PCI:0000:3b:00): 79, pid=12", "gpu_error", "machine"),
        ("RuntimeError: NVRM: Xid (PCI:0000:3b:00): 31, pid=79", "exception", "code"),
        ("RuntimeError: CUDA error: device-side assert triggered", "exception", "code"),
        ("RuntimeError: Expected to have finished reduction in the prior iteration", "skipped_step", "code"),
        ("OSError: [Errno 116] Stale file handle: '/data/shard'", "storage", "data"),
        ("FileNotFoundError: [Errno 2] No such file or directory", "exception", "code"),
    ],
)
def test_an_error_is_the_codes_the_datas_or_the_machines_by_its_text(text, cause, domain):
    assert answer(hung("raise", ending=Ending(1, 1, exception=text))) == ((2,), cause, domain)


@pytest.mark.parametrize(
    ("counted", "cause"), [(True, "out_of_memory"), (False, "unknown"), (None, "unknown")]
)
def test_sigkill_is_a_lack_of_memory_only_if_the_cgroup_has_counted_one(counted, cause):
    job = hung("kill", ending=Ending(1, signal="SIGKILL", out_of_memory=counted))
    assert answer(job)[:2] == ((2,), cause)
    assert ("memory" in explain(job, diagnose(job)).text()) == (counted is not False)


@pytest.mark.parametrize(
    ("health", "expected"),
    [
        ((), ((), "unknown", "unknown")),
        ((XID,), ((2,), "gpu_error", "machine")),
        ((PORT,), ((2,), "link", "network")),
    ],
)
def test_when_all_wait_a_health_signal_names_the_host(health, expected):
    job = hung("network", health=health)
    assert answer(job) == expected and diagnose(job).kind.value == "all_waiting"
    assert all(f"on node-0, {signal.text}" in explain(job, diagnose(job)).text() for signal in health)


def test_a_port_that_is_down_does_not_take_the_blame_from_a_rank_that_never_came():
    assert answer(hung("sleep", health=(PORT,))) == ((2,), "unknown", "unknown")


def test_a_lost_node_is_the_machines_fault():
    assert answer(hung("sleep", state=RankState.LOST)) == ((2,), "node_lost", "machine")


GRADIENTS = {"payload": Payload(size_bytes=4288), "site": Frame("step", "/job/train.py", 27, "backward")}
LOSS = {"payload": Payload(size_bytes=20), "site": Frame("average", "/job/train.py", 114)}


@pytest.mark.parametrize(
    ("turn", "culprit", "left_out"),
    [((LOSS, GRADIENTS), 1, "left out all_reduce #9, which"), ((GRADIENTS, LOSS), 0, "of the backward pass")],
)
def test_of_two_ranks_the_history_tells_a_skipped_backward_from_a_skipped_op(turn, culprit, left_out):
    history = [live.op(seq, **turn[(seq + 1) % 2]) for seq in range(1, 9)]
    ranks = [
        live.waiting(rank, records=(*history, live.op(9, 45.0, **call)))
        for rank, call in enumerate((LOSS, GRADIENTS))
    ]
    verdict = diagnose(live.job(*ranks, size=2))
    assert verdict.culprits == (culprit,) and left_out in verdict.cause.evidence
