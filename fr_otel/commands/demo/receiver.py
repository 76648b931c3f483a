"""A small OTLP receiver on loopback, so that the demo shows spans that were really sent."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Span(NamedTuple):
    trace_id: str
    is_child: bool
    name: str
    attributes: dict[str, Any]
    start_ns: int
    end_ns: int


def _decoded(span: Any) -> Span:
    values = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}
    times = span.start_time_unix_nano, span.end_time_unix_nano
    return Span(span.trace_id.hex(), bool(span.parent_span_id), span.name, values, *times)


class Receiver:
    """Keeps every request that it gets, and the spans in them. The server's threads add to both."""

    def __init__(self) -> None:
        self.requests: list[ExportTraceServiceRequest] = []
        self.spans: list[Span] = []
        keep = self._keep

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                keep(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.send_header("Content-Type", "application/x-protobuf")
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1/traces"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _keep(self, body: bytes) -> None:
        self.requests.append(request := ExportTraceServiceRequest.FromString(body))
        for group in request.resource_spans:
            self.spans += [_decoded(span) for scope in group.scope_spans for span in scope.spans]

    def traces(self) -> list[list[Span]]:
        found: dict[str, list[Span]] = {}
        for span in list(self.spans):
            found.setdefault(span.trace_id, []).append(span)
        return list(found.values())

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
