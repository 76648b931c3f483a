"""A receiver that fails costs telemetry, and the job nothing."""

import contextlib
import threading
import time

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.harness.otlp import Receiver
from tests.harness.waiting import free_port
from tests.safety.plain import assert_unharmed

QUICK = {"OTEL_EXPORTER_OTLP_TIMEOUT": 1, "FR_OTEL_INIT_SECONDS": 120}


def complaints(job):
    return [line for line in job.said if "cannot send" in line]


@pytest.mark.extended
@pytest.mark.parametrize("fault", ["hangs", 503])
def test_while_it_fails_that_is_counted_and_afterwards_data_flows(nursery, without_us, receiver, fault):
    mended = threading.Event()
    receiver.answer = lambda _: (mended.wait() and 503) if fault == "hangs" else fault
    job = nursery.start(env={**receiver.env, **QUICK})
    job.until(lambda: job.metric("fr_export_failures_total", signal="traces"), "a counted failure")
    # What was sent to a receiver that hangs may have arrived, so it is not sent again.
    assert bool(job.metric("fr_export_dropped_total", signal="traces")) == (fault == "hangs")

    receiver.answer = None
    mended.set()
    job.until(lambda: receiver.spans and receiver.points, "data again")
    assert_unharmed(job.finish(), without_us())
    assert len(complaints(job)) == 1


@pytest.mark.parametrize(
    "fault", ["hangs", pytest.param("slow", marks=pytest.mark.extended), "partial success"]
)
def test_a_job_ends_on_time_while_it_fails(nursery, without_us, receiver, fault):
    over = threading.Event()
    partial = ExportTraceServiceResponse(partial_success={"rejected_spans": 1}).SerializeToString()
    asked = []

    def answer(signal):
        asked.append(signal)
        return (
            (200, partial)
            if fault == "partial success"
            else over.wait(600 if fault == "hangs" else 2) and 503
        )

    receiver.answer = answer
    job = nursery.start(env=receiver.env)
    job.until(lambda: "traces" in asked, "an export")
    try:
        assert_unharmed(job.finish(), without_us())
    finally:
        over.set()


@pytest.mark.extended
@pytest.mark.parametrize("away_s", [0, 60])
def test_a_receiver_that_comes_late_gets_all_that_waited_and_the_stall_first(nursery, without_us, away_s):
    port, began = free_port(), time.monotonic()
    job = nursery.start(env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", **QUICK})
    job.wait_for("rank 1 is training")
    job.tell("hang")
    job.wait_for("STALL")
    job.until(lambda: time.monotonic() - began > away_s and complaints(job), "the outage")

    with contextlib.closing(Receiver(port)) as receiver:
        job.until(lambda: any(span.attributes["collective.seq"] == 1 for span in receiver.spans), "old spans")
        assert receiver.spans[0].state in ("stuck", "absent")
        assert job.metric("fr_export_dropped_total") == 0
        assert_unharmed(job.finish(), without_us())
    assert len(complaints(job)) == 1
