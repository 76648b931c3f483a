"""The straggler verdict on simulated jobs. tests/test_stragglers.py has real ones."""

import json
from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.messages.verdict_words import explain
from fr_otel.model.snapshot import GroupView, Job, RankState
from fr_otel.model.verdict import Confidence, Excuse, ExcuseKind, VerdictKind
from fr_otel.runfolder.codec import decode, encode
from tests.harness.sim.paces import Run, adds, job_of, jobs_of, records_of

LAYOUTS = ("ddp", "fsdp", "tp_dp", "pipeline", "moe")
TIMINGS = ("host", "gpu", "tick")
# By default each layout is tried with one timing.
EACH_LAYOUT = [
    pytest.param(layout, timing, marks=() if (row - column) % 3 == 0 else pytest.mark.extended)
    for row, layout in enumerate(LAYOUTS)
    for column, timing in enumerate(TIMINGS)
]


def ever_named(run, records=None):
    return {rank for _, job in jobs_of(run, records, every=10) for rank in diagnose(job).culprits}


def with_ranks(job, **changes):
    return replace(job, ranks=tuple(replace(rank, **changes) for rank in job.ranks))


def test_the_rank_of_a_server_that_takes_the_requests_is_no_straggler():
    job = with_ranks(job_of(Run("ddp", steps=100, extra=adds(0.5, 0))), step=None)
    assert diagnose(job).culprits == (0,)
    assert diagnose(with_ranks(job, has_served=True)).kind is VerdictKind.HEALTHY
    assert diagnose(with_ranks(job, has_served=True, step=100)).culprits == (0,)


def test_a_straggler_that_is_at_work_does_not_get_the_advice_for_a_hang():
    job = with_ranks(job_of(Run("ddp", steps=100, extra=adds(0.5, 0))), working=True)
    assert diagnose(job).cause.advice.startswith("compare the culprit's data, host and device")


@pytest.mark.parametrize(("layout", "timing"), EACH_LAYOUT)
def test_a_rank_that_adds_a_tenth_is_named_within_100_steps_whatever_the_clocks_say(layout, timing):
    run = Run(layout, steps=220, extra=adds(0.1, 1, since=120), timing=timing, skew_s=30)
    verdict = diagnose(job_of(run))
    assert (verdict.kind, verdict.culprits) == (VerdictKind.STRAGGLER, (1,))
    assert ever_named(run) == {1}
    (lag,) = verdict.lags
    assert lag.step_delay_s == pytest.approx(0.02, rel=0.2)
    assert lag.since_step == pytest.approx(120, abs=12)
    assert lag.slot.opens_step or (layout, timing) == ("pipeline", "gpu")


@pytest.mark.parametrize("timing", TIMINGS)
def test_a_delay_that_hides_in_the_bubble_names_nobody(timing):
    assert not ever_named(Run("pipeline", extra=adds(0.1, 3), timing=timing))


@pytest.mark.parametrize("knows_steps", [True, False])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp_dp", "pipeline"])
def test_a_rank_that_is_slow_all_through_the_step_is_named(layout, knows_steps):
    run = Run(layout, extra=adds(0.1, 2, where="compute"), knows_steps=knows_steps)
    assert ever_named(run) == {2}


@pytest.mark.parametrize("knows_steps", [True, pytest.param(False, marks=pytest.mark.extended)])
@pytest.mark.parametrize(("layout", "timing"), EACH_LAYOUT)
def test_healthy_jobs_pipeline_bubbles_and_uneven_experts_name_nobody(layout, timing, knows_steps):
    assert not ever_named(Run(layout, 8, timing=timing, skew_s=30, knows_steps=knows_steps, noise=0.03))


