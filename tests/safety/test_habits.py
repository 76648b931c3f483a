"""What jobs do, and how they end. Each is compared with the same job without fr-otel."""

import json
import os
import re
import signal

import pytest

from tests.harness.matrix import HEADLINE
from tests.safety.plain import assert_unharmed

HARMLESS = ["dataloader", "fork", "pending_op", "endless_op", "groups", "no_destroy"]


def watched(nursery, habit, env):
    job = nursery.start(habit, env)
    job.wait_for("rank 1 is training")
    job.agent()
    return job


@pytest.mark.parametrize("habit", [*HARMLESS, "os_exit", "raise"])
def test_losses_exit_codes_and_what_is_left_behind(nursery, without_us, receiver, habit):
    job = watched(nursery, habit, {**receiver.env, "FR_OTEL_STALL_SECONDS": 30})
    job.until(lambda: len(receiver.spans) > 60, "spans")

    assert_unharmed(job.finish(), without_us(habit))
    assert job.sockets() == []
    assert habit not in HARMLESS or not re.search(HEADLINE, job.output), job.output
    assert habit != "fork" or job.output.count("child left with 7") == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_ends_it_as_it_would_without_us(nursery, receiver, number):
    jobs = [nursery.start("signal", {"FR_OTEL": None}), watched(nursery, "signal", receiver.env)]
    for job in jobs:
        job.tell("finish")
        job.until(lambda job=job: job.output.count("waits for a signal") == 2, "the ranks")
        for rank in (0, 1):
            os.kill(job.pid_of(rank), number)

    assert_unharmed(jobs[1], jobs[0])
    assert jobs[1].sockets() == []
    assert not re.search(HEADLINE, jobs[1].output), jobs[1].output


def test_generators_signals_logging_and_imports_are_untouched(nursery, without_us, receiver):
    job = watched(nursery, "surroundings", receiver.grpc_env())
    job.until(lambda: receiver.spans, "spans")
    ours, theirs = (
        json.loads((one.folder / "surroundings-0").read_text())
        for one in (job.finish(), without_us("surroundings"))
    )

    assert ours == theirs
    assert not {"grpc", "google", "opentelemetry", "prometheus_client"} & set(ours["packages"])
