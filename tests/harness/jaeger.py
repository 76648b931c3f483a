"""A real OTLP receiver (rotel) in front of a real Jaeger, on loopback.

with jaeger(tmp_path) as store:
    ...  # run a job with OTEL_EXPORTER_OTLP_ENDPOINT=store.otlp_http
    store.traces("train.py", {"fr.run": "the run's name"})

The Jaeger that runs without Docker is 1.31, which predates OTLP, so a bridge here re-encodes what the
receiver forwards for Jaeger's gRPC `PostSpans`. That proves the shape of the traces and how Jaeger shows
them, but not Jaeger's own mapping of OTLP.
"""

import contextlib
import gzip
import json
import os
import socket
import struct
import subprocess
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.harness.prometheus import http_server
from tests.harness.servers import program
from tests.harness.waiting import free_port, wait_until

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _varint(number):
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _message(*fields):
    """Protobuf from (field number, value) pairs. The numbers below are those of Jaeger's model.proto."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, float):
            encoded += _varint(number << 3 | 1) + struct.pack("<d", value)
        elif isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            raw = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(raw)) + raw
    return encoded


def _plain(value):
    held = getattr(value, value.WhichOneof("value"))
    return [_plain(item) for item in held.values] if value.HasField("array_value") else held


def _tags(number, attributes, more=()):
    for key, value in [*((item.key, _plain(item.value)) for item in attributes), *more]:
        kind = {bool: 1, int: 2, float: 3}.get(type(value), 0)
        shown = json.dumps(value) if isinstance(value, list) else value
        yield number, _message((1, key), (2, kind), (3 + kind, shown))


def _time(nanoseconds):
    return _message((1, nanoseconds // 10**9), (2, nanoseconds % 10**9))


def _span(span):
    fields = [
        (1, span.trace_id),
        (2, span.span_id),
        (3, span.name),
        (6, _time(span.start_time_unix_nano)),
        (7, _time(span.end_time_unix_nano - span.start_time_unix_nano)),
    ]
    if span.parent_span_id:
        fields.append((4, _message((1, span.trace_id), (2, span.parent_span_id))))
    fields += [(4, _message((1, link.trace_id), (2, link.span_id), (3, 1))) for link in span.links]
    failed = span.status.code == Status.STATUS_CODE_ERROR
    status = [("error", True), ("otel.status_description", span.status.message)] if failed else []
    fields += _tags(8, span.attributes, status)
    for event in span.events:
        logged = _tags(2, event.attributes, [("event", event.name)])
        fields.append((9, _message((1, _time(event.time_unix_nano)), *logged)))
    return _message(*fields)


def _post_spans_requests(otlp):
    for sent in ExportTraceServiceRequest.FromString(otlp).resource_spans:
        service = next(a.value.string_value for a in sent.resource.attributes if a.key == "service.name")
        process = _message(
            (1, service), *_tags(2, (a for a in sent.resource.attributes if a.key != "service.name"))
        )
        spans = [(1, _span(span)) for scope in sent.scope_spans for span in scope.spans]
        yield _message((1, _message(*spans, (2, process))))


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _running(command, log, ports, env=()):
    with open(log, "wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **dict(env)})

    def listening():
        assert process.poll() is None, f"{command[0]} ended:\n{log.read_text()[-3000:]}"
        return all(map(_accepts, ports))

    try:
        wait_until(listening, f"{command[0]} to listen")
        yield
    finally:
        process.kill()
        process.wait()


class Jaeger:
    def __init__(self, url, otlp_http, otlp_grpc):
        self.url = url
        self.otlp_http = otlp_http
        self.otlp_grpc = otlp_grpc

    def _get(self, path, **params):
        try:
            with _direct.open(
                f"{self.url}/api/{path}?{urllib.parse.urlencode(params)}", timeout=60
            ) as answer:
                return json.load(answer)["data"] or []
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            return []

    def traces(self, service, tags):
        """As Jaeger's page gets them."""
        return self._get("traces", service=service, limit=5000, tags=json.dumps(tags))

    def trace(self, trace_id):
        return next(iter(self._get(f"traces/{trace_id}")), None)


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


@contextlib.contextmanager
def jaeger(tmp_path):
    store, receiver = program("jaeger-all-in-one"), program("rotel")
    folder = Path(tempfile.mkdtemp(prefix="jaeger-", dir=tmp_path))
    ui, ingest, otlp_http, otlp_grpc = (free_port() for _ in range(4))
    # It would open each of these on every interface.
    unused = ["admin.http", "collector.http-server", "http-server", "query.grpc-server"]
    unused += [f"processor.{name}.server" for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")]
    store_command = [
        store,
        f"--query.http-server.host-port=127.0.0.1:{ui}",
        f"--collector.grpc-server.host-port=127.0.0.1:{ingest}",
        f"--reporter.grpc.host-port=127.0.0.1:{ingest}",
        "--collector.queue-size=100000",
        *(f"--{name}{'-' if name.startswith('processor') else '.'}host-port=127.0.0.1:0" for name in unused),
    ]
    with (
        _running(store_command, folder / "jaeger.log", (ui, ingest), {"JAEGER_DISABLED": "true"}),
        grpc.insecure_channel(f"127.0.0.1:{ingest}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        post_spans = channel.unary_unary("/jaeger.api_v2.CollectorService/PostSpans")

        def bridge(method, path, body):
            if path == "/v1/traces":
                for request in _post_spans_requests(gzip.decompress(body)):
                    post_spans(request, timeout=60)
            return 200, {"Content-Type": "application/x-protobuf"}, b""

        with http_server(bridge) as bridge_url:
            receiver_command = [
                receiver,
                "start",
                f"--otlp-http-endpoint=127.0.0.1:{otlp_http}",
                f"--otlp-grpc-endpoint=127.0.0.1:{otlp_grpc}",
                "--exporter=otlp",
                f"--otlp-exporter-endpoint={bridge_url}",
                "--otlp-exporter-protocol=http",
            ]
            with _running(receiver_command, folder / "rotel.log", (otlp_http, otlp_grpc)):
                yield Jaeger(*(f"http://127.0.0.1:{port}" for port in (ui, otlp_http, otlp_grpc)))