@pytest.mark.parametrize(
    "extra",
    [adds(50, 1, since=60, until=61), adds(1, 1, since=60, until=70), adds(10, 0, every=50), adds(0.03, 1)],
    ids=["one hiccup", "ten slow steps", "a checkpoint on rank 0", "3% slower"],
)
@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.extended)])
def test_what_is_brief_rare_or_small_names_nobody(size, extra):
    assert not ever_named(Run(size=size, steps=300, extra=extra))


@pytest.mark.extended
def test_batches_of_very_uneven_length_name_nobody():
    assert not ever_named(Run(size=2, steps=2000, noise=0.3))


def test_a_rank_that_is_faster_than_the_rest_names_nobody():
    assert not ever_named(Run(extra=adds(0.2, 0, 1, 2)))


def test_a_hiccup_elsewhere_does_not_hide_a_straggler():
    slow, hiccup = adds(0.1, 3), adds(100, 1, since=90, until=91)
    (lag,) = diagnose(job_of(Run(extra=lambda *at: slow(*at) + hiccup(*at)))).lags
    assert (lag.rank, lag.step_delay_s) == (3, pytest.approx(0.02, rel=0.2))


def test_a_rank_that_is_late_in_every_fourth_step_is_named():
    assert ever_named(Run("fsdp", steps=200, extra=adds(0.4, 1, every=4))) == {1}


def test_the_delay_is_followed_over_groups_to_its_source():
    verdict = diagnose(job_of(Run("tp_dp", 8, extra=adds(0.1, 5))))
    assert verdict.culprits == (5,)
    assert dict(verdict.waits_for) == {4: 5, 1: 5, 3: 5, 7: 5, 0: 4, 2: 4, 6: 4}


def test_every_rank_of_a_slow_node_is_named_in_a_few_lines():
    job = job_of(Run("tp_dp", 32, tp=8, per_node=8, extra=adds(0.2, *range(8, 16))))
    verdict = diagnose(job)
    assert verdict.culprits == tuple(range(8, 16))
    lines = explain(job, verdict).lines()
    assert len(lines) <= 12 and any(line.endswith("all on node-1") for line in lines)


def test_a_slow_rank_is_not_named_while_another_is_far_slower():
    slow, slower = adds(0.1, 1), adds(0.5, 6)
    assert diagnose(job_of(Run(size=8, extra=lambda *at: slow(*at) + slower(*at)))).culprits == (6,)


def test_the_verdict_clears_once_the_rank_has_recovered():
    run = Run(steps=140, extra=adds(0.1, 3, until=100))
    kinds = {step: diagnose(job).kind for step, job in jobs_of(run, every=20)}
    assert (kinds[100], kinds[140]) == (VerdictKind.STRAGGLER, VerdictKind.HEALTHY)


def test_an_old_onset_is_still_known_roughly():
    (lag,) = diagnose(job_of(Run(size=2, steps=3000, extra=adds(0.1, 1, since=2000)))).lags
    assert lag.since_step == pytest.approx(2000, abs=300) and not lag.from_start


def test_an_agent_that_sees_one_node_blames_only_a_rank_that_it_sees_and_is_not_certain():
    job = job_of(Run("tp_dp", 8, extra=adds(0.1, 5)))
    here, there = (
        diagnose(replace(job, ranks=ranks, partial=True)) for ranks in (job.ranks[4:], job.ranks[:4])
    )
    assert (here.culprits, here.confidence) == ((5,), Confidence.INFERRED)
    assert there.kind is VerdictKind.HEALTHY


def test_a_rank_that_only_waits_for_one_out_of_sight_is_not_blamed():
    job = job_of(Run("tp_dp", 8, extra=adds(0.1, 5)))
    assert diagnose(replace(job, ranks=job.ranks[::2], partial=True)).kind is VerdictKind.HEALTHY


def test_without_timing_it_says_what_it_cannot_see_and_names_the_setting():
    job = job_of(Run(extra=adds(0.1, 3), timing="tick"))
    verdict = diagnose(job)
    text = explain(job, verdict).text()
    assert verdict.confidence is Confidence.INFERRED
    assert "only lateness on the host" in text and "TORCH_NCCL_ENABLE_TIMING=1" in text


