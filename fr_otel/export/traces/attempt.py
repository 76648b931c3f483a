"""One trace for an attempt: a root, a span for each stretch of its time, and one for each incident."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fr_otel.catalog import attributes as names
from fr_otel.export.traces.ids import span_id
from fr_otel.export.traces.spans import Span, State, cause_attributes
from fr_otel.model.goodput import Stretch
from fr_otel.model.verdict import Verdict
from fr_otel.text import rank_ranges

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}(-.*)?")
_MOST_INCIDENTS = 100


def launchers_span(traceparent: str) -> tuple[tuple[int, int], ...]:
    """Returns the trace and span that a W3C `traceparent` names. An invalid one is ignored, as W3C asks."""
    found = _TRACEPARENT.fullmatch(traceparent.strip().lower())
    ids = (int(found[1], 16), int(found[2], 16)) if found else (0, 0)
    return (ids,) if all(ids) else ()


class AttemptTracer:
    """Holds the incident that is open, and how many spans it has sent. Each is sent when it has ended."""

    def __init__(
        self, trace_id: int, traceparent: str, as_ns: Callable[[float], int], emit: Callable[[Span], None]
    ) -> None:
        """Begins the trace. `as_ns` gives the wall clock at a time of the monotonic one."""
        self._trace_id = trace_id
        self._root_id = span_id(trace_id, "root")
        self._launcher = launchers_span(traceparent)
        self._as_ns = as_ns
        self._emit = emit
        self._stretches = self._incidents = 0
        self._incident: Span | None = None

    def _span(self, title: str, since: float, until: float, *role: object) -> Span:
        own_id, times = span_id(self._trace_id, *role), map(self._as_ns, (since, until))
        return Span(self._trace_id, own_id, self._root_id, next(times), next(times), None, None, title=title)

    def add_stretches(self, ended: Sequence[Stretch]) -> None:
        """Sends a span for each new stretch. `ended` has all that have ended so far."""
        for part, since, until in ended[self._stretches :]:
            span = self._span(part.value, since, until, "stretch", since)
            self._emit(span._replace(extra={names.PART: part.value}))
        self._stretches = len(ended)

    def follow_incident(
        self, told: Verdict | None, stuck_trace: int | None, since: float, now: float
    ) -> None:
        """Updates the span of the hang or crash that was `told`, and sends it once that has cleared."""
        earlier = self._incident
        if told is None:
            self._incident = None
            if earlier and self._incidents < _MOST_INCIDENTS:
                self._incidents += 1
                self._emit(earlier)
            return
        title = f"{'HANG' if told.hangs else 'CRASH'} {told.kind.value}"
        span = self._span(title, since, now, "incident", since)
        links = [(stuck_trace, span_id(stuck_trace, "root"))] if stuck_trace else []
        if earlier:
            span, links = span._replace(start_ns=earlier.start_ns), [*earlier.links, *links]
        self._incident = span._replace(
            state=State.STUCK if told.hangs else State.FAILED,
            message=told.kind.value,
            links=tuple(dict.fromkeys(links))[:16],
            extra={
                names.VERDICT: told.kind.value,
                names.CULPRITS: rank_ranges(told.culprits)[:2000],
                **cause_attributes(told.cause),
            },
        )

    def end(self, since: float, until: float, attributes: Mapping[str, Any]) -> None:
        root = self._span("attempt", since, until, "root")
        if self._incident:
            root = root._replace(state=self._incident.state, message=self._incident.message)
        self.follow_incident(None, None, until, until)
        self._emit(root._replace(parent_id=None, links=self._launcher, extra=attributes))
