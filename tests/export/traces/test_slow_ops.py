import pytest

from fr_otel.export.traces.ids import Ids
from fr_otel.export.traces.spans import GroupInfo, Member
from fr_otel.export.traces.tracer import Tracer
from tests.harness.sim.paces import Run, adds, records_of


def kept(run):
    """The (step, rank) of every span that the nodes' tracers send when nothing is sampled, by trace."""
    groups, records = run.groups(), records_of(run)
    spans = []
    for first in range(0, run.size, run.per_node):
        members = {rank: Member(rank) for rank in range(first, first + run.per_node)}
        tracer = Tracer(Ids("run", "0", 0.0), members, lambda span, _: spans.append(span), 30.0)
        for same_op in zip(*(records[rank] for rank in members), strict=True):
            for rank, record in zip(members, same_op, strict=True):
                tracer.add(rank, [(record, GroupInfo(*groups[record.group]))], 0.0)
    traces = {}
    for span in spans:
        traces.setdefault(span.trace_id, set()).add((span.record.step, span.member and span.member.rank))
    return list(traces.values())


@pytest.mark.parametrize("timing", ["host", "gpu", "tick"])
@pytest.mark.parametrize("per_node", [4, 2, 1])
def test_a_slow_op_is_kept_with_the_late_ranks_span_on_whichever_node_that_is(per_node, timing):
    run = Run("fsdp", extra=adds(20, 3, since=50, until=51), per_node=per_node, timing=timing, skew_s=30)
    traces = kept(run)
    # An upper bound is long too for the ops that were queued behind the slow one.
    assert len(traces) == 1 or (traces and timing == "tick")
    assert all(trace == {(50, rank) for rank in (None, 0, 1, 2, 3)} for trace in traces)


@pytest.mark.parametrize("per_node", [4, 1])
def test_usual_ops_are_not_kept(per_node):
    assert kept(Run("fsdp", steps=300, noise=0.05, per_node=per_node)) == []


def test_one_outlier_does_not_hide_the_next():
    huge, large = adds(100, 3, since=40, until=41), adds(3, 2, since=50, until=51)
    traces = kept(Run("fsdp", extra=lambda *at: huge(*at) + large(*at)))
    assert [min(trace, key=str)[0] for trace in traces] == [40, 50]


def test_a_lasting_slowdown_soon_becomes_the_norm():
    assert 0 < len(kept(Run("fsdp", steps=300, extra=adds(2, 3, since=50)))) < 10
