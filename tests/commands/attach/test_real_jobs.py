"""`fr-otel attach` and `fr-otel diagnose LOG` on real gloo jobs that run without fr-otel."""

import sys

import pytest

from fr_otel.commands.attach.discovery import find_job
from fr_otel.commands.attach.observe import observe
from fr_otel.diagnosis.diagnose import diagnose
from tests.harness import logs

WITHOUT = {"FR_OTEL": None}


def attach(job):
    return diagnose(observe(find_job(job.launchers[0].pid), 0.5))


def named(job):
    """The first verdict with a culprit. The other ranks may still be on their way to the op."""
    job.wait_for("fault on rank")
    return job.until(
        lambda: (verdict := attach(job)).culprits and len(verdict.waiting) == 2 and verdict, "a culprit"
    )


def test_a_stuck_job_is_read_and_then_ends_well(launch):
    job = launch(fault="sleep", culprit=1, ranks=3, env=WITHOUT)
    assert named(job).culprits == (1,)
    job.tell("release")
    assert job.wait() == 0


@pytest.mark.extended
@pytest.mark.parametrize("fault", ["sleep", "gil", "stop"])
def test_ranks_that_torchrun_started_are_found_by_their_variables(launch, fault):
    assert named(launch("ddp", fault=fault, culprit=2, ranks=3, env=WITHOUT, cold=True)).culprits == (2,)


@pytest.mark.extended
def test_a_job_that_runs_has_no_culprit_though_one_rank_is_always_late(launch):
    job = launch(fault="late", culprit=1, ranks=3, steps=100_000, args=["--delay=0.05"], env=WITHOUT)
    job.pid_of(2)
    job.until(lambda: "may not be stuck" in attach(job).reason, "the job to run")
    assert [attach(job).culprits for _ in range(5)] == [()] * 5


SPAWNED = """
import time, torch, torch.distributed as dist
def train(index):
    dist.init_process_group("gloo", "file://" + __file__ + ".store", rank=index, world_size=3)
    if index == 1:
        print("fault on rank 1", flush=True)
        time.sleep(600)
    dist.barrier()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
"""


@pytest.mark.extended
def test_ranks_without_any_variable_are_found_and_numbered(launch):
    job = launch.prepare(WITHOUT)
    (job.folder / "train.py").write_text(SPAWNED)
    assert named(job.run([sys.executable, job.folder / "train.py"])).culprits == (1,)


@pytest.mark.extended
def test_the_log_of_a_job_that_had_fr_otel_gives_its_verdict_again(launch):
    job = launch(fault="sleep", culprit=1, ranks=3)
    job.wait_for(r"verdict=absent.*\n")
    assert logs.answer(job.log.read_bytes()) == ("absent", [1])


@pytest.mark.parametrize("fault", ["exception", pytest.param("kill", marks=pytest.mark.extended)])
def test_the_log_of_a_real_crash_names_the_rank(launch, fault):
    job = launch(fault=fault, culprit=1, ranks=3, env=WITHOUT)
    job.wait()
    assert logs.answer(job.log.read_bytes()) == ("crashed", [1])
