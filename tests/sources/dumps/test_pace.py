import pickle
from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.verdict import VerdictKind
from fr_otel.sources.load import load_job
from tests.harness.sim.paces import Run, adds, dumps_of


def verdict_on_dumps(run, folder, change=lambda dump: dump):
    for rank, dump in dumps_of(run):
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(change(dump)))
    return diagnose(load_job(str(folder)))


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp_dp"])
def test_timed_dumps_name_the_straggler_and_claim_no_step(layout, tmp_path):
    verdict = verdict_on_dumps(Run(layout, steps=50, extra=adds(0.1, 3), timing="gpu", skew_s=30), tmp_path)
    (lag,) = verdict.lags
    assert (verdict.kind, lag.rank) == (VerdictKind.STRAGGLER, 3)
    assert lag.share == pytest.approx(0.09, abs=0.025)
    assert (lag.since_step, lag.step_delay_s) == (None, None)


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp_dp", "moe"])
def test_timed_dumps_of_a_healthy_job_name_nobody(layout, tmp_path):
    run = Run(layout, steps=50, timing="gpu", skew_s=30, noise=0.03)
    assert verdict_on_dumps(run, tmp_path).kind is VerdictKind.HEALTHY


def test_a_clock_that_is_ahead_is_not_taken_for_lateness_in_dumps_without_timing(tmp_path):
    verdict = verdict_on_dumps(Run(timing="tick", steps=40, skew_s=0.05, per_node=1), tmp_path)
    assert (verdict.kind, verdict.lost_time.slowdown) == (VerdictKind.HEALTHY, None)
    assert "TORCH_NCCL_ENABLE_TIMING=1" in verdict.lost_time.limit


def in_batches(dump):
    """As `batch_isend_irecv` records them: the entry that closes a batch has its state and duration."""
    entries = []
    for raw in dump["entries"]:
        if raw["is_p2p"]:
            unfinished = {"state": "scheduled", "retired": False, "duration_ms": None}
            entries.append({**raw, **unfinished, "time_discovered_completed_ns": None})
            raw = {**raw, "profiling_name": "nccl:coalesced", "is_p2p": False}
        entries.append(raw)
    return {**dump, "entries": [{**raw, "record_id": number} for number, raw in enumerate(entries)]}


def wrapped(dump):
    """The ring has lost the first steps, and more of them on the stages that have more ops."""
    return {**dump, "entries": dump["entries"][-250:]}


@pytest.mark.parametrize("change", [in_batches, wrapped])
def test_a_pipelines_dumps_tell_a_slow_stage_from_a_slow_worker(change, tmp_path):
    run = Run("1f1b", 6, 20, stages=3, microbatches=4, timing="gpu", skew_s=30)
    for ranks, cause in (((4, 5), "slow_stage"), ((2,), "slow_worker")):
        slow = replace(run, extra=adds(0.3, *ranks, where="compute"))
        (part,) = verdict_on_dumps(slow, tmp_path, change).lost_time.parts
        assert (part.cause, part.ranks) == (cause, ranks)


@pytest.mark.parametrize("damage", [{"time_created_ns": "x"}, {"duration_ms": float("nan")}, {"pg_id": 7}])
def test_one_damaged_entry_among_the_old_ones_does_no_harm(damage, tmp_path):
    def damaged(dump):
        dump["entries"][30].update(damage)
        return dump

    assert not verdict_on_dumps(Run(size=2, steps=20, timing="gpu"), tmp_path, damaged).culprits
