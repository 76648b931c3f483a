"""An OTLP receiver on loopback, gRPC and HTTP, that decodes with the official classes and keeps it all."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_REQUESTS = {
    "traces": ExportTraceServiceRequest,
    "metrics": ExportMetricsServiceRequest,
    "logs": ExportLogsServiceRequest,
}
_SERVICES = {
    "traces": "trace.v1.TraceService",
    "metrics": "metrics.v1.MetricsService",
    "logs": "logs.v1.LogsService",
}


def _values(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


def is_of_an_attempt(span):
    return span.name == "attempt" or "fr.part" in span.attributes or "fr.verdict" in span.attributes


@dataclass
class Span:
    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    attributes: dict
    resource: dict
    error: bool
    message: str
    # The trace and span ids that it links to.
    links: list

    @property
    def rank(self):
        return self.attributes.get("dl.rank")

    @property
    def state(self):
        return self.attributes.get("collective.state")

    @property
    def seconds(self):
        return (self.end_ns - self.start_ns) / 1e9


@dataclass
class Point:
    name: str
    labels: dict
    value: float
    exemplars: list
    time_ns: int


@dataclass
class Log:
    text: str
    severity: str
    trace_id: str
    attributes: dict


class Receiver:
    """`answer(signal)`, if set, may block, and returns an HTTP status or (status, body) to refuse with."""

    def __init__(self, port=0, signals=tuple(_REQUESTS)):
        self.spans, self.points, self.logs, self.headers, self.sizes = [], [], [], [], []
        # Those of the attempts' own traces, which `spans` leaves out.
        self.attempt_spans = []
        self.signals = signals
        self.answer = None
        self.clock_ahead_s = 0
        self._grpc = None
        self._http = ThreadingHTTPServer(("127.0.0.1", port), self._handler())
        self._http.block_on_close = False
        self._http.handle_error = lambda *_: None
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}

    def grpc_env(self):
        import grpc

        self._grpc = grpc.server(ThreadPoolExecutor(4))
        for signal in self.signals:

            def export(body, context, signal=signal):
                self._keep(signal, body, dict(context.invocation_metadata()))
                return b""

            name = f"opentelemetry.proto.collector.{_SERVICES[signal]}"
            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            self._grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
        }

    def _handler(receiver):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                signal = self.path.rpartition("/")[2]
                body = self.rfile.read(int(self.headers["Content-Length"]))
                answer = (receiver.answer and receiver.answer(signal)) if signal in receiver.signals else 404
                status, reply = answer if isinstance(answer, tuple) else (answer or 200, b"")
                if not answer:
                    body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                    receiver._keep(
                        signal, body, {name.lower(): value for name, value in self.headers.items()}
                    )
                self.send_response(status)
                self.send_header("Content-Type", "application/x-protobuf")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def date_time_string(self):
                return super().date_time_string(time.time() + receiver.clock_ahead_s)

            def log_message(self, *_):
                pass

        return Handler

    def _keep(self, signal, body, headers):
        self.headers.append(headers)
        self.sizes.append(len(body))
        getattr(self, f"_keep_{signal}")(_REQUESTS[signal].FromString(body))

    def _keep_traces(self, request):
        spans = [
            Span(
                *(part.hex() for part in (span.trace_id, span.span_id, span.parent_span_id)),
                span.name,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                _values(span.attributes),
                _values(group.resource.attributes),
                span.status.code == span.status.STATUS_CODE_ERROR,
                span.status.message,
                [(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        self.spans += (span for span in spans if not is_of_an_attempt(span))
        self.attempt_spans += filter(is_of_an_attempt, spans)

    def _keep_metrics(self, request):
        self.points += [
            Point(
                metric.name,
                _values(point.attributes),
                point.count if metric.HasField("histogram") else point.as_double,
                [exemplar.trace_id.hex() for exemplar in point.exemplars],
                point.time_unix_nano,
            )
            for group in request.resource_metrics
            for scope in group.scope_metrics
            for metric in scope.metrics
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        ]

    def _keep_logs(self, request):
        self.logs += [
            Log(log.body.string_value, log.severity_text, log.trace_id.hex(), _values(log.attributes))
            for group in request.resource_logs
            for scope in group.scope_logs
            for log in scope.log_records
        ]

    def traces(self):
        found = {}
        for span in list(self.spans):
            found.setdefault(span.trace_id, []).append(span)
        return found

    def latest(self, name, **labels):
        """The last pushed point of each series with these labels."""
        wanted = {key: str(value) for key, value in labels.items()}.items()
        chosen = (p for p in list(self.points) if p.name == name and wanted <= p.labels.items())
        return list({tuple(sorted(point.labels.items())): point for point in chosen}.values())

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        if self._grpc:
            self._grpc.stop(0)


@pytest.fixture
def receiver():
    started = Receiver()
    yield started
    started.close()
