"""The gauges that say what one rank waits in. Pure.

They rest on the diagnosis's own reading of the records, so that they agree with it on who is waiting.
"""

from collections.abc import Callable, Iterator

from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.endings import timed_out
from fr_otel.diagnosis.indexed_job import DEAD, waited_s
from fr_otel.diagnosis.waits import Wait, Waits
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import RankSnapshot
from fr_otel.text import printable, without_remake

# A bound on the series of one rank.
MOST_WAITS = 48

# Shorter waits are the ordinary flow of a job; a series for each would come and go with every scrape.
BRIEF_S = 1.0

TraceIdOf = Callable[[int, Record], int | None]


def label(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else printable(str(value), 200)


def wait_samples(waits: Waits, snapshot: RankSnapshot, trace_id_of: TraceIdOf) -> Iterator[Sample]:
    first: dict[tuple[str, Kind, int | None], Wait] = {}
    for wait in waits.gpu_stuck.get(snapshot.rank) or waits.of.get(snapshot.rank, []):
        first.setdefault((wait.record.group, wait.record.kind, wait.record.peer), wait)
    own = list(first.values())[:MOST_WAITS]
    for index, wait in enumerate(own):
        # Ops issued at one tick of the clock must differ in age, for a reader to tell their order.
        age_s = (waited_s(snapshot, wait.record) or 0) + (len(own) - 1 - index) * 1e-6
        yield from _wait(waits, snapshot, wait, age_s, trace_id_of)


def _route(rank: int, kind: Kind, peer: int | None) -> str:
    if kind is Kind.COLLECTIVE or peer is None:
        return ""
    return f"{rank}>{peer}" if kind is Kind.SEND else f"{peer}>{rank}"


def _wait(
    waits: Waits, snapshot: RankSnapshot, wait: Wait, age_s: float, trace_id_of: TraceIdOf
) -> Iterator[Sample]:
    rank, record = snapshot.rank, wait.record
    stall_s = waits.indexed.job.limits.stall_s
    if snapshot.state not in DEAD and age_s < min(BRIEF_S, stall_s / 2):
        return
    collective = record.kind is Kind.COLLECTIVE
    peer = None if collective else waits.ops.peer(rank, record)
    op = (
        str(rank),
        label(without_remake(record.group)),
        label(record.op) or "unknown",
        "" if collective else label(peer) or gauges.ANY_PEER,
        _route(rank, record.kind, peer),
    )
    # Messages are numbered for each tag, and a job may use a new tag for each.
    seq = 0 if record.tag else record.seq
    traced = record.group and (age_s >= stall_s or record.status is Status.FAILED)
    found = trace_id_of(rank, record) if traced else None
    trace_id = f"{found:032x}" if found else ""
    if snapshot.state in DEAD:
        outcome = "timed_out" if timed_out(snapshot, record) else "failed" if wait.broken else "abandoned"
        samples = [
            Sample(gauges.FINAL_AGE, (*op, outcome, trace_id), max(age_s, 0.001)),
            Sample(gauges.FINAL_SEQUENCE, op, seq),
        ]
    else:
        samples = [
            Sample(gauges.OP_AGE, (*op, label(waits.indexed.idle(record.group))), age_s),
            Sample(gauges.OP_SEQUENCE, op, seq),
            Sample(gauges.OP_TIMEOUT, op, record.timeout_s or 0),
            Sample(gauges.OP_TRACE, (*op, trace_id), int(bool(trace_id))),
        ]
        if record.stage and record is waits.indexed.head(rank):
            samples.append(Sample(gauges.OP_STAGE, (*op, record.stage.value), 1))
    yield from (sample for sample in samples if sample.value)
