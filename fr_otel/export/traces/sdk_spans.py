"""Spans for a user's own exporter. Only this needs OpenTelemetry's SDK, which that exporter has brought."""

from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from fr_otel.export.traces.spans import SCOPE, Span, render

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)


def readable(spans: Iterable[Span], resource: Mapping[str, Any]) -> list[ReadableSpan]:
    shared, scope = Resource(resource), InstrumentationScope(*SCOPE)
    return [
        ReadableSpan(
            name=shown.name,
            context=SpanContext(span.trace_id, span.span_id, False, _SAMPLED),
            parent=SpanContext(span.trace_id, span.parent_id, False, _SAMPLED) if span.parent_id else None,
            resource=shared,
            attributes=shown.attributes,
            links=[Link(SpanContext(*link, True, _SAMPLED)) for link in span.links],
            status=Status() if shown.error is None else Status(StatusCode.ERROR, shown.error),
            start_time=shown.start_ns,
            end_time=shown.end_ns,
            instrumentation_scope=scope,
        )
        for span in spans
        for shown in [render(span)]
    ]
