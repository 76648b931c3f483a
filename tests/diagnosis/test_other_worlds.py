"""The verdict on a world that is one of several."""

import json
import math
from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.messages.verdict_words import explain
from fr_otel.model.record import Frame, Record, Status
from fr_otel.model.snapshot import (
    Ending,
    GroupView,
    Job,
    Limits,
    Listening,
    RankSnapshot,
    RankState,
    Sharing,
    ThreadState,
    World,
)
from fr_otel.model.verdict import Activity, Part, Proof, Severity, VerdictKind
from fr_otel.views.overview import Overview
from fr_otel.views.report.page import render
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated, as_worlds
from tests.harness.sim.training import Fault

LIMITS = Limits(abort_s=60.0)
LAYOUTS = [Layout(dp=8), Layout(tp=2, dp=4), Layout(tp=2, pp=2, dp=2), Layout(pp=4, dp=2)]


def named(job, verdict):
    """The pids of the culprits, in this world and in others."""
    found = as_json(job, verdict)
    elsewhere = {one["pid"] for one in found["outsiders"] if one["part"] == "culprit"}
    return elsewhere | {job.ranks[rank].pid for rank in found["culprits"]}


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"tp{layout.tp}-pp{layout.pp}")
def test_every_world_names_the_same_process_however_the_job_is_split(layout, backend):
    for culprit in (0, 3, 6):
        whole = Simulated(layout, [Fault("sleep", rank=culprit, at=0.5, seconds=math.inf)], backend).job()
        for sizes in ((4, 4), (1, 7), (2, 3, 3)):
            for job in as_worlds(whole, sizes):
                verdict = diagnose(job)
                assert named(job, verdict) == {whole.ranks[culprit].pid}, explain(job, verdict).text()
                stalls = (n for s in verdict.stalls for n in (*s.waiting, *s.absent, *s.members, *s.unseen))
                assert {*verdict.awaited, *verdict.waiting, *stalls} <= set(range(job.world_size))


def test_a_world_that_hears_from_no_other_blames_none_of_its_own_ranks():
    whole = Simulated(Layout(tp=2, dp=2), [Fault("sleep", rank=2, at=0.5, seconds=math.inf)]).job(
        limits=LIMITS
    )
    job = replace(as_worlds(whole, (2, 2))[0], others=())
    verdict = diagnose(job)
    assert (verdict.kind, verdict.activity, verdict.abort_in_s) == (VerdictKind.PAUSED, Activity.MOVING, None)
    assert "of this group, outside this job" in explain(job, verdict).text()


def process(rank, *records, member=None, entered=3, at="serve", line=1, still_s=100.0, **fields):
    """A rank of a world of two, and perhaps a member of the shared group `w`."""
    views = [GroupView("0", "default_pg", "gloo", (0, 1), 7 + any(r.group == "0" for r in records))]
    if member is not None:
        views.append(GroupView("w", "weights", "gloo", None, entered, shared=Sharing("w", member, 2)))
    known = {
        "quiet_s": still_s,
        "idle_s": still_s,
        "working": still_s < 30,
        "thread_state": ThreadState.BLOCKED,
    }
    stack = (Frame(at, "/job/main.py", line),)
    return RankSnapshot(
        rank,
        RankState.RUNNING,
        "host",
        100 + rank,
        None,
        tuple(views),
        records,
        stack=stack,
        **known | fields,
    )


def waits(group, seq, age_s=100.0, op="broadcast"):
    return Record(group, op, seq, status=Status.OPEN, backend="gloo", timeout_s=1800.0, age_s=age_s)


def job_of(ranks, *others, **world):
    others = (tuple(replace(rank, pid=rank.pid + 100 * n) for rank in one) for n, one in enumerate(others, 1))
    worlds = (World(f"other{n}", "1-b", "other.py", one, **world) for n, one in enumerate(others))
    return Job(tuple(ranks), len(ranks), "own", "1-a", LIMITS, others=tuple(worlds))


SENDER = [process(0, waits("w", 4), member=0, entered=4, step=9), process(1, waits("0", 8), step=9)]
ASKER = [process(0, at="ask", step=9), process(1, waits("0", 8), step=9)]
IDLE_SERVER = [process(0, listening=Listening.TRAINING_THREAD), process(1, waits("0", 8))]
BUSY = [process(0, at="generate", still_s=1.0), process(1, still_s=1.0)]


