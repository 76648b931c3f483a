"""Which of a node's ranks came late to one op, so that its trace can say so."""

from collections.abc import Sequence
from statistics import median_high, median_low

from fr_otel.diagnosis.ops import NEEDS_EVERYONE
from fr_otel.model.pace import Lag, Slot
from fr_otel.model.record import DurationSource, Record, Status

_LEAST_NS = 50_000_000


def late_ranks(records: Sequence[tuple[int, Record]], lags: Sequence[Lag] = ()) -> dict[int, float]:
    """Returns by how many seconds each late rank came after the node's median rank, by the node's clock.

    A rank that went on to wait for as long again is not late: somebody else, on any node, came after it.
    A rank with no peer on its node is late only as a known straggler (`lags`), and by its usual delay.
    """
    lengths = {rank: r.duration_ns for rank, r in records if r.duration_ns and r.status is Status.DONE}
    if len(lengths) < len(records) or records[0][1].op not in NEEDS_EVERYONE:
        return {}
    if len(records) == 1:
        rank, record = records[0]
        slots = ((lag, lag.slot) for lag in lags if lag.rank == rank and lag.slot and lag.slot.per_s)
        delays = {lag.rank: int(lag.share / slot.per_s * 1e9) for lag, slot in slots if _fills(record, slot)}
    elif all(record.source is DurationSource.GPU for _, record in records):
        # The host issues a GPU's ops ahead of time. But they end together, so the shortest began last.
        usual = median_high(lengths.values())
        delays = {rank: usual - length for rank, length in lengths.items()}
    else:
        usual = median_low(record.start_ns for _, record in records)
        delays = {rank: record.start_ns - usual for rank, record in records}
    return {rank: delay / 1e9 for rank, delay in delays.items() if delay >= max(_LEAST_NS, lengths[rank])}


def _fills(record: Record, slot: Slot) -> bool:
    is_alike = (record.group, record.payload.size_bytes) == (slot.group, slot.size_bytes)
    return is_alike and record.site in (None, slot.site)
