"""A node's paces and stragglers, and the job's lost time, as the metrics of `catalog.pace`. Pure."""

from fr_otel.catalog import timing as metrics
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.export.metrics.open_ops import label
from fr_otel.model.lost_time import LossCause
from fr_otel.model.pace import Basis
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict
from fr_otel.performance.comparable_ranks import comparable_lanes, least_share, stage_of


def pace_samples(job: Job, verdict: Verdict, *, agent: str) -> list[Sample]:
    """`job` holds this node's ranks; the verdict may cover more."""
    indexed = IndexedJob(job)
    samples = []
    for snapshot in job.ranks:
        pace, rank = snapshot.pace, str(snapshot.rank)
        if pace is None or (threshold := least_share(pace)) is None:
            continue
        lanes = comparable_lanes(indexed, snapshot)
        waited_s = sum(lane.here_s for lane in pace.lanes) if pace.basis is Basis.ARRIVAL else pace.waited_s
        samples.append(Sample(metrics.WAIT, (rank, pace.basis.value), waited_s))
        samples.append(Sample(metrics.THRESHOLD, (rank,), threshold))
        waits = {label(lane.group): lane.here_s for lane in lanes if lane.here_s}
        role = (stage_of(snapshot.rank, pace), pace.basis.value)
        samples += (Sample(metrics.GROUP_WAIT, (rank, key, *role), s) for key, s in waits.items())
    for lag in verdict.lags:
        if lag.rank in indexed.ranks and indexed.ranks[lag.rank].state not in DEAD:
            samples.append(Sample(metrics.COST, (str(lag.rank),), lag.share))
            if lag.step_delay_s is not None:
                samples.append(Sample(metrics.DELAY, (str(lag.rank),), lag.step_delay_s))
    if (lost := verdict.lost_time) and lost.slowdown and 0 in indexed.ranks:
        samples.append(Sample(metrics.SLOWDOWN, (), lost.slowdown))
        for cause in LossCause:
            share = sum(part.share for part in lost.parts if part.cause is cause)
            samples.append(Sample(metrics.LOST, (cause.value,), float(share)))
    return samples
