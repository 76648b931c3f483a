"""What counts as exported follows from the receiver's reply, over HTTP and gRPC."""

import contextlib
import email.utils
import http.server
import json
import random
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from fr_otel import config, stderr
from fr_otel.catalog.metric import Metric, Sample
from fr_otel.commands.doctor import as_agent
from fr_otel.export.otlp import encode
from fr_otel.export.otlp.destination import Sender, destination
from fr_otel.export.otlp.encode import Log
from fr_otel.export.otlp.metrics import Reading
from fr_otel.export.otlp.replies import Outcome
from fr_otel.export.otlp.signals import Otlp, make_resource
from fr_otel.export.traces import spans
from fr_otel.export.traces.sdk_spans import readable
from fr_otel.model.record import Record
from tests.harness.drip import STARTS, dripping
from tests.harness.prometheus import http_server
from tests.harness.servers import program
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.release

RESOURCE = make_resource("run", "1", {})
SPAN = spans.Span(1, 1, None, 1, 2, spans.Member(0), Record("0", "all_reduce", 1))
BATCH = encode.traces([SPAN], RESOURCE)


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


def certificate(folder):
    key, cert = folder / "key", folder / "cert"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test".split()
    make += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([program("openssl"), *make], check=True, capture_output=True)
    return key, cert


def trust(monkeypatch, key, cert):
    for name, path in (("CERTIFICATE", cert), ("CLIENT_CERTIFICATE", cert), ("CLIENT_KEY", key)):
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(path))


@pytest.mark.extended
def test_grpc_follows_the_standard_variables_for_tls(monkeypatch, tmp_path):
    key, cert = certificate(tmp_path)
    mutual = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())], cert.read_bytes(), True)
    with grpc_server(lambda *_: b"", mutual) as url:
        assert sender(url, "grpc").send(lambda: BATCH).code == "UNAVAILABLE"
        trust(monkeypatch, key, cert)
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
        ((429, {}, b""), "(429)", "see its own log"),
        ((401, {}, b""), "(401)", "OTEL_EXPORTER_OTLP_HEADERS"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_doctor_is_not_fooled(answer, text, fix):
    with http_server(lambda *_: answer) as url:
        finding = as_agent._endpoint(settings_for(url))
    assert finding.status == "fail" and text in finding.text and fix in finding.fix


def test_spans_are_encoded_as_the_official_encoder_does():
    resource = make_resource("run", "1", {"number": 3, "ratio": 0.5, "flag": True})
    stuck = SPAN._replace(parent_id=7, state=spans.State.STUCK, message="it waits", late_s=0.25)
    theirs = encode_spans(readable((SPAN, stuck), resource))
    # Its older releases set no flags.
    for span in theirs.resource_spans[0].scope_spans[0].spans:
        span.flags = 0x100
    assert encode.traces([SPAN, stuck], resource) == theirs


def test_a_value_that_protobuf_cannot_hold_arrives_as_text(receiver):
    request = encode.traces([SPAN._replace(extra={"huge": 1 << 70})], make_resource("bad \udcff", "1", {}))
    assert sender(receiver.url).send(lambda: request).outcome is Outcome.SENT
    (span,) = receiver.spans
    assert (span.resource["fr.run"], span.attributes["huge"]) == (r"bad \udcff", str(1 << 70))


@contextlib.contextmanager
def lasting_server(reply, tls=None):
    """Keeps its connections open. `reply(handler)` writes the answer to each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            reply(self)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.block_on_close, server.handle_error = False, lambda *_: None
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "with TLS and a client's certificate"])
def test_one_connection_is_kept_and_a_later_reply_that_drips_is_a_timeout(monkeypatch, tmp_path, secure):
    peers, tls = [], None

    def reply(handler):
        peers.append(handler.client_address)
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n" + b"\r\n" * (len(peers) < 3))
        while len(peers) == 3:
            handler.wfile.write(b"x")
            time.sleep(0.05)

    if secure:
        key, cert = certificate(tmp_path)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cert)
        tls.load_cert_chain(cert, key)
        tls.verify_mode = ssl.CERT_REQUIRED
    with lasting_server(reply, tls) as url:
        if secure:
            assert sender(url).send(lambda: BATCH).code == "SSL"
            trust(monkeypatch, key, cert)
        through = sender(url, timeout_s=2)
        assert [through.send(lambda: BATCH).cause for _ in range(3)] == ["sent", "sent", "timeout"]
    assert len(set(peers)) == 1


@pytest.mark.parametrize(("no_proxy", "proxied"), [("10.0.0.0/8", True), ("x.test, 127.0.0.0/8", False)])
def test_a_network_in_no_proxy_is_reached_directly(monkeypatch, receiver, no_proxy, proxied):
    asked = []
    monkeypatch.setattr("fr_otel.host.http._LOOPBACK", ())
    with http_server(lambda *_: (200, {}, b""), headers_to=asked) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", no_proxy)
        assert sender(receiver.url).send(lambda: BATCH).outcome is Outcome.SENT
    assert (bool(asked), bool(receiver.spans)) == (proxied, not proxied)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_neither_a_success_nor_a_retry_advances_random_or_logs(caplog, protocol):
    answers = iter([False, True])

    def export(_, context):
        context.set_code(grpc.StatusCode.OK if next(answers) else grpc.StatusCode.UNAVAILABLE)
        return b""

    def answer(*_):
        return 200 if next(answers) else 503, {}, b""

    caplog.set_level("DEBUG")
    with grpc_server(export) if protocol == "grpc" else http_server(answer) as url:
        # tests/test_activation.py covers the imports too, in a rank.
        (through := sender(url, protocol)).load()
        before = random.getstate()
        assert through.send_patiently(BATCH).outcome is Outcome.SENT
    assert random.getstate() == before and next(answers, None) is None
    assert [record.name for record in caplog.records if not record.name.startswith("grpc")] == []


def pushed(receiver, resource=RESOURCE):
    """Pushes one gauge twice, and returns the second point."""
    gauge, settings = Metric("fr_up", "gauge", (), ""), settings_for(receiver.url)
    with contextlib.closing(Otlp(settings, resource, pytest.fail)) as otlp:
        for count in (1, 2):
            otlp.metrics.put(Reading("run", "1", [Sample(gauge, (), 1)], *[time.time_ns()] * 2))
            wait_until(lambda count=count: len(receiver.points) == count, "the push")
    return receiver.points[-1]


@pytest.mark.parametrize(("ahead_s", "shift_s"), [(0, 0), (600, 600), (-600, -600), (-(10**9), 0)])
def test_pushes_are_dated_by_the_receivers_clock_where_the_nodes_is_off(receiver, said, ahead_s, shift_s):
    receiver.clock_ahead_s = ahead_s
    assert pushed(receiver).time_ns / 1e9 == pytest.approx(time.time() + shift_s, abs=100)
    assert sum("clock" in line for line in said) == bool(shift_s)


def test_a_pod_pushes_the_labels_that_a_scrape_of_it_would_get(receiver):
    resource = make_resource("run", "1", {"k8s.namespace.name": "team", "k8s.pod.name": "pod-0"})
    assert pushed(receiver, resource).labels == {
        "run": "run",
        "attempt": "1",
        "namespace": "team",
        "pod": "pod-0",
    }
