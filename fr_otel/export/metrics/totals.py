"""The running totals of a node's ops and steps: the one aggregate behind both /metrics and OTLP."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fr_otel.catalog import activity
from fr_otel.catalog.activity import OVERFLOW
from fr_otel.catalog.metric import Exemplar, Histogram, Sample
from fr_otel.export.traces.spans import Span, algorithm_bandwidth, bus_factor
from fr_otel.model.record import DurationSource, Kind, Record, Status
from fr_otel.model.snapshot import WaitCounter
from fr_otel.text import REMAKE, without_remake

BOUNDS_S = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0)
# Beyond these, further (group, op) pairs are added up under OVERFLOW.
MOST_OPS_A_RANK = 96
MOST_HISTOGRAMS = 128

# Looking a member up in its enum is slow, and `add` runs for every op of a node.
_HOST, _GPU, _FAILED = DurationSource.HOST, DurationSource.GPU, Status.FAILED
_COLLECTIVE = Kind.COLLECTIVE


@dataclass(slots=True)
class _Ops:
    count: int = 0
    size_bytes: int = 0
    wait_ns: int = 0
    # It stands for several groups and ops.
    shared: bool = False
    # The histogram that its last op went into.
    source: DurationSource | None = None
    durations: "_Durations | None" = None


@dataclass(slots=True)
class _Rank:
    ops: dict[tuple[str, str], _Ops] = field(default_factory=dict)
    failures: int = 0
    busy_ns: int = 0
    busy_until_ns: int = 0
    step_busy_ns: int = 0
    # The current step, and when it began on the monotonic clock.
    step: tuple[int, float] | None = None
    steps: int = 0
    step_s: float = 0.0


@dataclass(slots=True)
class _Durations:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    exemplars: list[Exemplar | None] = field(default_factory=lambda: [None] * (len(BOUNDS_S) + 1))
    total_s: float = 0.0
    bus_bytes: float = 0.0


class Totals:
    """Holds each rank's counts and the node's histograms. The agent adds each op and step that ends."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._durations: dict[tuple[str, str, DurationSource], _Durations] = {}

    def add(self, rank: int, ended: Iterable[tuple[Record, int]]) -> None:
        """Adds ended ops, each with its group's size. The loop runs for every op of a node."""
        totals = self._ranks.get(rank) or self._ranks.setdefault(rank, _Rank())
        known = totals.ops
        for record, group_size in ended:
            (
                group, op, _, kind, status, start_ns, duration_ns, source, payload, _, _, _, _, called, _, _,
                step, _, _, _, _, _,
            ) = record  # fmt: skip
            name = called or op
            if REMAKE in group:
                group = without_remake(group)
            ops = known.get((group, name))
            if ops is None:
                key = (group, name) if len(known) < MOST_OPS_A_RANK else (OVERFLOW, OVERFLOW)
                ops = known.setdefault(key, _Ops(shared=key[0] == OVERFLOW))
            ops.count += 1
            ops.size_bytes += (size := payload.size_bytes or 0)
            if status is _FAILED:
                totals.failures += 1
            if duration_ns is None:
                continue
            durations, seconds = ops.durations, duration_ns / 1e9
            if durations is None or source is not ops.source or ops.shared:
                ops.source, ops.durations = source, (durations := self._histogram(group, name, source))
            durations.counts[bisect_left(BOUNDS_S, seconds)] += 1
            durations.total_s += seconds
            if source is _HOST:
                # Ops overlap. But an end far before the last one means that the wall clock was set back.
                end_ns, until_ns = start_ns + duration_ns, totals.busy_until_ns
                alone = start_ns >= until_ns or end_ns < until_ns - 60_000_000_000
                busy_ns = duration_ns if alone else max(0, end_ns - until_ns)
            elif source is _GPU:
                # The host issues a GPU's ops long before they run, so their start times show no overlap.
                end_ns, busy_ns = start_ns + duration_ns, duration_ns
                if (ranks := group_size if kind is _COLLECTIVE else 2) and algorithm_bandwidth(record):
                    durations.bus_bytes += size * bus_factor(name, ranks)
            else:
                continue
            ops.wait_ns += duration_ns
            if busy_ns:
                totals.busy_until_ns = end_ns
                totals.busy_ns += busy_ns
                if step is not None:
                    totals.step_busy_ns += busy_ns

    def _histogram(self, group: str, op: str, source: DurationSource) -> _Durations:
        key = group, op, source
        if key not in self._durations and len(self._durations) >= MOST_HISTOGRAMS:
            key = OVERFLOW, OVERFLOW, source
        return self._durations.get(key) or self._durations.setdefault(key, _Durations())

    def add_exemplar(self, span: Span) -> None:
        record = span.record
        if record and span.member and record.duration_ns is not None:
            seconds = record.duration_ns / 1e9
            exemplars = self._histogram(without_remake(record.group), record.name, record.source).exemplars
            exemplars[bisect_left(BOUNDS_S, seconds)] = Exemplar(
                seconds, span.end_ns, span.trace_id, span.span_id
            )

    def add_step(self, rank: int, step: int, began_at: float) -> None:
        totals = self._ranks.setdefault(rank, _Rank())
        if totals.step and step > totals.step[0] and began_at >= totals.step[1]:
            totals.steps += 1
            totals.step_s += began_at - totals.step[1]
        totals.step = step, began_at

    def samples(self, agent: str) -> Iterator[Sample]:
        for number, totals in self._ranks.items():
            rank = (str(number),)
            for key, ops in totals.ops.items():
                yield Sample(activity.COLLECTIVES, rank + key, ops.count)
                yield Sample(activity.BYTES, rank + key, ops.size_bytes)
                if ops.wait_ns:
                    yield Sample(activity.WAIT, rank + key, ops.wait_ns / 1e9)
            yield Sample(activity.FAILURES, rank, totals.failures)
            # Where nothing is measured, 0 would read as "never waits".
            if totals.busy_ns:
                yield Sample(activity.BUSY, rank, totals.busy_ns / 1e9)
            if totals.step:
                yield Sample(activity.STEP, rank, totals.step[0])
                yield Sample(activity.STEPS, rank, totals.steps)
                yield Sample(activity.STEP_TIME, rank, totals.step_s)
                if totals.busy_ns:
                    yield Sample(activity.STEP_WAIT, rank, totals.step_busy_ns / 1e9)
        for (group, op, source), found in self._durations.items():
            histogram = Histogram(BOUNDS_S, tuple(found.counts), found.total_s, tuple(found.exemplars))
            yield Sample(activity.DURATION, (agent, group, op, source.value), histogram)
            if source is DurationSource.GPU:
                yield Sample(activity.BUS_BYTES, (agent, group, op), found.bus_bytes)


def counter_samples(rank: int, counters: Iterable[WaitCounter]) -> Iterator[Sample]:
    for counter in counters:
        labels = (str(rank), counter.name)
        yield Sample(activity.COUNTER_TIME, labels, counter.total_s)
        yield Sample(activity.COUNTER_CALLS, labels, counter.calls)
        yield Sample(activity.COUNTER_ACTIVE, labels, counter.active)
        yield Sample(activity.COUNTER_MAX, labels, counter.max_s)