def test_without_timing_a_rank_alone_on_its_node_is_named_only_beyond_the_watchdogs_tick():
    run = Run(timing="tick", per_node=1, skew_s=30, extra=adds(0.1, 3))
    assert ever_named(replace(run, step_s=3.0)) == {3}
    assert not ever_named(replace(run, step_s=0.2))


@pytest.mark.parametrize("seed", range(5))
def test_steps_in_time_with_the_watchdog_name_nobody(seed):
    # A step of this layout takes 1.01 times its work: here, three ticks exactly.
    assert not ever_named(Run(timing="tick", per_node=1, step_s=0.3 / 1.01, noise=0.0, seed=seed))


def test_stages_that_share_only_their_tied_weights_are_not_compared():
    run = Run("pipeline", 8, stages=4)
    records = records_of(run)
    for rank in (0, 6):
        tied = [record._replace(group="tied") if record.group == "0" else record for record in records[rank]]
        records[rank] = tied
    job = job_of(run, records)
    tie = GroupView("tied", ranks=(0, 6), entered=1)
    ranks = (replace(r, groups=(*r.groups, tie)) if r.rank in tie.ranks else r for r in job.ranks)
    assert any(lane.group == "tied" for lane in job.ranks[6].pace.lanes)
    assert diagnose(replace(job, ranks=tuple(ranks))).kind is VerdictKind.HEALTHY


def test_a_rank_whose_records_are_lost_is_not_taken_for_slow():
    run = Run("fsdp", steps=200, noise=0.1)
    records = records_of(run)
    records[1] = [record for record in records[1] if record.step % 4 < 2]
    assert not ever_named(run, records)


def test_a_rank_with_an_excuse_is_not_named():
    job = job_of(Run(extra=adds(0.1, 3)))
    excused = replace(job.ranks[3], excuse=Excuse(ExcuseKind.COMPILING, "compiling", 3, 60.0))
    assert diagnose(replace(job, ranks=(*job.ranks[:3], excused))).kind is VerdictKind.HEALTHY


@pytest.mark.parametrize("damage", [{"elapsed_us": ()}, {"seqs": ()}, {"waited_us": (1,)}, {"steps": (1,)}])
def test_a_damaged_pace_is_passed_over(damage):
    job = job_of(Run("fsdp", extra=adds(0.1, 3)))
    pace = job.ranks[0].pace
    damaged = replace(job.ranks[0], pace=replace(pace, lanes=(replace(pace.lanes[0], **damage),)))
    assert diagnose(replace(job, ranks=(damaged, *job.ranks[1:]))).culprits == (3,)


def test_an_ended_run_read_back_from_its_file_says_who_how_much_since_when_and_where():
    job = with_ranks(job_of(Run("tp_dp", noise=0.0, extra=adds(0.1, 3, since=40))), state=RankState.ENDED)
    job = decode(Job, json.loads(json.dumps(encode(job))))
    verdict = diagnose(job)
    assert explain(job, verdict).lines()[:6] == [
        "SLOW  llama, attempt 0: the job ran, but waited for rank 3",
        "culprit    rank 3 (node-1, pid 1003) adds 20 ms to a step of 228 ms: 9% of the job's time",
        "           it has been slow for 14 s, since about step 38",
        "           it is late for all_reduce on mesh_tp [2, 3], the step's first op, "
        "from train (train.py:11)",
        "           its extra time goes to input: it waits for its next batch",
        "next       check the data set's code and the storage that this host reads",
    ]
    (found,) = as_json(job, verdict)["evidence"]["stragglers"]
    assert found["step_delay_seconds"] == pytest.approx(0.02, rel=0.05)
    assert (found["rank"], found["op"], found["group_desc"]) == (3, "all_reduce", "mesh_tp")
