"""The table of docs/hangs.md, row by row: the verdict, its severity, and whether the job may be ended."""

from dataclasses import replace

import pytest

from fr_otel.agent.incident.abort import agrees
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.judge import place_of
from fr_otel.messages.as_json import as_json
from fr_otel.model.record import Stage
from fr_otel.model.snapshot import GroupView, Limits, RankState, ThreadState
from fr_otel.model.verdict import Excuse, ExcuseKind
from tests.diagnosis.live import around, ended, idle, job, op, waiting

LIMITS = Limits(stall_s=30, pause_s=200, abort_s=60)
MOVES = {"idle_s": 1.0, "working": True, "work": "it computes", "thread_state": ThreadState.WORKING}
PAIRS = [GroupView(key, "pair", "gloo", (0, 1)) for key in "12"]


def judged(seen):
    verdict = diagnose(seen)
    shown = as_json(seen, verdict)
    ends = verdict.abort_in_s is not None and verdict.abort_in_s <= 0
    answer = shown["proof"] or shown["activity"]
    return shown["verdict"], shown["awaited"], answer, shown["evidence"]["severity"], ends


def awaiting(rank, waited_s, limits=LIMITS):
    return around(replace(rank, quiet_s=waited_s), waited_s, limits=limits)


@pytest.mark.parametrize(
    ("waited_s", "still", "moving"),
    [
        (45, ("absent", "warning", False), ("paused", None)),
        (70, ("absent", "warning", True), ("paused", None)),
        (210, ("absent", "critical", True), ("paused", "warning")),
        (310, ("absent", "critical", True), ("absent", "critical")),
    ],
)
def test_a_still_and_a_moving_wait_as_time_passes(waited_s, still, moving):
    assert judged(awaiting(idle(3, idle_s=waited_s), waited_s)) == (still[0], [3], "still", *still[1:])
    assert judged(awaiting(idle(3, **MOVES), waited_s)) == (moving[0], [3], "moving", moving[1], False)


def test_the_abort_limit_counts_from_the_last_movement():
    assert judged(awaiting(idle(3, idle_s=40.0), 150))[2:] == ("still", "warning", False)


def test_a_declared_wait_is_silent_even_past_half_the_timeout():
    declared = idle(3, idle_s=400.0, excuse=Excuse(ExcuseKind.EXPECTED, "save", 3, 60.0))
    assert judged(awaiting(declared, 400)) == ("paused", [3], "moving", None, False)


def crossed(**second):
    ranks = [waiting(0, record=op(1, 70.0, group="1")), waiting(1, record=op(1, 70.0, group="2"), **second)]
    return job(*ranks, size=2, groups=PAIRS, limits=LIMITS)


@pytest.mark.parametrize(
    ("seen", "proof"),
    [
        (awaiting(waiting(3, record=op(6, 70.0, name="broadcast")), 70), "mismatch"),
        (crossed(), "cycle"),
        (awaiting(ended(idle(3)), 70), "exited"),
        (awaiting(idle(3, state=RankState.LOST), 70), "node_lost"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_proven_wait_is_critical_at_once_and_is_ended(seen, proof):
    assert judged(seen)[2:] == (proof, "critical", True)


def test_a_cycle_through_a_rank_that_works_on_is_no_proof():
    assert judged(crossed(**MOVES)) == ("paused", [1], "moving", None, False)


def test_one_gpu_that_stays_behind_is_still_and_all_that_compute_move():
    def on_gpus(*stages):
        ranks = (
            waiting(rank, 70.0, op(6, 70.0, backend="nccl", stage=stage), idle_s=70.0)
            for rank, stage in enumerate(stages)
        )
        return job(*ranks, size=2, limits=LIMITS)

    assert judged(on_gpus(Stage.STARTED, Stage.QUEUED)) == ("absent", [1], "still", "warning", True)
    assert judged(on_gpus(Stage.QUEUED, Stage.QUEUED)) == ("paused", [0, 1], "moving", None, False)
    assert judged(on_gpus(None, None)) == ("all_waiting", [0, 1], None, "warning", False)


def test_a_rank_that_waits_in_the_jobs_store_is_not_blamed_while_another_works():
    in_store = idle(1, idle_s=70.0, waits_in_store=True)
    ranks = waiting(0, record=op(1, 70.0, group="1")), in_store, idle(2, **MOVES)
    assert judged(job(*ranks, size=3, groups=PAIRS, limits=LIMITS))[:3] == ("paused", [1], "moving")


def test_a_stall_is_not_ended_while_a_rank_that_nobody_awaits_works():
    ranks = waiting(0, record=op(1, 70.0, group="1")), idle(1, idle_s=70.0), idle(2, **MOVES)
    assert judged(job(*ranks, size=3, groups=PAIRS, limits=LIMITS)) == (
        "absent",
        [1],
        "still",
        "warning",
        False,
    )


def test_a_still_wait_that_has_cleared_raises_the_threshold_and_the_abort_limit_fivefold():
    taught = replace(LIMITS, longest_still_s=35.0)
    assert judged(awaiting(idle(3, idle_s=170.0), 170, taught)) == ("paused", [3], "still", None, False)
    assert judged(awaiting(idle(3, idle_s=180.0), 180, taught)) == ("absent", [3], "still", "warning", True)


def test_a_job_is_not_ended_again_at_the_step_and_place_of_its_last_end():
    first = awaiting(idle(3, idle_s=70.0, step=8), 70)
    again = replace(LIMITS, ended_before=place_of(IndexedJob(first), diagnose(first)))
    ends = [judged(awaiting(idle(3, idle_s=70.0, step=step), 70, again))[-1] for step in (8, 9)]
    assert ends == [False, True]


def test_a_node_obeys_an_order_without_proof_only_if_all_its_ranks_rest():
    listening = GroupView("1", "control", "gloo", (0, 1), idle=True)
    posted = {**MOVES, "records": (op(1, 70.0, group="1", name="recv", peer=0),)}
    blocked = waiting(0, 70.0, idle_s=1.0, thread_state=ThreadState.BLOCKED)
    assert agrees(job(blocked, idle(1, idle_s=70.0), size=2), False, 60)
    for state in (ThreadState.WORKING, ThreadState.BLOCKED):
        worker = idle(1, **{**posted, "thread_state": state})
        assert not agrees(job(blocked, worker, size=2, groups=[listening]), False, 60)
    assert not agrees(job(idle(0, **MOVES), idle(1, **MOVES), size=2), True, 60)
