"""Adds up a job's ops and wait counters over its ranks, for the tables of the report and of `top`."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache

from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.model.record import DurationSource, Record, Status
from fr_otel.model.snapshot import Job, RankSnapshot
from fr_otel.text import group_name, printable

MEASURED = (DurationSource.GPU, DurationSource.MARKS, DurationSource.HOST)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def precise(seconds: float) -> str:
    """Gives a time to three digits, where the verdict's `duration` gives one."""
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds / 60:,.0f} min"


def shared_name(indexed: IndexedJob, key: str) -> str:
    """Returns the name that a group shares with its siblings, such as `mesh_tp`."""
    return printable(group_name(indexed.view(key).desc, key), 60)


@dataclass(slots=True)
class CounterTally:
    name: str
    ranks: int = 0
    active: list[int] = field(default_factory=list)
    active_s: float = 0.0
    calls: int = 0
    total_s: float = 0.0
    max_s: float = 0.0
    max_rank: int = 0


def wait_counters(job: Job) -> list[CounterTally]:
    """Sums up each counter. The longest active come first, then those that took the most time."""
    found: dict[str, CounterTally] = {}
    for rank in job.ranks:
        for counter in rank.counters:
            tally = found.setdefault(counter.name, CounterTally(printable(counter.name, 200)))
            tally.ranks += 1
            tally.calls += counter.calls
            tally.total_s += counter.total_s
            if counter.max_s > tally.max_s:
                tally.max_s, tally.max_rank = counter.max_s, rank.rank
            if counter.active > 0 and rank.state not in DEAD:
                tally.active.append(rank.rank)
                tally.active_s = max(tally.active_s, counter.active_s)
    return sorted(found.values(), key=lambda t: (not t.active, -t.active_s, -t.total_s, t.name))


@dataclass(slots=True)
class OpTally:
    group: str
    op: str
    statuses: Counter[Status] = field(default_factory=Counter)
    size_bytes: int = 0
    # Apart for each source, since an upper bound is no duration.
    durations_ns: dict[DurationSource, list[int]] = field(default_factory=dict)


def collectives(indexed: IndexedJob) -> list[OpTally]:
    """Sums up every rank's ops, by op and kind of group."""
    found: dict[tuple[str, str], OpTally] = {}

    @cache
    def tally_of(group: str, op: str) -> OpTally:
        name = shared_name(indexed, group) if group else ""
        return found.setdefault((name, op), OpTally(name, printable(op, 60)))

    for rank in indexed.ranks.values():
        for record in rank.records:
            tally = tally_of(record.group, record.name)
            tally.statuses[record.status] += 1
            tally.size_bytes += record.payload.size_bytes or 0
            if record.status is Status.DONE and record.duration_ns is not None:
                tally.durations_ns.setdefault(record.source, []).append(record.duration_ns)
    for totals in indexed.job.earlier:
        tally = tally_of(totals.group, totals.name)
        tally.statuses[totals.status] += totals.ops
        tally.size_bytes += totals.size_bytes
        tally.durations_ns.setdefault(totals.source, []).extend(totals.durations_ns)
    return sorted(found.values(), key=lambda tally: (-tally.statuses.total(), tally.group, tally.op))


def _timed(record: Record) -> bool:
    return record.status is Status.DONE and record.source in MEASURED and record.duration_ns is not None


def share_in_ops(rank: RankSnapshot) -> float | None:
    """Returns the share of its recorded time that the rank spent in finished ops, overlaps counted once."""
    spans = sorted((r.start_ns, r.start_ns + (r.duration_ns or 0)) for r in rank.records if _timed(r))
    if len(spans) < 8:
        return None
    inside, reached = 0, spans[0][0]
    for start, end in spans:
        inside += max(0, end - max(start, reached))
        reached = max(reached, end)
    return inside / (reached - spans[0][0]) if reached > spans[0][0] else None
