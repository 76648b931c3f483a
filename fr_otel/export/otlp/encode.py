"""Spans, verdicts and samples as OTLP requests.

It fills the official messages itself, whose schema is stable. The SDK demands one exact release of the API,
so depending on it would make pip upgrade the API that a training environment has.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE

from fr_otel.catalog.metric import Histogram, Metric, Sample
from fr_otel.export.otlp.metrics import Reading
from fr_otel.export.traces.ids import span_id
from fr_otel.export.traces.spans import SCOPE, Span, render

# The attributes of what a request is about.
Resource = dict[str, Any]

_SAMPLED = 0x001
_PARENT_IS_LOCAL = 0x100


class Log(NamedTuple):
    time_ns: int
    severity: str  # ERROR, WARN or INFO
    text: str
    attributes: Mapping[str, str]
    trace_id: int | None


def _valid(text: str) -> bytes:
    """Escapes the surrogates that a variable or a file's name can have, which protobuf refuses."""
    return text.encode(errors="backslashreplace")


def _add_attributes(pairs: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        target = pairs.add(key=_valid(name)).value
        if isinstance(value, bool):
            target.bool_value = value
        elif isinstance(value, int) and abs(value) < 1 << 63:
            target.int_value = value
        elif isinstance(value, float):
            target.double_value = value
        else:
            target.string_value = _valid(str(value))


def _scope(request: Any, signal: str, resource: Resource) -> Any:
    """Adds the request's one resource and one scope, and returns the message that takes the items."""
    outer = getattr(request, f"resource_{signal}").add()
    _add_attributes(outer.resource.attributes, resource)
    return getattr(outer, f"scope_{signal}").add(scope=dict(zip(("name", "version"), SCOPE, strict=True)))


def _set_ids(message: Any, trace: int, span: int) -> None:
    message.trace_id, message.span_id = trace.to_bytes(16, "big"), span.to_bytes(8, "big")


def traces(spans: Iterable[Span], resource: Resource) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    messages = _scope(request, "spans", resource).spans
    for span in spans:
        shown = render(span)
        message = messages.add(
            name=_valid(shown.name),
            kind="SPAN_KIND_INTERNAL",
            flags=_PARENT_IS_LOCAL,
            parent_span_id=span.parent_id.to_bytes(8, "big") if span.parent_id else None,
            start_time_unix_nano=shown.start_ns,
            end_time_unix_nano=shown.end_ns,
            status={} if shown.error is None else {"code": "STATUS_CODE_ERROR", "message": shown.error},
        )
        _set_ids(message, span.trace_id, span.span_id)
        _add_attributes(message.attributes, shown.attributes)
        for link in span.links:
            _set_ids(message.links.add(), *link)
    return request


def logs(verdicts: Iterable[Log], resource: Resource) -> ExportLogsServiceRequest:
    request = ExportLogsServiceRequest()
    messages = _scope(request, "logs", resource).log_records
    for log in verdicts:
        message = messages.add(
            time_unix_nano=log.time_ns,
            observed_time_unix_nano=log.time_ns,
            severity_text=log.severity,
            severity_number=f"SEVERITY_NUMBER_{log.severity}",
            body={"string_value": _valid(log.text)},
        )
        _add_attributes(message.attributes, log.attributes)
        if log.trace_id:
            _set_ids(message, log.trace_id, span_id(log.trace_id, "root"))
            message.flags = _SAMPLED
    return request


def metrics(reading: Reading, samples: Sequence[Sample], resource: Resource) -> ExportMetricsServiceRequest:
    """Encodes some of a reading's samples, as cumulative and with the names that Prometheus has."""
    request = ExportMetricsServiceRequest()
    messages = _scope(request, "metrics", resource).metrics
    # A PodMonitor gives a scrape these two. With them, alerts are the same whichever way the samples came.
    common = {"namespace": resource.get("k8s.namespace.name"), "pod": resource.get("k8s.pod.name")}
    common |= reading.labels
    points: dict[Metric, Any] = {}
    for metric, labels, value in samples:
        if metric not in points:
            points[metric] = _points_of(messages.add(name=metric.name, description=metric.help), metric.kind)
        point = points[metric].add(start_time_unix_nano=reading.start_ns, time_unix_nano=reading.time_ns)
        named = (*common.items(), *zip(metric.labels, labels, strict=True))
        # To Prometheus an empty label is no label; a receiver need not see it so.
        _add_attributes(point.attributes, {name: label for name, label in named if label})
        if isinstance(value, Histogram):
            _fill_histogram(point, value)
        else:
            point.as_double = value
    return request


def _points_of(message: Any, kind: str) -> Any:
    if kind == "gauge":
        return message.gauge.data_points
    data = message.sum if kind == "counter" else message.histogram
    data.aggregation_temporality = AGGREGATION_TEMPORALITY_CUMULATIVE
    if kind == "counter":
        data.is_monotonic = True
    return data.data_points


def _fill_histogram(point: Any, histogram: Histogram) -> None:
    point.count, point.sum = sum(histogram.counts), histogram.total
    point.bucket_counts.extend(histogram.counts)
    point.explicit_bounds.extend(histogram.bounds)
    for exemplar in filter(None, histogram.exemplars):
        message = point.exemplars.add(as_double=exemplar.value, time_unix_nano=exemplar.time_ns)
        _set_ids(message, exemplar.trace_id, exemplar.span_id)
