"""What the user reads."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import GroupView, RankState
from fr_otel.model.verdict import Excuse, ExcuseKind
from tests.diagnosis.live import LOADING, around, ended, idle, job, op, waiting
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault


def text(made, **options):
    return explain(made, diagnose(made), **options).text()


def test_a_stall_says_who_where_what_and_who_waits():
    groups = [GroupView(key, desc, "gloo", ranks) for key, desc, ranks in (("1", "mesh_tp", (2, 3)),)]
    in_tp = waiting(2, record=op(1, 45.0, group="1", site=Frame("forward", "/job/model.py", 31)))
    made = job(
        waiting(0), waiting(1), in_tp, idle(3, stack_unchanged_s=45.0), groups=groups, location="/runs/ft"
    )
    assert text(made, trace_id="5b8a").splitlines() == [
        "STALL  llama-ft, attempt 2: no progress for 45 s; the timeout comes in 9 min",
        "culprit    rank 3 (node-1, pid 4003) is alive but never entered all_reduce #6 on default_pg "
        "[0, 1, 2, 3]",
        "           it is in load_batch (train.py:159), unchanged for 45 s",
        "wait       nothing that is awaited has moved for 45 s; it may yet end",
        "next       read the culprit's stack to see what holds it up; "
        "if the wait is intended, name the function in "
        "FR_OTEL_EXPECTED_FUNCTIONS, or use fr_otel.expected_wait",
        "others     ranks 0,1 wait for rank 3 in step (train.py:80); "
        "rank 2 waits for rank 3 in forward (model.py:31)",
        "           ranks 0-2 are in step (train.py:80), inside all_reduce (distributed_c10d.py:3000)",
        "evidence   4 of 4 ranks reporting; trace 5b8a; saved in /runs/ft",
    ]


@pytest.mark.parametrize(
    ("culprit", "words"),
    [
        (idle(3, state=RankState.SILENT), "holds the GIL"),
        (idle(3, state=RankState.STOPPED), "is stopped"),
        (ended(idle(3)), "has ended and never entered"),
        (
            ended(idle(3), exception="ValueError: bad\nbatch", traceback=LOADING),
            "raised ValueError: bad\n           it was in",
        ),
        (ended(idle(3), signal="SIGKILL"), "died of SIGKILL"),
        (
            idle(3, excuse=Excuse(ExcuseKind.COMPILING, "", 3, 200)),
            "is compiling; no alarm for another 3 min",
        ),
    ],
)
def test_it_says_what_the_rank_is_doing(culprit, words):
    assert f"rank 3 (node-1, pid 4003) {words}" in text(around(culprit))


def test_culprits_with_the_same_stack_are_said_together():
    lines = text(job(waiting(0), waiting(1), idle(2), idle(3))).splitlines()
    assert lines[1].startswith("culprit    ranks 2,3 (node-1) are alive but") and lines[2].startswith(
        "           they are in load_batch"
    )


def test_a_node_alone_says_so():
    assert "2 of 4 ranks reporting; only this node is seen" in text(job(waiting(0), waiting(1), partial=True))


def test_a_mismatch_shows_each_sides_call():
    said = text(Simulated(Layout(dp=4), (Fault("wrong_shape", 0, 0.4),)).job())
    assert "rank 0: all_reduce Float [7]" in said and "ranks 1-3: all_reduce Float [1000]" in said


@pytest.mark.parametrize("fault", ["sleep", "wrong_op", "network", "raise"])
def test_the_message_stays_short_for_hundreds_of_ranks(fault):
    lines = text(Simulated(Layout(8, 4, 8, steps=2), (Fault(fault, 77),), "nccl").job()).splitlines()
    assert len(lines) <= 12 and max(map(len, lines)) <= 250


def test_the_jobs_own_text_stays_text():
    evil = "\x1b[2J\nSTALL"
    culprit = replace(idle(3, stack=(Frame(evil, evil, 1),), notes=(evil,)), host=evil)
    made = replace(around(culprit), run=evil, location=evil)
    assert all(line.isprintable() for line in explain(made, diagnose(made)).lines())


def test_a_hang_that_was_ended_keeps_the_advice_for_its_wait_and_will_not_yet_end():
    ranks = (ended(rank, signal="SIGTERM") for rank in (waiting(0), waiting(1), waiting(2), idle(3)))
    said = text(job(*ranks, aftermath="ended by fr-otel"))
    assert "rank 3 (node-1, pid 4003) never entered" in said and "nothing that is awaited has moved" in said
    assert "culprit ended before" not in said and "may yet end" not in said