def test_the_wait_is_followed_through_the_other_worlds_own_ops():
    job = job_of(SENDER, [process(0, waits("0", 8), member=1), process(1, at="load_weights")])
    verdict = diagnose(job)
    assert (verdict.kind, verdict.culprits, named(job, verdict)) == (VerdictKind.ABSENT, (), {201})
    assert "load_weights" in explain(job, verdict).text()
    assert "load_weights" in render(Overview(job)) and json.dumps(as_json(job, verdict))


def test_a_server_that_waits_for_requests_is_at_fault_while_a_trainer_waits_for_it():
    server = [process(0, member=1, listening=Listening.TRAINING_THREAD), process(1)]
    verdict = diagnose(job_of(server, SENDER))
    assert (verdict.culprits, verdict.outsiders[0].part) == ((0,), Part.WAITING)


@pytest.mark.parametrize(
    ("awaited", "aborts", "abort_in_s"),
    [({"still_s": 1.0}, False, None), ({}, False, -40.0), ({}, True, 20.0), ({"step": 9}, False, None)],
    ids=["it moves", "it is still", "its own agent ends it first", "it is a replica"],
)
def test_when_a_world_ends_itself_for_a_process_of_another(awaited, aborts, abort_in_s):
    verdict = diagnose(job_of(SENDER, [process(0, member=1, **awaited), process(1)], aborts=aborts))
    assert verdict.abort_in_s == abort_in_s


def test_a_member_that_has_crashed_is_a_proof_but_no_crash_of_this_world():
    gone = replace(process(0, member=1), state=RankState.CRASHED, ending=Ending(1, 1))
    verdict = diagnose(job_of(SENDER, [gone, process(1)]))
    assert (verdict.kind, verdict.proof, verdict.culprits) == (VerdictKind.ABSENT, Proof.EXITED, ())
    assert verdict.abort_in_s < 0


def test_the_silence_of_another_worlds_agent_proves_nothing():
    verdict = diagnose(job_of(SENDER, [process(0, member=1), process(1)], unheard=True))
    assert (verdict.kind, verdict.abort_in_s) == (VerdictKind.PAUSED, None)


def test_a_wait_for_an_unknown_member_is_a_stall_at_half_the_timeout_and_is_never_ended():
    job = job_of([process(0, waits("w", 4, 901.0), member=0, entered=4)])
    verdict = diagnose(job)
    assert (explain(job, verdict).title, verdict.severity) == ("STALL", Severity.CRITICAL)
    assert (named(job, verdict), verdict.suspects, verdict.abort_in_s) == (set(), (), None)


def test_worlds_that_issue_different_ops_are_a_proven_mismatch():
    job = job_of(SENDER, [process(0, waits("w", 4, op="all_reduce"), member=1, entered=4), process(1)])
    verdict = diagnose(job)
    assert (verdict.proof, named(job, verdict)) == (Proof.MISMATCH, set())
    assert "waits in all_reduce #4 on weights" in explain(job, verdict).text()


def test_a_server_that_waits_early_in_a_shared_op_does_not_pause_a_trainer_that_trains():
    trainer = [process(0, member=0, still_s=0.1, step=9), process(1, still_s=0.1, step=9)]
    server = [process(0, waits("w", 4), member=1, entered=4), process(1)]
    assert diagnose(job_of(trainer, server)).kind is VerdictKind.HEALTHY
    assert diagnose(job_of(server, trainer)).kind is VerdictKind.PAUSED


@pytest.mark.parametrize(
    ("own", "other", "is_a_stall"),
    [
        (ASKER, BUSY, False),
        (ASKER, IDLE_SERVER, True),
        ([replace(ASKER[0], sleeps_on=True), ASKER[1]], BUSY, True),
        (ASKER, [replace(rank, step=5) for rank in BUSY], True),
        (IDLE_SERVER, BUSY, False),
        (IDLE_SERVER, ASKER, False),
    ],
    ids=["rollouts", "all still", "one long sleep", "both train", "requests", "the trainer is stuck"],
)
def test_a_rank_that_stands_still_is_no_stall_while_it_may_be_waiting_for_another_role(
    own, other, is_a_stall
):
    verdict = diagnose(job_of(own, other))
    assert (verdict.hangs, verdict.abort_in_s is not None) == (is_a_stall, is_a_stall)


