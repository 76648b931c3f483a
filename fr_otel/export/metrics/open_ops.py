"""The gauges that say what one rank waits in and what it did just before. Pure.

They rest on the diagnosis's own reading of the records, so that the alert rules and `fr-otel diagnose`
agree on who is waiting.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence

from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.endings import timed_out
from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob, waited_s
from fr_otel.diagnosis.mismatch import comparable_dtype, comparable_size
from fr_otel.diagnosis.waits import Wait, Waits
from fr_otel.model.record import Kind, Payload, Record, Status
from fr_otel.model.snapshot import RankSnapshot, RankState
from fr_otel.text import printable

# Bounds on the series of one rank.
MOST_WAITS = 48
MOST_ROUTES = 16
RECENT_GROUPS = 4
RECENT_OPS = 4

# Shorter waits are the ordinary flow of a job; a series for each would come and go with every scrape.
BRIEF_S = 1.0

TraceIdOf = Callable[[int, Record], int | None]


def label(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else printable(str(value), 200)


def wait_samples(
    waits: Waits, snapshot: RankSnapshot, groups: Sequence[str], trace_id_of: TraceIdOf
) -> Iterator[Sample]:
    """`groups` are those of the rank that get series, the most telling first."""
    stall_s = waits.indexed.job.limits.stall_s
    first: dict[tuple[str, Kind, int | None], Wait] = {}
    for wait in waits.gpu_stuck.get(snapshot.rank) or waits.of.get(snapshot.rank, []):
        first.setdefault((wait.record.group, wait.record.kind, wait.record.peer), wait)
    own = list(first.values())[:MOST_WAITS]
    for index, wait in enumerate(own):
        # Ops issued at one tick of the clock must differ in age, for a reader to tell their order.
        age_s = (waited_s(snapshot, wait.record) or 0) + (len(own) - 1 - index) * 1e-6
        yield from _wait(waits, snapshot, wait, age_s, trace_id_of)
    yield from _routes(waits, snapshot)
    if snapshot.state in DEAD or not snapshot.records_current or snapshot.rank in waits.frozen:
        yield from _unfinished(snapshot, set(groups) - {wait.record.group for wait in own})
    ages = [wait.record.age_s or 0 for wait in own]
    still = snapshot.state in DEAD or max([snapshot.quiet_s or 0, *ages]) >= stall_s
    if still and snapshot.state is not RankState.ENDED:
        for group in groups[:RECENT_GROUPS]:
            yield from _recent(waits.indexed, snapshot, group)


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
        label(record.group),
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


def _unfinished(snapshot: RankSnapshot, groups: set[str]) -> Iterator[Sample]:
    first: dict[str, Record] = {}
    for record in snapshot.records:
        if record.status is Status.OPEN and record.kind is Kind.COLLECTIVE and record.group in groups:
            first.setdefault(record.group, record)
    for group, record in first.items():
        yield Sample(gauges.UNFINISHED, (str(snapshot.rank), label(group), label(record.op)), record.seq)


def _routes(waits: Waits, snapshot: RankSnapshot) -> Iterator[Sample]:
    """One end of a message can finish long before the other notices, and then holds nobody up."""
    finished: dict[tuple[str, str], int] = {}
    for record in reversed(snapshot.records):
        if record.kind is not Kind.COLLECTIVE and record.status is Status.DONE and not record.tag:
            route = _route(snapshot.rank, record.kind, waits.ops.peer(snapshot.rank, record))
            if route and record.seq:
                finished[record.group, route] = max(finished.get((record.group, route), 0), record.seq)
    for (group, route), seq in list(finished.items())[:MOST_ROUTES]:
        yield Sample(gauges.P2P_SEQUENCE, (str(snapshot.rank), label(group), route), seq)


def _recent(indexed: IndexedJob, snapshot: RankSnapshot, group: str) -> Iterator[Sample]:
    """The ops that lead up to where a rank stands, since a mismatch can complete and hang a later op."""
    view = indexed.view(group)
    records = []
    for record in snapshot.records:
        if record.group == group and record.kind is Kind.COLLECTIVE and record.seq > 0:
            records.append(record)
            # On a GPU the host runs dozens of ops ahead; those are consequences.
            if record.status is not Status.DONE:
                break
    for record in records[-RECENT_OPS:]:
        if record.payload == Payload() and record.op != "barrier":
            continue
        size, dtype = comparable_size(record), comparable_dtype(record)
        # Equal on all members that agree, and on sibling groups that do the same at that point.
        call = (view.desc, len(view.ranks or ()), record.seq, record.op, dtype)
        hashes = (f"{zlib.crc32(ascii(claim).encode()):08x}" for claim in (call, (*call, size)))
        where = (str(snapshot.rank), label(group), str(record.seq % RECENT_OPS))
        yield Sample(gauges.RECENT, (*where, label(record.op), label(dtype), *hashes), record.seq)
        elements = size[0] if isinstance(size, tuple) else size
        if isinstance(elements, int) and 0 < elements < 1 << 63:
            yield Sample(gauges.RECENT_SIZE, where, elements)
