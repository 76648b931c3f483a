"""A node's snapshots and its verdict as the gauges of `catalog.state`. Pure."""

from collections.abc import Iterator
from functools import lru_cache

from fr_otel.catalog import state as gauges
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.endings import raised_by_an_op, read_endings
from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.diagnosis.waits import Waits
from fr_otel.export.metrics.open_ops import BRIEF_S, TraceIdOf, label, wait_samples
from fr_otel.model.record import Stage, Status
from fr_otel.model.snapshot import GroupView, Job, RankSnapshot
from fr_otel.model.verdict import Verdict
from fr_otel.text import rank_ranges, without_remake

# Bounds on the series of one rank, and (the last) of one node.
MOST_GROUPS = 32
MOST_COUNTERS = 16
MOST_CULPRITS = 64

# Mimir refuses label values beyond 2,048 bytes.
_LONGEST_MEMBERS = 1000


def agent_samples(job: Job, verdict: Verdict, agent: str, started_s: float, now_s: float) -> list[Sample]:
    """Returns the heartbeat, the limits and the verdict. The times are of the node's wall clock."""
    return [
        Sample(gauges.HEARTBEAT, (agent,), now_s),
        Sample(gauges.START_TIME, (agent,), started_s),
        Sample(gauges.STALL_THRESHOLD, (agent,), job.limits.stall_s),
        Sample(gauges.INIT_THRESHOLD, (agent,), job.limits.init_s),
        *_verdict(job, verdict, agent),
        *([Sample(gauges.WORLD_SIZE, (agent,), job.world_size)] if job.world_size else []),
    ]


def rank_samples(job: Job, verdict: Verdict, agent: str, trace_id_of: TraceIdOf) -> list[Sample]:
    """Returns the state and the waits of each rank. `job` holds this node's."""
    indexed = IndexedJob(job)
    waits = Waits(indexed, read_endings(indexed))
    samples: list[Sample] = []
    for snapshot in job.ranks:
        samples += _rank(snapshot, agent)
        connecting_s = _time_left_to_connect(indexed, snapshot, verdict)
        samples += _groups(snapshot, _chosen_groups(snapshot), connects=bool(connecting_s))
        samples += wait_samples(waits, snapshot, trace_id_of)
        if connecting_s and not snapshot.excuse:
            samples.append(
                Sample(gauges.EXCUSE, (str(snapshot.rank), agent, gauges.CONNECTING, ""), connecting_s)
            )
    # Names that were cut to the same text must not give two samples of one series.
    return list({(sample.metric.name, sample.labels): sample for sample in samples}.values())


def _time_left_to_connect(indexed: IndexedJob, snapshot: RankSnapshot, verdict: Verdict) -> float:
    """Returns the seconds that a connecting rank has left, or 0 if a peer is known to be missing."""
    head = indexed.head(snapshot.rank)
    if head is None or head.stage is not Stage.CONNECTING or snapshot.state in DEAD:
        return 0
    if verdict.alarming and snapshot.rank in verdict.waiting:
        return 0
    return max(indexed.job.limits.init_s - (head.age_s or 0), 0)


def _verdict(job: Job, verdict: Verdict, agent: str) -> Iterator[Sample]:
    said = (verdict.kind.value, verdict.confidence.value)
    judged = (label(part and part.value) for part in (verdict.proof, verdict.activity))
    yield Sample(gauges.VERDICT, (agent, *said, *judged), 1)
    own = {snapshot.rank for snapshot in job.ranks}
    for rank in sorted(verdict.culprits, key=lambda rank: rank not in own)[:MOST_CULPRITS]:
        yield Sample(gauges.CULPRIT, (agent, str(rank), *said), 1)


