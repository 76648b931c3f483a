"""What counts as exported follows from the receiver's reply, over HTTP and gRPC."""

import contextlib
import email.utils
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fr_otel import config, stderr
from fr_otel.catalog.metric import Metric, Sample
from fr_otel.commands.doctor import as_agent
from fr_otel.export.otlp.destination import Sender, destination
from fr_otel.export.otlp.logs import Log
from fr_otel.export.otlp.metrics import Reading
from fr_otel.export.otlp.replies import Outcome
from fr_otel.export.otlp.signals import Otlp, make_resource
from fr_otel.export.traces import spans
from fr_otel.model.record import Record
from tests.harness.drip import STARTS, dripping
from tests.harness.prometheus import http_server
from tests.harness.servers import program
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.release

RESOURCE = make_resource("run", "1", {})
SPAN = spans.Span(1, 1, None, 1, 2, spans.Member(0), Record("0", "all_reduce", 1))
BATCH = [spans.render(SPAN, RESOURCE)]


def rejecting(count, why=""):
    partial = {"rejected_spans": count, "error_message": why}
    return ExportTraceServiceResponse(partial_success=partial).SerializeToString()


def settings_for(url, protocol=""):
    return config.load({"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol})[0]


def sender(url, protocol="", timeout_s=30):
    return Sender(destination(settings_for(url, protocol), "traces"), timeout_s)


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(stderr, "_said", {})
    monkeypatch.setattr(stderr, "say", lines.append)
    return lines


def node(url, protocol=""):
    return contextlib.closing(Otlp(settings_for(url, protocol), RESOURCE, pytest.fail))


@contextlib.contextmanager
def grpc_server(export, credentials=None):
    server = grpc.server(ThreadPoolExecutor(1))
    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    address = "127.0.0.1:0"
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    server.start()
    try:
        yield f"{'https' if credentials else 'http'}://127.0.0.1:{port}"
    finally:
        server.stop(0)


@pytest.mark.parametrize(
    ("status", "headers", "body", "outcome", "cause"),
    [
        (200, {}, b"", Outcome.SENT, "sent"),
        (202, {}, b"OK", Outcome.SENT, "sent"),
        (200, {}, rejecting(0, "a warning"), Outcome.SENT, "sent"),
        (200, {}, rejecting(1, "too old"), Outcome.REJECTED, "it rejected 1 span: too old"),
        (
            200,
            {},
            json.dumps({"partialSuccess": {"rejectedSpans": "2"}}).encode(),
            Outcome.REJECTED,
            "it rejected 2 spans",
        ),
        (
            200,
            {},
            b"\n<!doctype html><title>Log in</title>",
            Outcome.NOBODY,
            "not OTLP: it answers with a web page",
        ),
        (308, {"Location": "/moved?key=1"}, b"", Outcome.NOBODY, "308: it redirects to /moved"),
        (429, {"Retry-After": "90"}, b"", Outcome.BUSY, "429: it asks to wait 90 s"),
        (429, {"Retry-After": "1e99"}, b"", Outcome.BUSY, "429: it asks to wait 60 min"),
        (503, {"Retry-After": "nan"}, b"", Outcome.BUSY, "503"),
        (503, {"Retry-After": "soon"}, b"", Outcome.BUSY, "503"),
        (404, {}, b"", Outcome.UNSUPPORTED, "404"),
        (413, {}, b"", Outcome.REFUSED, "413"),
        (500, {}, b"", Outcome.FAILED, "500"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_one_http_request_is_made_and_its_reply_decides(status, headers, body, outcome, cause):
    asked = []
    with http_server(lambda *_: (status, headers, body), headers_to=asked) as url:
        result = sender(url).send(lambda: BATCH)
    assert (result.outcome, result.cause, len(asked)) == (outcome, cause, 1)


def test_retry_after_may_be_a_date():
    later = email.utils.formatdate(time.time() + 1000, usegmt=True)
    with http_server(lambda *_: (503, {"Retry-After": later}, b"")) as url:
        assert 700 < sender(url).send(lambda: BATCH).wait_s <= 1000


@pytest.mark.parametrize("part", STARTS)
def test_a_reply_that_drips_is_a_timeout(part):
    with dripping(part) as url:
        result = sender(url, timeout_s=0.2).send(lambda: BATCH)
    assert result.outcome is not Outcome.SENT and result.code in ("timeout", "cannot connect")


def retry_info(seconds):
    status = status_pb2.Status(code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0])
    status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": seconds}))
    return [("grpc-status-details-bin", status.SerializeToString())]


@pytest.mark.parametrize(
    ("code", "trailers", "outcome", "cause"),
    [
        ("OK", (), Outcome.REJECTED, "it rejected 1 span: <hidden> is over its limit"),
        ("RESOURCE_EXHAUSTED", retry_info(90), Outcome.BUSY, "RESOURCE_EXHAUSTED: it asks to wait 90 s"),
        ("RESOURCE_EXHAUSTED", (), Outcome.REFUSED, "RESOURCE_EXHAUSTED"),
        ("UNAVAILABLE", (), Outcome.BUSY, "UNAVAILABLE"),
        ("UNIMPLEMENTED", (), Outcome.UNSUPPORTED, "UNIMPLEMENTED"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_grpc_reply_decides(monkeypatch, code, trailers, outcome, cause):
    def export(_, context):
        context.set_code(grpc.StatusCode[code])
        context.set_trailing_metadata(trailers)
        return rejecting(1, f"{dict(context.invocation_metadata())['key']} is over its limit")

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "key=hunter%32")
    with grpc_server(export) as url:
        result = sender(url, "grpc").send(lambda: BATCH)
    assert (result.outcome, result.cause) == (outcome, cause)


@pytest.mark.extended
def test_grpc_follows_the_standard_variables_for_tls(monkeypatch, tmp_path):
    key, cert = tmp_path / "key", tmp_path / "cert"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test".split()
    make += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([program("openssl"), *make], check=True, capture_output=True)
    mutual = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], cert.read_bytes(), True)
    with grpc_server(lambda *_: b"", mutual) as url:
        assert sender(url, "grpc").send(lambda: BATCH).code == "UNAVAILABLE"
        for name, path in (("CERTIFICATE", cert), ("CLIENT_CERTIFICATE", cert), ("CLIENT_KEY", key)):
            monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(path))
        assert sender(url.removeprefix("https://"), "grpc").send(lambda: BATCH).outcome is Outcome.SENT


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_verdict_arrives_as_a_log_of_its_trace(receiver, protocol):
    env = receiver.grpc_env() if protocol == "grpc" else receiver.env
    with node(env["OTEL_EXPORTER_OTLP_ENDPOINT"], protocol) as otlp:
        otlp.logs.put(Log(1, "ERROR", "STALL", {"fr.culprits": "3"}, 7), True)
        (log,) = wait_until(lambda: receiver.logs, "the log")
    assert (log.text, log.severity, int(log.trace_id, 16)) == ("STALL", "ERROR", 7)


def test_rejected_spans_are_counted_as_dropped_and_said(receiver, said):
    receiver.answer = lambda _: (200, rejecting(1, "too large"))
    with node(receiver.url) as otlp:
        otlp.traces.put(SPAN, urgent=True)
        wait_until(lambda: not otlp.traces.waiting, "the export")
    assert (otlp.traces.sent, otlp.traces.dropped) == (0, 1)
    assert "it rejected 1 span: too large" in said[0]


@pytest.mark.parametrize(("status", "least_s"), [(429, 1.2), (307, 0)])
def test_spans_wait_for_as_long_as_the_receiver_asks_and_none_is_lost(said, status, least_s):
    times = []

    def answer(*_):
        times.append(time.monotonic())
        return (status, {"Retry-After": "1.2", "Location": "/x"}, b"") if len(times) == 1 else (200, {}, b"")

    with http_server(answer) as url, node(url) as otlp:
        otlp.traces.put(SPAN)
        wait_until(lambda: not otlp.traces.waiting, "the export")
    assert (otlp.traces.sent, otlp.traces.dropped, otlp.traces.failures) == (1, 0, 1)
    assert times[1] - times[0] >= least_s
    assert f"({status}: " in said[0]


def test_a_command_tries_a_busy_receiver_again(receiver):
    answers = iter([503])
    receiver.answer = lambda _: next(answers, None)
    assert sender(receiver.url).send_patiently(BATCH).outcome is Outcome.SENT
    assert len(receiver.spans) == 1


def test_absent_ranks_overtake_the_spans_that_wait(receiver, said):
    asked, mended = threading.Event(), threading.Event()
    receiver.answer = lambda _: None if mended.is_set() else (asked.set() or mended.wait()) and 503
    with node(receiver.url) as otlp:
        for rank in range(302):
            state = spans.State.STUCK if rank < 300 else spans.State.ABSENT
            otlp.traces.put(SPAN._replace(member=spans.Member(rank), state=state), urgent=True)
            asked.wait()
        mended.set()
        wait_until(lambda: not otlp.traces.waiting, "the export")
    assert [span.rank for span in receiver.spans] == [300, 301, *range(300)]


@pytest.mark.parametrize("status", [503, 500, 307])
def test_a_gauge_that_ends_during_an_outage_gets_its_zeros_afterwards(receiver, said, status):
    gauge, up = Metric("fr_stalled", "gauge", (), ""), Metric("fr_up", "gauge", (), "")
    with node(receiver.url) as otlp:
        through = Sender(destination(settings_for(receiver.url), "metrics"), 30)
        for answer, metrics in [(None, [up, gauge]), *[(status, [up])] * 5, *[(None, [up])] * 5]:
            receiver.answer = lambda _, answer=answer: answer
            otlp._send_metrics(through, [Reading("run", "1", [Sample(m, (), 1) for m in metrics], 1, 2)])
    assert [point.value for point in receiver.points if point.name == gauge.name] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("answer", "text", "fix"),
    [
        ((301, {"Location": "/new"}, b""), "redirects to /new", "final address"),
        ((200, {}, rejecting(1, "too old")), "too old", "throws spans away"),
        ((200, {}, b"<html></html>"), "web page", "the receiver itself"),
        ((429, {}, b""), "(429)", "the receiver's own log"),
        ((401, {}, b""), "(401)", "OTEL_EXPORTER_OTLP_HEADERS"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_doctor_is_not_fooled(answer, text, fix):
    with http_server(lambda *_: answer) as url:
        finding = as_agent._endpoint(settings_for(url))
    assert finding.status == "fail" and text in finding.text and fix in finding.fix
