"""A node's snapshots and its verdict as the gauges of `catalog.state`. Pure.

Whatever needs no other node is settled here, so that the alert rules have only the joins left to do.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Metric, Sample
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Excuse, GroupView, Job, RankSnapshot, RankState
from fr_otel.model.verdict import Verdict
from fr_otel.text import printable, rank_ranges

# Bounds on the series of one rank, and (the last two) of one node.
MOST_GROUPS = 32
MOST_OPS = 48
MOST_COUNTERS = 16
RECENT_GROUPS = 4
RECENT_OPS = 4
MOST_CULPRITS = 64
MOST_MEMBERS = 64

# Younger ops are the ordinary flow of a job; a series for each would come and go with every scrape.
_BRIEF_S = 1.0
# Tempo and Mimir cut or refuse label values at 2,048 bytes.
_LONGEST_MEMBERS = 1000
_FINISHED = (RankState.ENDED, RankState.CANCELLED, RankState.CRASHED)

TraceIdOf = Callable[[int, Record], int | None]


def state_samples(
    job: Job, verdict: Verdict, *, agent: str, started_s: float, now_s: float, trace_id_of: TraceIdOf
) -> list[Sample]:
    """`job` holds this node's ranks. `started_s` and `now_s` are the node's wall clock."""
    samples = [
        Sample(gauges.HEARTBEAT, (agent,), now_s),
        Sample(gauges.START_TIME, (agent,), started_s),
        Sample(gauges.STALL_THRESHOLD, (agent,), job.limits.stall_s),
        Sample(gauges.INIT_THRESHOLD, (agent,), job.limits.init_s),
        Sample(gauges.VERDICT, (agent, verdict.kind.value, verdict.confidence.value), 1),
    ]
    if job.world_size:
        samples.append(Sample(gauges.WORLD_SIZE, (agent,), job.world_size))
    own = {snapshot.rank for snapshot in job.ranks}
    for rank in sorted(verdict.culprits, key=lambda rank: rank not in own)[:MOST_CULPRITS]:
        samples.append(Sample(gauges.CULPRIT, (agent, str(rank), verdict.kind.value), 1))
    if job.remote_excuse and job.remote_excuse.rank not in own:
        samples.append(_excuse(job.remote_excuse.rank, agent, job.remote_excuse))
    for snapshot in job.ranks:
        groups = _chosen_groups(snapshot)
        samples += _rank(snapshot, agent)
        samples += _groups(snapshot, groups)
        samples += _pending_ops(snapshot, groups, job.limits.stall_s, trace_id_of)
        samples += _recent_ops(snapshot, groups, job.limits.stall_s)
    samples += _new_group_members(job, agent)
    # Names that were cut to the same text must not give two samples of one series: the scrape would fail.
    return list({(sample.metric.name, sample.labels): sample for sample in samples}.values())


def _text(value: object) -> str:
    return "" if value is None else printable(str(value), 200)


def _excuse(rank: int, agent: str, excuse: Excuse) -> Sample:
    labels = (str(rank), agent, excuse.kind.value, _text(excuse.reason))
    return Sample(gauges.EXCUSE, labels, max(excuse.remaining_s, 0.001))


def _rank(snapshot: RankSnapshot, agent: str) -> Iterator[Sample]:
    rank = str(snapshot.rank)
    finished = snapshot.state in _FINISHED
    yield Sample(gauges.STATE, (rank, agent, _text(snapshot.host), snapshot.state.value), 1)
    for metric, age_s in ((gauges.QUIET, snapshot.quiet_s), (gauges.DATA_AGE, snapshot.data_age_s)):
        if finished or age_s is not None:
            yield Sample(metric, (rank,), 0 if finished else max(age_s or 0, 0))
    if snapshot.pid:
        yield Sample(gauges.PID, (rank,), snapshot.pid)
    blind = {
        "records": not snapshot.records_current,
        "recorder": bool(snapshot.groups) and all(group.entered is None for group in snapshot.groups),
        "p2p": not snapshot.sees_p2p,
    }
    yield from (Sample(gauges.BLIND, (rank, kind), 1) for kind, holds in blind.items() if holds)
    if ending := snapshot.ending:
        # An exception's message may hold anything, and whoever can reach the port can read it.
        exception = (ending.exception or "").partition(":")[0]
        how = map(_text, (ending.exit_code, ending.signal, exception, ending.state_before.value))
        yield Sample(gauges.END_TIME, (rank, *how), max(ending.at_ns / 1e9, 0.001))
    if finished:
        return
    if snapshot.excuse:
        yield _excuse(snapshot.rank, agent, snapshot.excuse)
    active = [counter for counter in snapshot.counters if counter.active and counter.active_s >= _BRIEF_S]
    for counter in sorted(active, key=lambda counter: -counter.active_s)[:MOST_COUNTERS]:
        yield Sample(gauges.COUNTER_AGE, (rank, _text(counter.name)), counter.active_s)


def _open_ops(snapshot: RankSnapshot) -> list[Record]:
    """What the rank is known to wait in now, oldest first."""
    if snapshot.state in _FINISHED or not snapshot.records_current:
        return []
    return sorted((r for r in snapshot.records if r.status is Status.OPEN), key=lambda r: -(r.age_s or 0))


def _chosen_groups(snapshot: RankSnapshot) -> dict[str, GroupView]:
    """The groups that get series, by key: those with unfinished ops, the last used, the last made."""
    views = {group.key: group for group in snapshot.groups}
    keys = dict.fromkeys(record.group for record in snapshot.records if record.status is not Status.DONE)
    keys.update(dict.fromkeys(record.group for record in reversed(snapshot.records)))
    # The default group comes first and is often used only for a barrier now and then.
    keys.update(
        dict.fromkeys(group.key for group in (*snapshot.groups[:1], *snapshot.groups[::-1][:MOST_GROUPS]))
    )
    return {key: views.get(key) or GroupView(key) for key in list(keys)[:MOST_GROUPS]}


@lru_cache(maxsize=256)
def _members(ranks: tuple[int, ...] | None) -> str:
    text = rank_ranges(ranks or ())
    return text if len(text) <= _LONGEST_MEMBERS else ""


def _groups(snapshot: RankSnapshot, groups: dict[str, GroupView]) -> Iterator[Sample]:
    oldest_s = {record.group: record.age_s or 0 for record in reversed(_open_ops(snapshot))}
    for key, group in groups.items():
        where = (str(snapshot.rank), _text(key))
        about = (_text(group.desc), _text(group.backend), _members(group.ranks), str(group.idle).lower())
        yield Sample(gauges.GROUP, (*where, *about), 1)
        yield Sample(gauges.PENDING, where, max(oldest_s.get(key, 0), 0))
        if group.entered is not None:
            yield Sample(gauges.SEQUENCE, where, group.entered)


def _pending_ops(
    snapshot: RankSnapshot, groups: dict[str, GroupView], stall_s: float, trace_id_of: TraceIdOf
) -> Iterator[Sample]:
    rank = str(snapshot.rank)
    brief_s = min(_BRIEF_S, stall_s / 2)
    if snapshot.state is RankState.INITIALIZING and (snapshot.quiet_s or 0) >= brief_s:
        yield Sample(gauges.OP_AGE, (rank, "", gauges.INIT_OP, ""), snapshot.quiet_s or 0)
    oldest: dict[tuple[str, Kind, int | None], Record] = {}
    for record in _open_ops(snapshot):
        if (record.age_s or 0) >= brief_s and record.group in groups and not groups[record.group].idle:
            oldest.setdefault((record.group, record.kind, record.peer), record)
    for record in list(oldest.values())[:MOST_OPS]:
        peer = "" if record.kind is Kind.COLLECTIVE else _text(record.peer) or gauges.ANY_PEER
        labels = (rank, _text(record.group), _text(record.op), peer)
        values: dict[Metric, float | None] = {
            gauges.OP_AGE: record.age_s,
            gauges.OP_SEQUENCE: record.seq,
            gauges.OP_TIMEOUT: record.timeout_s,
        }
        yield from (Sample(metric, labels, value) for metric, value in values.items() if value)
        if (record.age_s or 0) >= stall_s and (trace_id := trace_id_of(snapshot.rank, record)):
            yield Sample(gauges.OP_TRACE, (*labels, f"{trace_id:032x}"), 1)


def _recent_ops(snapshot: RankSnapshot, groups: dict[str, GroupView], stall_s: float) -> Iterator[Sample]:
    """The ops that lead up to where a rank stands, since a mismatch can complete and hang a later op."""
    stalled = (r for r in _open_ops(snapshot) if r.group in groups and not groups[r.group].idle)
    still_s = max(snapshot.quiet_s or 0, next((r.age_s or 0 for r in stalled), 0))
    if snapshot.state is RankState.ENDED or (snapshot.state not in _FINISHED and still_s < stall_s):
        return
    for key in list(groups)[:RECENT_GROUPS]:
        for back, record in enumerate(reversed(_up_to_first_unfinished(snapshot.records, key)[-RECENT_OPS:])):
            about = (str(back), _text(record.op), record.status.value, _fingerprint(record))
            yield Sample(gauges.RECENT, (str(snapshot.rank), _text(key), *about), record.seq)


def _up_to_first_unfinished(records: Iterable[Record], group: str) -> list[Record]:
    # On a GPU the host runs dozens of ops ahead; those are consequences.
    found = []
    for record in records:
        if record.group == group and record.kind is Kind.COLLECTIVE and record.seq > 0:
            found.append(record)
            if record.status is not Status.DONE:
                break
    return found


def _fingerprint(record: Record) -> str:
    if record.coalesced or record.op not in ("all_reduce", "broadcast", "reduce"):
        return ""
    payload = record.payload
    return f"{zlib.crc32(repr((payload.size_bytes, payload.input_dtypes)).encode()):08x}"


def _new_group_members(job: Job, agent: str) -> Iterator[Sample]:
    """A rank that has not reached `new_group` has no series in that group, and PromQL cannot read `members`."""
    stalled = {
        group.key: group.ranks
        for snapshot in job.ranks
        for record in _open_ops(snapshot)
        if record.op == gauges.NEW_GROUP_OP and (record.age_s or 0) >= job.limits.stall_s
        for group in snapshot.groups
        if group.key == record.group and group.ranks
    }
    for key, ranks in list(stalled.items())[:MOST_GROUPS]:
        if len(ranks) <= MOST_MEMBERS:
            yield from (Sample(gauges.AWAITED, (agent, _text(key), str(rank)), 1) for rank in ranks)
        elif len(ranks) == job.world_size:
            yield Sample(gauges.AWAITED, (agent, _text(key), "all"), 1)
