"""Lost time on simulated jobs, against what the same job gains without the cost."""

import json
from dataclasses import replace

import pytest

from fr_otel.catalog import timing as metrics
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.export.metrics.straggler_samples import straggler_samples
from fr_otel.messages.as_json import as_json
from fr_otel.messages.verdict_words import explain
from fr_otel.model.verdict import VerdictKind
from fr_otel.runfolder.codec import encode
from fr_otel.views.overview import Overview
from fr_otel.views.report.page import render
from tests.harness.sim.paces import Run, adds, job_of, jobs_of, records_of, step_seconds

DDP = Run(steps=32, step_s=1.0, skew_s=30)
PIPELINE = replace(DDP, layout="1f1b", size=6, stages=3, microbatches=4)
SLOW_STAGE = replace(PIPELINE, extra=adds(0.15, 4, 5, where="compute"))


def gain(run, records):
    without = replace(run, extra=adds(0), uneven=0.0, network=(0, 1.0))
    steps = min(30, run.steps - 1 - run.network[0])
    return 1 - step_seconds(records_of(without), steps) / step_seconds(records, steps)


def with_steps(job, ranks, **columns):
    """As if these ranks' hooks had measured this many microseconds in every step."""

    def changed(rank):
        steps = rank.pace.steps
        steps = replace(steps, **{name: (us,) * len(steps.numbers) for name, us in columns.items()})
        return replace(rank, pace=replace(rank.pace, steps=steps))

    return replace(job, ranks=tuple(changed(rank) if rank.rank in ranks else rank for rank in job.ranks))


@pytest.mark.parametrize("timing", ["host", "gpu"])
@pytest.mark.parametrize(
    ("run", "cause", "ranks", "culprits"),
    [
        (replace(DDP, extra=adds(0.2, 2, where="compute")), "slow_worker", (2,), (2,)),
        (replace(PIPELINE, extra=adds(0.2, 3, where="compute")), "slow_worker", (3,), (3,)),
        (SLOW_STAGE, "slow_stage", (4, 5), ()),
        (replace(DDP, size=8, uneven=0.3), "uneven_work", tuple(range(8)), ()),
        (replace(PIPELINE, uneven=0.4), "uneven_work", tuple(range(6)), ()),
        (replace(DDP, layout="tp_dp", network=(11, 8.0)), "slow_network", (0, 1, 2, 3), ()),
    ],
)
def test_each_cause_is_found_with_its_ranks_and_what_removing_it_gains(run, cause, ranks, culprits, timing):
    records = records_of(run := replace(run, timing=timing))
    verdict = diagnose(job_of(run, records))
    (part,) = verdict.lost_time.parts
    assert (part.cause, part.ranks, verdict.culprits) == (cause, ranks, culprits)
    assert (part.share_if_removed or part.share) == pytest.approx(gain(run, records), rel=0.25)


def test_a_slow_stages_share_is_what_spreading_its_work_gains():
    spread = replace(PIPELINE, extra=adds(0.05, *range(6), where="compute"))
    expected = 1 - step_seconds(records_of(spread)) / step_seconds(records_of(SLOW_STAGE))
    assert diagnose(job_of(SLOW_STAGE)).lost_time.share == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("run", [DDP, PIPELINE, replace(PIPELINE, size=3), replace(DDP, layout="moe")])
def test_a_balanced_job_loses_nothing_not_even_to_its_bubble(run):
    job = job_of(run)
    assert "lost time  none found, over 30 steps" in explain(job, diagnose(job)).lines()


def test_a_job_without_an_optimizer_is_measured_by_its_loop():
    (part,) = diagnose(job_of(replace(SLOW_STAGE, knows_steps=False))).lost_time.parts
    assert (part.cause, part.ranks) == ("slow_stage", (4, 5))


def test_a_rank_that_is_late_before_it_does_any_work_has_slow_input():
    verdict = diagnose(job_of(replace(DDP, layout="fsdp", extra=adds(0.2, 1))))
    assert (verdict.lost_time.parts[0].cause, verdict.cause.name) == ("slow_input", "data_loading")


def test_two_odd_steps_are_not_uneven_work():
    job = job_of(replace(DDP, steps=18))
    first = job.ranks[0].pace.steps

    def with_odd_steps(rank):
        longer = [200_000 * (row in (3, 9)) for row in range(len(first.numbers))]
        waits = [0] * len(longer) if rank.rank == 1 else longer
        steps = rank.pace.steps
        steps = replace(
            steps,
            elapsed_us=tuple(map(sum, zip(steps.elapsed_us, longer, strict=True))),
            waited_us=tuple(map(sum, zip(steps.waited_us, waits, strict=True))),
        )
        return replace(rank, pace=replace(rank.pace, steps=steps))

    lost = diagnose(replace(job, ranks=tuple(map(with_odd_steps, job.ranks)))).lost_time
    assert lost.steps == len(first.numbers) and not lost.parts


