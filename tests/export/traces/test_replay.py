"""Saved records as traces."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.export.traces.ids import Ids
from fr_otel.export.traces.replay import Replay, attempt_of
from fr_otel.export.traces.spans import State
from fr_otel.model.record import Status
from tests.harness.dumps import dump, entry, hang, job_of
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault
from tests.views import scenes


def traces(job, ratio=1.0):
    return list(filter(None, Replay(job, diagnose(job)).traces(Ids("run", attempt_of(job), ratio))))


def states(trace):
    return {span.member.rank: span.state.value for span in trace[1:]}


@pytest.mark.parametrize("source", ["live", "dumps", "short ring"])
@pytest.mark.parametrize("fault", ["sleep", "kill", "wrong_shape", "swap", "network"])
def test_each_trace_has_one_root_that_covers_its_children(fault, source):
    cluster = Simulated(Layout(tp=2, pp=2, dp=2), (Fault(fault, 0),), "nccl")
    dumps = {rank: cluster.dump(rank, ring=2000 if source == "dumps" else 12) for rank in range(8)}
    job = cluster.job() if source == "live" else job_of(dumps, history=True)
    found = traces(job)
    assert len({trace[0].trace_id for trace in found}) == len(found)
    for root, *children in found:
        assert root.parent_id is None
        assert {(child.trace_id, child.parent_id) for child in children} == {(root.trace_id, root.span_id)}
        assert len({child.span_id for child in children}) == len(children)
        assert all(root.start_ns <= child.start_ns <= child.end_ns <= root.end_ns for child in children)
    done = sum(record.status is Status.DONE for rank in job.ranks for record in rank.records)
    assert sum(span.state is State.DONE for trace in found for span in trace[1:]) == done


def test_a_send_and_its_recv_share_a_trace():
    job = Simulated(Layout(pp=2, dp=1, steps=1)).job()
    assert sorted(sorted(span.record.op for span in trace[1:]) for trace in traces(job)) == [
        ["all_reduce", "all_reduce"],
        ["recv", "send"],
        ["recv", "send"],
    ]


def test_the_stalled_op_comes_first_with_what_the_absent_rank_does():
    first = traces(scenes.stuck())[0]
    assert states(first) == {0: "stuck", 1: "absent", 2: "stuck", 3: "absent"}
    assert next(span.suffix for span in first[1:] if span.member.rank == 3) == ": in load_batch"


def test_the_culprit_is_among_the_absent_however_many_they_are():
    assert states(traces(scenes.large(), ratio=0)[0])[517] == "absent"


def test_without_rank_0s_dump_traces_still_have_roots():
    dumps = hang(culprit=0)
    del dumps[0]
    stuck, *others = traces(job_of(dumps, history=True))
    assert states(stuck) == {0: "absent", 1: "stuck", 2: "stuck", 3: "stuck"}
    assert [trace[0].parent_id for trace in others] == [None] * 5


def test_a_dump_claims_no_length_of_wait():
    stuck = traces(job_of(hang(), history=True))[0]
    assert {span.message for span in stuck if span.state is State.STUCK} == {
        "unfinished when the dump was taken"
    }


def test_an_op_that_was_merely_under_way_is_no_error():
    job = Simulated(Layout(tp=2, dp=2)).job(age_s=0.1, at=0.2)
    assert any(record.status is Status.OPEN for rank in job.ranks for record in rank.records)
    assert {span.state for trace in traces(job) for span in trace} == {State.DONE}


def test_sampling_keeps_the_stalled_op():
    assert [trace[0].state for trace in traces(job_of(hang(), history=True), ratio=0)] == [State.STUCK]


def test_the_same_dumps_get_the_same_ids_and_other_dumps_do_not():
    job = job_of(hang(), history=True)
    later = [
        replace(r, records=tuple(x._replace(start_ns=x.start_ns + 1) for x in r.records)) for r in job.ranks
    ]
    assert (
        attempt_of(job)
        == attempt_of(job_of(hang(), history=True))
        != attempt_of(replace(job, ranks=tuple(later)))
    )


def test_records_without_a_usable_time_are_counted():
    job = job_of({0: dump([entry(seq=1, time_created_ns=0), entry(seq=2)], 1)}, history=True)
    replay = Replay(job, diagnose(job))
    assert (len(replay), replay.untimed) == (1, 1)
