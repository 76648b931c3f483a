"""Which ops are slow enough to keep in spite of sampling.

The late rank's own span is short, so its node cannot tell from the duration. But the time from the end of a
group's last op to the end of this one is the same on every member, and each node can judge that alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from fr_otel.export.traces.ids import OpKey
from fr_otel.model.record import DurationSource, Record

_WARM_UP = 10
# Unusual is this much above the recent peak for the same op and size.
_FACTOR = 1.25
_MARGIN_NS = 50_000_000
# An upper bound may be a whole tick of the watchdog, or a poll, too long.
_LOOSE_MARGIN_NS = 2_500_000_000
_LONGEST_QUEUE_NS = 600_000_000_000
_DECAY = 0.999
_MOST_KINDS = 4096
_GPU, _UPPER_BOUND = DurationSource.GPU, DurationSource.UPPER_BOUND
_timing = attrgetter("start_ns", "duration_ns", "source")


@dataclass(slots=True)
class _Peaks:
    seen: int = 0
    cycle_ns: float = 0.0
    duration_ns: float = 0.0


def _next_peak(peak: float, value: int, limit: float) -> float:
    """Returns the new peak. One outlier must not hide the next, and a lasting change soon becomes usual."""
    return max(peak * _DECAY, value) if value <= limit else peak * _FACTOR + _MARGIN_NS / 5


class SlowOps:
    """Holds the recent peaks of each kind of op. The tracer shows it every op."""

    def __init__(self, stall_s: float) -> None:
        self.stall_s = stall_s
        self._last_ends: dict[tuple[str, tuple[int, ...]], int] = {}
        self._peaks: dict[tuple[object, ...], _Peaks] = {}

    def is_unusual(self, key: OpKey, records: Sequence[Record], whole: bool) -> bool:
        """Returns whether the op was slow. If the records are the `whole` op, no other node has to agree."""
        if len(self._peaks) > _MOST_KINDS or len(self._last_ends) > _MOST_KINDS:
            self._peaks.clear()
            self._last_ends.clear()
        stream = key.group, key.channel
        last_end = self._last_ends.get(stream)
        longest = end = 0
        for start, duration, source in map(_timing, records):
            duration = duration or 0
            if duration > longest:
                longest = duration
            # The host runs ahead, but the device begins an op only after the group's last.
            if source is _GPU and last_end and 0 < last_end - start < _LONGEST_QUEUE_NS:
                start = last_end
            if start + duration > end:
                end = start + duration
        cycle = end - (last_end or end)
        self._last_ends[stream] = end
        # all_to_all sizes differ between ranks and steps.
        record = records[-1]
        kind = (stream, record.op, None if record.op == "all_to_all" else record.payload.size_bytes)
        peaks = self._peaks.get(kind) or self._peaks.setdefault(kind, _Peaks())
        peaks.seen += 1
        stall_ns = self.stall_s * 1e9
        if peaks.seen <= _WARM_UP:
            # The first few include the job's start, and say nothing of what is usual.
            if peaks.seen > _WARM_UP // 2:
                peaks.cycle_ns = max(peaks.cycle_ns, cycle)
                peaks.duration_ns = max(peaks.duration_ns, longest)
            return longest >= stall_ns or (not whole and cycle >= stall_ns)
        margin = _LOOSE_MARGIN_NS if source is _UPPER_BOUND else _MARGIN_NS
        if whole:
            limit = peaks.duration_ns * _FACTOR + margin
            peaks.duration_ns = _next_peak(peaks.duration_ns, longest, limit)
            return longest > min(limit, stall_ns)
        limit = peaks.cycle_ns * _FACTOR + margin
        peaks.cycle_ns = _next_peak(peaks.cycle_ns, cycle, limit)
        return cycle > min(limit, stall_ns)