@pytest.mark.parametrize("run", [replace(DDP, uneven=0.3), replace(DDP, layout="tp_dp", network=(11, 8.0))])
@pytest.mark.parametrize(("starved", "parts"), [(0.005, 1), (0.2, 0)])
def test_what_waits_for_a_core_explain_is_neither_uneven_work_nor_a_slow_network(run, starved, parts):
    job = job_of(run)
    ranks = tuple(replace(rank, pace=replace(rank.pace, starved=starved)) for rank in job.ranks)
    assert len(diagnose(replace(job, ranks=ranks)).lost_time.parts) == parts


def test_a_checkpoint_is_not_lost_time():
    assert not diagnose(job_of(replace(DDP, extra=adds(20, 0, since=20, until=21)))).lost_time.parts


@pytest.mark.parametrize(
    ("ranks", "column", "cause", "kind"),
    [
        ((1,), "input_us", "slow_input", VerdictKind.STRAGGLER),
        ((0, 1, 2, 3), "input_us", "slow_input", VerdictKind.HEALTHY),
        ((1,), "gc_us", "gc", VerdictKind.HEALTHY),
    ],
)
def test_pauses_that_the_hook_has_measured_decide_the_cause(ranks, column, cause, kind):
    verdict = diagnose(with_steps(job_of(replace(DDP, extra=adds(0.25, *ranks))), ranks, **{column: 250_000}))
    (part,) = verdict.lost_time.parts
    assert (part.cause, part.ranks, verdict.kind) == (cause, ranks, kind)
    assert part.share == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("dry_steps", "culprits"), [(20, ()), (1, (1,))])
def test_where_all_loaders_workers_run_dry_the_last_is_no_straggler(dry_steps, culprits):
    job = with_steps(job_of(replace(DDP, extra=adds(0.25, 1))), (1,), input_us=250_000)
    paces = (replace(r.pace, steps=replace(r.pace.steps, dry_steps=dry_steps)) for r in job.ranks)
    ranks = tuple(replace(rank, pace=pace) for rank, pace in zip(job.ranks, paces, strict=True))
    verdict = diagnose(replace(job, ranks=ranks))
    assert verdict.culprits == culprits and verdict.lost_time.parts[0].cause == "slow_input"


def test_a_wait_that_is_not_recorded_after_a_stages_last_send_is_not_its_work():
    run = replace(PIPELINE, extra=adds(0.6, 0, where="compute"))
    records = records_of(run)
    records[5] = [
        r._replace(start_ns=r.start_ns + r.duration_ns - 1000, duration_ns=1000)
        if r.payload.input_shapes == ((25_000,),)
        else r
        for r in records[5]
    ]
    assert [part.ranks for part in diagnose(job_of(run, records)).lost_time.parts] == [(0,)]


def test_nodes_that_report_seconds_apart_still_have_short_steps_in_common():
    run = Run(size=2, per_node=1, steps=900, step_s=0.04, extra=adds(0.3, 1, where="compute"))
    *_, (_, earlier), (_, later) = jobs_of(run, every=150)
    verdict = diagnose(replace(later, ranks=(earlier.ranks[0], later.ranks[1])))
    assert verdict.lost_time.steps >= 16 and verdict.lost_time.share == pytest.approx(0.23, abs=0.02)
    assert len(json.dumps(encode(later.ranks[0].pace.steps), separators=(",", ":"))) < 2500


@pytest.mark.parametrize(
    ("run", "limit"),
    [(replace(DDP, steps=7), "on all ranks: 5 of the 8 needed"), (replace(DDP, timing="tick"), "not timed")],
)
def test_data_that_is_too_short_or_too_coarse_is_never_a_bare_healthy(run, limit):
    job = job_of(run)
    found = as_json(job, diagnose(job))
    assert found["lost_time"]["slowdown"] is None and limit in found["lost_time"]["limit"]
    assert "lost time  cannot be told" in found["message"]


@pytest.mark.parametrize("damage", [{"elapsed_us": ()}, {"numbers": ()}, {"gc_us": (1,)}])
def test_damaged_steps_are_passed_over_and_that_is_said(damage):
    job = job_of(DDP)
    pace = job.ranks[0].pace
    damaged = replace(job.ranks[0], pace=replace(pace, steps=replace(pace.steps, **damage)))
    assert "3 of 4 ranks" in diagnose(replace(job, ranks=(damaged, *job.ranks[1:]))).lost_time.limit


def test_the_json_the_metrics_and_the_heat_map_show_the_same_loss():
    job = job_of(SLOW_STAGE)
    verdict = diagnose(job)
    lost = as_json(job, verdict)["lost_time"]
    (part,) = lost["parts"]
    assert lost["slowdown"] == pytest.approx(1 / (1 - part["share"]), abs=0.001)
    assert (part["cause"], part["ranks"]) == ("slow_stage", [4, 5]) and "move layers" in part["advice"]

    def shares(ranks):
        samples = straggler_samples(replace(job, ranks=ranks), verdict)
        return {s.labels[0]: round(s.value, 4) for s in samples if s.metric is metrics.LOST and s.value}

    assert (shares(job.ranks[:2]), shares(job.ranks[2:])) == ({"slow_stage": part["share"]}, {})
    last_stage = render(Overview(job)).partition(">Stage 2<")[2].partition("</ul>")[0]
    assert last_stage.count('class="costly"') == 2 and "rank 5" in last_stage