def test_when_all_roles_stand_still_in_no_op_each_shows_the_stacks_of_all():
    trainer = [process(rank, at="ask", still_s=400.0, step=9) for rank in (0, 1)]
    server = [
        process(0, still_s=400.0, listening=Listening.TRAINING_THREAD),
        process(1, at="work", still_s=400.0),
    ]
    for job in (job_of(trainer, server), job_of(server, trainer)):
        verdict = diagnose(job)
        assert (verdict.kind, verdict.culprits) == (VerdictKind.ALL_STUCK, ())
        text = explain(job, verdict).text()
        assert all(part in text for part in ("ranks 0,1 are in ask", "in serve", "in work")), text


@pytest.mark.parametrize("records", [(), (waits("0", 8, 800.0),)], ids=["no op", "a worker waits"])
def test_an_idle_server_with_no_other_role_deserves_no_alert(records):
    server = [
        process(0, still_s=800.0, listening=Listening.TRAINING_THREAD),
        process(1, *records, still_s=800.0),
    ]
    verdict = diagnose(job_of(server))
    assert (verdict.kind, verdict.severity, verdict.abort_in_s) == (VerdictKind.PAUSED, None, None)


def test_a_trainer_that_has_a_listening_thread_is_no_server():
    assert diagnose(job_of([replace(rank, step=9) for rank in IDLE_SERVER])).culprits == (0,)


def replica(member, line, **fields):
    last = Record("w", "all_reduce", 3, backend="gloo", site=Frame("loop", "/job/main.py", 20))
    return [process(0, last, member=member, at="loop", line=line, step=9, **fields)]


@pytest.mark.parametrize(
    ("own", "other", "pids"), [(20, 15, {200}), (15, 20, {100}), (15, 22, {200}), (15, 15, set())]
)
def test_of_replicas_that_stand_still_the_one_that_is_behind_in_their_loop_is_named(own, other, pids):
    job = job_of(replica(0, own), replica(1, other))
    assert named(job, diagnose(job)) == pids


def test_a_replica_stays_named_once_the_others_have_gone_on_and_they_are_healthy():
    (moving,) = replica(1, 20, still_s=0.1)
    old = moving.groups[-1]
    views = (
        replace(old, shared=replace(old.shared, destroyed=True)),
        replace(old, key="v", shared=Sharing("v", 0, 1)),
    )
    others = [replace(moving, groups=views)]
    assert diagnose(job_of(replica(0, 15), others)).culprits == (0,)
    assert diagnose(job_of(others, replica(0, 15))).kind is VerdictKind.HEALTHY
    server = [replace(replica(0, 15)[0], step=None)]
    assert not diagnose(job_of(server, others)).hangs


def test_a_replica_stays_named_after_the_op_that_waited_for_it_has_timed_out():
    failed = Record("w", "all_reduce", 4, status=Status.FAILED, duration_ns=60 * 10**9, error="timed out")
    others = [process(0, failed, member=1, entered=4, still_s=1.0, step=9)]
    assert diagnose(job_of(replica(0, 15), others)).culprits == (0,)
    # An op that has finished there shows only that its record here was lost.
    finished = [replace(others[0], records=(failed._replace(status=Status.DONE),))]
    assert not diagnose(job_of(replica(0, 15), finished)).hangs


def test_a_trainer_that_has_destroyed_its_group_while_it_waits_for_rollouts_is_no_hang_at_exit():
    ending = {"ending": Ending(1), "exiting": True, "still_s": 400.0, "step": 9}
    trainer = [replace(process(rank, **ending), state=RankState.ENDED) for rank in (0, 1)]
    assert not diagnose(job_of(trainer, BUSY)).alarming
    assert diagnose(job_of(trainer)).hangs


def test_the_blame_is_in_doubt_only_where_another_world_has_stopped_with_work_in_hand():
    stopped = [process(rank, at="generate") for rank in (0, 1)]
    assert diagnose(job_of(ASKER, stopped)).confidence == "inferred"
    assert diagnose(job_of(ASKER, IDLE_SERVER)).confidence == "certain"
