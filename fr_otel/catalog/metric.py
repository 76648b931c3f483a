"""What a metric's declaration and its samples look like."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# On every data point, before the metric's own labels; `owner` only if the job has one.
RUN_LABELS = ("run", "attempt", "owner")


@dataclass(frozen=True, slots=True)
class Metric:
    # As Prometheus shows it. OTLP carries the same name and no unit, so that no receiver renames it.
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    help: str


class Exemplar(NamedTuple):
    value: float
    time_ns: int
    trace_id: int
    span_id: int


class Histogram(NamedTuple):
    bounds: tuple[float, ...]
    # One for each bound and one beyond the last; not cumulative.
    counts: tuple[int, ...]
    total: float
    exemplars: tuple[Exemplar | None, ...]


class Sample(NamedTuple):
    metric: Metric
    # The values of `metric.labels`, in that order.
    labels: tuple[str, ...]
    value: float | Histogram
