"""The queue in front of an exporter, and the size of what it sends."""

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from fr_otel.export.otlp.channel import BATCH, Channel
from fr_otel.export.otlp.replies import Outcome, Result
from fr_otel.export.otlp.signals import make_resource
from fr_otel.export.traces import spans
from fr_otel.export.traces.sdk_spans import readable
from fr_otel.model.record import Frame, Record
from fr_otel.recorder.entries import make_payload
from tests.harness.waiting import wait_until


def test_in_an_outage_the_oldest_ordinary_items_are_dropped_and_counted_and_urgent_ones_kept():
    sent, outcome = [], [Outcome.NOBODY]

    def send(batch):
        result = outcome[0]
        sent.extend(batch if result is Outcome.SENT else ())
        return Result(result)

    channel = Channel("traces", send, lambda *_: None, capacity=100)
    channel.put("stall", urgent=True)
    for number in range(1000):
        channel.put(number)
    assert channel.waiting == 101

    outcome[0] = Outcome.SENT
    wait_until(lambda: not channel.waiting, "the queue to empty")
    channel.close()
    assert (sent, channel.dropped) == (["stall", *range(900, 1000)], 900)


def test_a_batch_of_the_largest_spans_stays_under_4_mib():
    wide = "\N{GRINNING FACE}"
    frame = Frame(wide * 100, wide * 300, 1)
    shapes, dtypes = ((1 << 20,) * 3,) * 5000, tuple(f"{wide * 40}{n}" for n in range(5000))
    payload = make_payload(shapes, shapes, dtypes, dtypes)
    record = Record(
        wide * 200, wide * 60, 1, payload=payload, backend=wide * 40, error=wide * 500, site=frame
    )
    member = spans.Member(0, wide * 100, 1)
    span = spans.Span(1, 1, 1, 1, 2, member, record, wide * 200, 2, spans.State.FAILED, message=wide * 500)
    rendered = readable([span._replace(stack=(frame,) * 100)], make_resource("run", "1", {}))[0]

    assert encode_spans([rendered] * BATCH).ByteSize() < 4 << 20
