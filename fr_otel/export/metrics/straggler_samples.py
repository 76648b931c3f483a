"""A node's stragglers, and the job's lost time, as the metrics of `catalog.timing`. Pure."""

from fr_otel.catalog import timing as metrics
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob
from fr_otel.model.lost_time import LossCause
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict


def straggler_samples(job: Job, verdict: Verdict) -> list[Sample]:
    """Returns the samples of the ranks in `job`, which are this node's. The verdict may cover more."""
    indexed = IndexedJob(job)
    samples = []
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
