"""A slow rank in a real job. benchmarks/stragglers.py measures how soon a small delay is named."""

import re

from tests.harness.matrix import verdict_of


def test_the_source_of_the_delay_is_named_in_the_log_the_metrics_and_the_ended_run(launch, receiver):
    args = ["tp_dp", "--slow=3", "--adds=1", "--step-seconds=0.1", "--steps=100000"]
    job = launch(script="paced.py", args=args, env={**receiver.env, "FR_OTEL_SAMPLE_RATIO": 0})
    job.wait_for("SLOW ")
    found = job.until(lambda: job.metrics().find("fr_straggler_cost_ratio"), "the metric")
    job.until(lambda: verdict_of(job.dir).culprits, "the verdict in the folder")
    job.kill()

    assert re.findall(r"SLOW .* for ranks? (\S+)", job.output) == ["3"], job.output
    assert [sample.labels["rank"] for sample in found] == ["3"]
