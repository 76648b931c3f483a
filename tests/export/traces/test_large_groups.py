"""All the nodes of a large group together keep one trace within what a store takes."""

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from fr_otel.export.otlp.signals import make_resource
from fr_otel.export.traces.ids import Ids
from fr_otel.export.traces.sdk_spans import readable
from fr_otel.export.traces.spans import GroupInfo, Member, State
from fr_otel.export.traces.tracer import Tracer
from fr_otel.model.record import Frame, Status
from tests.diagnosis.live import op

SIZE = 4096
GROUP = GroupInfo("default_pg", tuple(range(SIZE)))
STACK = (Frame("forward", "/env/lib/python3/site-packages/torch/nn/modules/module.py", 1),) * 40


def node(first, sent):
    members = {rank: Member(rank, f"node-{first // 8}", 4000 + rank) for rank in range(first, first + 8)}
    return Tracer(Ids("run", "1", None), members, lambda span, _: sent.append(span), 30), members


def test_a_stall_that_clears_stays_far_under_5_mb_and_keeps_the_absent_rank():
    sent, stuck, done = [], op(6, 45), op(6)
    for first in range(0, SIZE, 8):
        tracer, members = node(first, sent)
        tracer.stuck([(rank, stuck, STACK) for rank in members if rank != 517], GROUP)
        absent = [(Member(517), "in load_batch", STACK)] if first == 0 else []
        tracer.explain_stall(0, stuck, GROUP, absent, False, [517])
        for rank in members:
            tracer.add(rank, [(done, GROUP)], 0)

    (root,) = [span for span in sent if not span.parent_id]
    assert root.extra["fr.omitted_spans"] + sum(s.state is State.STUCK for s in sent if s.member) == SIZE
    assert [span.member.rank for span in sent if span.state is State.ABSENT] == [517]
    resource = make_resource("run", "1", {})
    assert encode_spans(readable(sent, resource)).ByteSize() < 1.5e6


def test_a_waiting_rank_that_the_verdict_names_is_not_left_out():
    sent, stuck = [], op(6, 45)
    tracer, members = node(8, sent)
    tracer.stuck([(rank, stuck, STACK) for rank in members], GROUP)
    assert sent == []
    for _ in range(2):
        tracer.explain_stall(9, stuck, GROUP, [], False, [13])
    assert [(span.member.rank, span.stack) for span in sent] == [(13, STACK), (9, STACK)]


def test_a_rank_that_came_late_or_failed_alone_is_not_left_out():
    sent = []
    tracer, members = node(8, sent)
    late = op(6)._replace(start_ns=op(6).start_ns + 10**9)
    for usual, odd in ((op(6), late), (op(7), op(7, status=Status.FAILED))):
        for rank in members:
            tracer.add(rank, [(odd if rank == 13 else usual, GROUP)], 0)
    assert [span.member.rank for span in sent] == [8, 12, 13] * 2
