"""Real torchft and real Ray actors. `make test-matrix ARGS='--only frameworks'` installs them."""

import importlib.util
import re
import sys

import pytest

from tests.harness.jobs import JOBS
from tests.harness.waiting import free_port

pytestmark = [pytest.mark.release, pytest.mark.extended]

STALL_SECONDS = 8


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def start_replicas(launch, count, where, **env):
    """Each has a launcher, a log and evidence of its own, as on a host of its own."""
    port, first = free_port(), launch.prepare({"FR_OTEL": None})
    first.run([sys.executable, JOBS / "replicas.py", "lighthouse", port])
    jobs = [
        launch.prepare({"REPLICAS": count, "FR_OTEL_STALL_SECONDS": STALL_SECONDS, **env})
        for _ in range(count)
    ]
    for number, job in enumerate(jobs):
        job.folder = first.folder
        job.torchrun([JOBS / "replicas.py", number, port, where], ranks=1)
    return jobs, int(jobs[1].wait_for(r"replica 1 has pid (\d+)")[1])


@needs("torchft")
@pytest.mark.parametrize("where", ["after", "before"])
def test_a_replica_that_hangs_is_named_in_its_own_log_and_in_that_of_the_one_that_waits(launch, where):
    (waiting, hung), pid = start_replicas(launch, 2, where)
    waiting.wait_for(rf"culprit +pid {pid} on .*\n.*it is in load_batch")
    hung.wait_for(rf"culprit +rank 0 \(.*pid {pid}\).*\n.*it is in load_batch")
    assert "culprit    rank" not in waiting.output, waiting.output
    hung.tell("release")
    for job in (waiting, hung):
        job.wait_for("CLEARED")


@needs("torchft")
@pytest.mark.parametrize("where", ["after", "before"])
def test_a_quorum_that_forms_again_without_a_replica_is_no_failure_of_the_others(launch, where):
    (first, hung, last), pid = start_replicas(launch, 3, where, OP_TIMEOUT_S=20, FR_OTEL_ABORT_SECONDS=12)
    hung.wait_for(rf"culprit +rank 0 \(.*pid {pid}\).*\n.*it is in load_batch")
    hung.wait_for("ABORT")
    for job in (first, last):
        job.until(lambda job=job: job.output.rpartition("3 of 3")[2].count("2 of 3") > 20, "steps without it")
        job.until(
            lambda job=job: job.output.count("STALL") == job.output.count("CLEARED"), "the end of the stall"
        )
        assert not re.search("CRASH|ABORT|culprit +rank", job.output), job.output


def start_actors(launch, scene, **env):
    limits = {"FR_OTEL_STALL_SECONDS": STALL_SECONDS, "FR_OTEL_INIT_SECONDS": 200}
    quiet = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_DEDUP_LOGS": 0}
    return launch.prepare({**limits, **quiet, **env}).run([sys.executable, JOBS / "actors.py", scene])


@needs("ray")
def test_an_actor_that_misses_a_weight_update_is_named_by_both_worlds(launch):
    job = start_actors(launch, "weights")
    pid = job.wait_for(r"server 1 has pid (\d+)")[1]
    job.wait_for(rf"culprit +pid {pid} on .*rank 1 of another world")
    job.wait_for(rf"culprit +rank 1 \(.*pid {pid}\)")
    job.tell("release")
    assert job.wait() == 0, job.output
    assert job.output.count("culprit  ") == 2 and "load_weights" in job.output, job.output


@needs("ray")
def test_a_trainer_that_waits_for_an_actors_rollouts_is_no_stall(launch):
    job = start_actors(launch, "rollouts", FR_OTEL_ABORT_SECONDS=STALL_SECONDS)
    job.wait_for("may be waiting for another world")
    job.tell("release")
    assert job.wait() == 0 and "STALL" not in job.output, job.output


@needs("ray")
def test_when_all_actors_stand_still_the_message_has_the_stacks_of_both_worlds(launch):
    job = start_actors(launch, "standstill")
    job.wait_for(r"STALL(.*\n)+.*is in load_weights .* < generate")