def _rank(snapshot: RankSnapshot, agent: str) -> Iterator[Sample]:
    rank = str(snapshot.rank)
    finished = snapshot.state in DEAD
    yield Sample(gauges.STATE, (rank, agent, label(snapshot.host), snapshot.state.value), 1)
    for metric, age_s in ((gauges.QUIET, snapshot.quiet_s), (gauges.DATA_AGE, snapshot.data_age_s)):
        if finished or age_s is not None:
            yield Sample(metric, (rank,), 0 if finished else max(age_s or 0, 0))
    if snapshot.pid:
        yield Sample(gauges.PID, (rank,), snapshot.pid)
    if snapshot.gpu:
        yield Sample(gauges.GPU, (rank, label(snapshot.gpu)), 1)
    blind = {
        "records": not snapshot.records_current,
        "recorder": bool(snapshot.groups) and all(group.entered is None for group in snapshot.groups),
        "p2p": not snapshot.sees_p2p,
    }
    yield from (Sample(gauges.BLIND, (rank, kind), 1) for kind, holds in blind.items() if holds)
    if ending := snapshot.ending:
        # An exception's message may hold anything, and whoever can reach the port can read it.
        exception = (ending.exception or "").partition(":")[0].strip().partition(" ")[0]
        by_op, before = raised_by_an_op(snapshot), ending.state_before.value
        how = (ending.exit_code, ending.signal, exception, by_op, before)
        yield Sample(gauges.END_TIME, (rank, *map(label, how)), max(ending.at_ns / 1e9, 0.001))
    if finished:
        return
    if excuse := snapshot.excuse:
        labels = (rank, agent, excuse.kind.value, label(excuse.reason))
        yield Sample(gauges.EXCUSE, labels, max(excuse.remaining_s, 0.001))
    active = [counter for counter in snapshot.counters if counter.active and counter.active_s >= BRIEF_S]
    for counter in sorted(active, key=lambda counter: -counter.active_s)[:MOST_COUNTERS]:
        yield Sample(gauges.COUNTER_AGE, (rank, label(counter.name)), counter.active_s)


def _chosen_groups(snapshot: RankSnapshot) -> dict[str, GroupView]:
    """Returns the groups that get series: those with unfinished ops, the last used and the last made."""
    views = {group.key: group for group in snapshot.groups}
    keys = dict.fromkeys(record.group for record in snapshot.records if record.status is not Status.DONE)
    keys.update(dict.fromkeys(record.group for record in reversed(snapshot.records)))
    # The default group comes first and is often used only for a barrier now and then.
    keys.update(
        dict.fromkeys(group.key for group in (*snapshot.groups[:1], *snapshot.groups[::-1][:MOST_GROUPS]))
    )
    keys.pop("", None)
    # A group that was remade has one series, and the latest stands for it.
    latest = {without_remake(key): key for key in views}
    chosen = [key for key in keys if latest.get(without_remake(key), key) == key]
    return {key: views.get(key) or GroupView(key) for key in chosen[:MOST_GROUPS]}


@lru_cache(maxsize=256)
def _members(ranks: tuple[int, ...] | None) -> str:
    text = rank_ranges(ranks or ())
    return text if len(text) <= _LONGEST_MEMBERS else ""


def _groups(snapshot: RankSnapshot, groups: dict[str, GroupView], connects: bool) -> Iterator[Sample]:
    oldest_s: dict[str, float] = {}
    if snapshot.records_current and snapshot.state not in DEAD and not connects:
        for record in snapshot.records:
            if record.status is Status.OPEN:
                oldest_s[record.group] = max(oldest_s.get(record.group, 0), record.age_s or 0)
    for key, group in groups.items():
        where = (str(snapshot.rank), label(without_remake(key)))
        about = (label(group.desc), label(group.backend), _members(group.ranks), label(group.idle))
        yield Sample(gauges.GROUP, (*where, *about), 1)
        yield Sample(gauges.PENDING, where, oldest_s.get(key, 0))
        if group.entered is not None:
            yield Sample(gauges.SEQUENCE, where, group.entered)
