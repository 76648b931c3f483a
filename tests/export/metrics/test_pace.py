from dataclasses import replace

import pytest

from fr_otel.catalog import timing as metrics
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.export.metrics.straggler_samples import straggler_samples
from fr_otel.model.snapshot import RankState
from tests.harness.sim.paces import Run, adds, job_of


def values(job, metric, verdict=None):
    samples = straggler_samples(job, verdict or diagnose(job))
    assert all(len(sample.labels) == len(sample.metric.labels) for sample in samples)
    return {sample.labels: sample.value for sample in samples if sample.metric is metric}


def test_the_cost_comes_from_the_stragglers_own_node_and_only_while_it_runs():
    job = job_of(Run(extra=adds(0.1, 3)))
    verdict = diagnose(job)
    assert values(job, metrics.COST) == {("3",): pytest.approx(0.09, abs=0.01)}
    assert values(job, metrics.DELAY) == {("3",): pytest.approx(0.02, rel=0.1)}
    assert not values(replace(job, ranks=job.ranks[:2]), metrics.COST, verdict)
    ended = tuple(replace(rank, state=RankState.ENDED) for rank in job.ranks)
    assert not values(replace(job, ranks=ended), metrics.COST, verdict)
