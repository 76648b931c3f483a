"""Real jobs that wait for good reasons. Each is held until well past the moment for an alarm."""

import os
import re
import signal
import time

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.errors import InputError
from fr_otel.sources.load import load_job
from tests.harness.jobs import STALL_SECONDS
from tests.harness.matrix import HEADLINE, verdict_of

pytestmark = pytest.mark.usefixtures("aborts")
HELD_S = STALL_SECONDS + 4


def held(job, folder=None):
    """The verdict once a rank has stood still, or an op has been open, for HELD_S."""

    def long_enough():
        try:
            found = load_job(str(folder or job.dir))
        except InputError:
            return None
        ages = [rank.quiet_s for rank in found.ranks] + [
            r.age_s for rank in found.ranks for r in rank.records
        ]
        return max(filter(None, ages), default=0) >= HELD_S and diagnose(found)

    return job.until(long_enough, "a long wait")


def assert_ends_in_silence(job, folder=None):
    job.tell("release")
    job.succeeds().until(lambda: not job.agents(), "the agents' end")
    assert not re.search(HEADLINE, job.output), job.output
    assert verdict_of(folder or job.dir).kind.value == "healthy"


@pytest.mark.parametrize(
    ("workload", "nodes", "args"), [("moe", 2, []), ("pipeline", 1, ["--no-destroy"]), ("tp_dp", 1, [])]
)
def test_a_healthy_job_with_uneven_traffic_and_a_clean_exit(launch, workload, nodes, args):
    job = launch(workload, nodes=nodes, steps=20, args=args, env={"FR_OTEL_STALL_SECONDS": 30})
    job.wait_for("evidence in")
    assert_ends_in_silence(job)


def test_a_slow_start(launch):
    job = launch(fault="no_init", culprit=1, ranks=2, env={"FR_OTEL_INIT_SECONDS": 300})
    assert held(job).kind.value == "healthy"
    assert_ends_in_silence(job)


def test_a_checkpoint_on_all_ranks(launch):
    job = launch(fault="checkpoint", ranks=2)
    assert held(job).kind.value == "paused"
    assert_ends_in_silence(job)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("expected_wait", "expected_wait"),
        pytest.param("function", "function", marks=pytest.mark.extended),
        pytest.param("compile", "compiling", marks=pytest.mark.extended),
    ],
)
def test_a_rank_with_an_excuse_on_another_node(launch, fault, kind):
    env = {"FR_OTEL_EXPECTED_FUNCTIONS": "evaluate,save_*", "FR_OTEL_INIT_SECONDS": 60}
    # Without a shared folder, only the job's store can carry the excuse.
    job = launch(fault=fault, culprit=0, ranks=2, nodes=2, shared=False, env=env)
    assert held(job, f"{job.dir}-1").activity.value == "moving"
    verdict = held(job)
    assert (verdict.kind.value, verdict.excuse.kind.value, verdict.excuse.rank) == ("paused", kind, 0)
    assert_ends_in_silence(job, f"{job.dir}-1")


@pytest.mark.parametrize(
    ("fault", "limit"),
    [
        ("expected_wait", "EXPECTED_SECONDS"),
        pytest.param("compile", "FR_OTEL_COMPILE_SECONDS", marks=pytest.mark.extended),
    ],
)
def test_an_excuse_that_has_run_out_is_a_stall(launch, fault, limit):
    job = launch(fault=fault, culprit=0, ranks=2, env={limit: STALL_SECONDS + 2})
    job.wait_for(r"rank 0 \(.*\) is alive but never entered")
    assert int(job.wait_for(r"no progress for (\d+) s")[1]) >= STALL_SECONDS + 2


@pytest.mark.extended
@pytest.mark.parametrize(("setting", "kind"), [("contr*", "healthy"), ("", "paused")])
def test_a_group_that_idles_by_design_is_a_pause_unless_it_is_named(launch, setting, kind):
    env = {"FR_OTEL_IDLE_GROUPS": setting}
    job = launch(fault="idle_group", culprit=1, ranks=2, steps=10**6, args=["--step-seconds=0.2"], env=env)
    assert held(job).kind.value == kind
    assert "STALL" not in job.output


@pytest.mark.parametrize(
    "with_agent", [True, pytest.param(False, marks=pytest.mark.extended)], ids=["the whole job", "its ranks"]
)
def test_a_job_that_is_suspended_inside_an_op_and_resumed_has_no_stall(launch, with_agent):
    code = """
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(1))
    wait_for("release" if rank else "enter")
    dist.all_reduce(torch.ones(1))
    """
    job = launch(script="script.py", args=[code], ranks=2, env={"FR_OTEL_STALL_SECONDS": 10})
    agent = job.agent()
    job.tell("enter")
    job.until(lambda: job.metrics().total("fr_collective_pending_seconds"), "the open op")
    pids = [pid for pid in job.processes() if with_agent or pid != agent]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(11)  # The length of the suspension is the input here.
    resumed_s = time.time()
    for pid in pids:
        os.kill(pid, signal.SIGCONT)

    job.until(lambda: job.metrics().total("fr_agent_heartbeat_time_seconds") > resumed_s + 3, "later ticks")
    assert not re.search(HEADLINE, job.output), job.output
    job.wait_for("never entered")
