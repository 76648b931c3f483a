"""A slow rank in a real job. benchmarks/stragglers.py measures how soon a small delay is named."""

import re

import pytest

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


@pytest.mark.extended
def test_slow_input_on_all_ranks_is_told_once_at_the_end_across_nodes_that_share_no_folder(launch):
    args = ["ddp", "--slow=0,1", "--where=loader", "--adds=4", "--since=0", "--step-seconds=0.03"]
    job = launch(script="paced.py", args=[*args, "--steps=100000"], ranks=2, nodes=2, shared=False)
    job.until(lambda: job.metrics().total("fr_lost_time_ratio", cause="slow_input") > 0.1, "the metric")
    job.tell("finish")
    job.succeeds()
    (line,) = (line for line in job.said if line.startswith("LOST "))
    assert "slow input on ranks 0" in line
