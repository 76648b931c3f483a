"""Real Lightning, Ray Train, Accelerate and DeepSpeed. The `frameworks` of tests/matrix.py has them."""

import base64
import fcntl
import importlib.util
import re
import sys

import pytest

from fr_otel.runfolder.reader import read_run
from tests.harness.jobs import JOBS
from tests.harness.matrix import HEADLINE
from tests.harness.waiting import free_port

pytestmark = [pytest.mark.release, pytest.mark.extended]


@pytest.mark.parametrize("framework", ["lightning", "ray", "accelerate"])
def test_a_hang_is_named_and_the_traces_are_whole(launch, receiver, framework):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    job = launch.prepare({**receiver.env, "FR_OTEL_INIT_SECONDS": 200, "RAY_USAGE_STATS_ENABLED": 0})
    command = [JOBS / "frameworks.py", framework]
    if framework == "accelerate":
        job.torchrun(command, ranks=2, cold=True)
    else:
        job.run([sys.executable, *command])
    job.wait_for(r"rank 1 \(.*\) is alive but never entered")
    job.wait_for("load_batch")
    job.tell("release")
    assert job.wait() == 0, job.output

    job.until(lambda: all(rank.ending for rank in read_run(job.dir).ranks), "the ranks' ends")
    assert job.output.count("STALL") == 1 and "CRASH" not in job.output, job.output
    done = [span for span in receiver.spans if span.state == "done" and span.parent_id]
    assert {(span.rank, span.attributes["dl.local_rank"]) for span in done} == {(0, 0), (1, 1)}
    assert len({(span.resource["fr.attempt"], span.resource["service.instance.id"]) for span in done}) == 1
    assert len(done) == 2 * len({span.trace_id for span in done})


def deepspeed_job(launch, env=()):
    """Under DeepSpeed's own launcher, with no extension built yet."""
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")
    job = launch.prepare({"DS_ACCELERATOR": "cpu", "FR_OTEL_STALL_SECONDS": 6, **dict(env)})
    job.env |= {"TORCH_EXTENSIONS_DIR": str(job.folder / "built"), "MAX_JOBS": "1"}
    ranks = base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()
    launcher = [sys.executable, "-m", "deepspeed.launcher.launch", f"--world_info={ranks}", "--no_local_rank"]
    return job, [*launcher, f"--master_port={free_port()}", JOBS / "frameworks.py", "deepspeed"]


@pytest.mark.timeout(900)
def test_deepspeeds_build_before_init_is_start_up_and_no_stall(launch):
    job, command = deepspeed_job(launch, {"FR_OTEL_ABORT_SECONDS": 6, "FR_OTEL_INIT_SECONDS": 6})
    job.run(command).until(lambda: job.metrics().total("fr_rank_state", state="not_started") == 2, "a scrape")
    assert job.wait(800) == 0, job.output

    assert not re.search(HEADLINE, job.settles().output) and "built successfully" in job.output, job.output
    seconds = dict(read_run(job.dir).account.seconds)
    assert max(seconds, key=seconds.get) == "startup" and len(list(job.dir.glob("*/attempt-*"))) == 1


def test_deepspeed_that_waits_for_the_lock_of_a_killed_build_is_told_with_its_stack(launch):
    job, command = deepspeed_job(launch)
    (job.folder / "built/deepspeed_shm_comm").mkdir(parents=True)
    with (job.folder / "built/deepspeed_shm_comm/lock").open("w") as lock:
        # Some releases of torch wait for the file to go, and others for this.
        fcntl.flock(lock, fcntl.LOCK_EX)
        job.run(command).wait_for("STALL.*no rank has reached init_process_group")
        job.wait_for(r"ranks 0,1 are in deepspeed \(frameworks.py")
