"""A small OTLP receiver on loopback, so that the demo shows spans that were really sent."""

import threading
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags

from fr_otel.export.traces.spans import SCOPE


def _values(attributes: Iterable[Any]) -> dict[str, Any]:
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


def _decoded(span: Any, resource: Resource) -> ReadableSpan:
    def context(span_id: bytes) -> SpanContext:
        ids = (int.from_bytes(part, "big") for part in (span.trace_id, span_id))
        return SpanContext(next(ids), next(ids), False, TraceFlags(TraceFlags.SAMPLED))

    failed = span.status.code == span.status.STATUS_CODE_ERROR
    return ReadableSpan(
        name=span.name,
        context=context(span.span_id),
        parent=context(span.parent_span_id) if span.parent_span_id else None,
        resource=resource,
        attributes=_values(span.attributes),
        status=Status(StatusCode.ERROR, span.status.message) if failed else Status(),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
        instrumentation_scope=SCOPE,
    )


class Receiver:
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []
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
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = Resource(_values(group.resource.attributes))
            self.spans += [_decoded(span, resource) for scope in group.scope_spans for span in scope.spans]

    def traces(self) -> list[list[ReadableSpan]]:
        found: dict[int, list[ReadableSpan]] = {}
        for span in list(self.spans):
            found.setdefault(span.context.trace_id, []).append(span)
        return list(found.values())

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
