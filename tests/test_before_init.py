"""From `import torch` to init_process_group: a start is watched, and what is no rank does no harm."""

import contextlib
import os
import re
import signal
import socket
import sys
import textwrap
import time

import pytest

from fr_otel.runfolder.reader import read_run
from tests.harness.jobs import JOBS
from tests.harness.matrix import HEADLINE, alarm_of, verdict_of
from tests.harness.waiting import free_port

pytestmark = pytest.mark.release

TRAIN = 'dist.init_process_group("gloo"); dist.all_reduce(torch.ones(1))'
SRUN = {"SLURM_PROCID": 0, "SLURM_NTASKS": 2, "SLURM_LOCALID": 0, "SLURM_JOB_ID": 812, "SLURM_STEP_ID": 0}


def starting(launch, code, env=(), **how):
    code = f"def build(): wait_for('release')\n{textwrap.dedent(code)}\n{TRAIN}"
    return launch(
        script="script.py", args=[code], ranks=2, env={"FR_OTEL_INIT_SECONDS": 4, **dict(env)}, **how
    )


def first_lines(job):
    return [line for line in job.said if line.startswith("run ")]


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.extended)])
def test_a_start_that_hangs_on_every_rank_is_told_with_its_stack_and_is_the_same_run(launch, aborts, nodes):
    job = starting(launch, "build()", nodes=nodes)
    job.wait_for("STALL.*no rank has reached init_process_group")
    job.wait_for(r"build \(job.py")
    assert job.metrics().total("fr_rank_state", state="not_started") == 2
    assert (verdict := alarm_of(job)).kind.value == "all_stuck" and verdict.abort_in_s is None
    before = read_run(job.dir)
    job.tell("release")
    job.succeeds()

    after = read_run(job.dir)
    assert len(first_lines(job)) == nodes and verdict_of(job.dir).kind.value == "healthy", job.output
    assert nodes > 1 or (before.run, before.attempt) == (after.run, after.attempt)
    assert dict(after.account.seconds)["startup"] > 0 and len(list(job.dir.glob("*/attempt-*"))) == 1
    job.until(
        lambda: not list(job.tmp.glob(".fr-otel-*/*[0-9a-f].[sl][to]*")), "no socket or lock to be left"
    )


@pytest.mark.extended
def test_a_rank_alone_on_its_node_that_never_reaches_init_is_named_with_its_stack(launch):
    job = starting(launch, "build() if rank else wait_for('both agents')", nodes=2, shared=False)
    assert job.metrics_urls
    job.tell("both agents")

    job.wait_for(r"rank 1 \(.*\) is alive but never entered init_process_group")
    job.wait_for(r"build \(job.py")


@pytest.mark.parametrize(
    ("death", "said"),
    [
        ("load_config()", r"raised KeyError: 'lr'\n.*load_config \(job.py"),
        pytest.param(
            "wait_for('die'); os.kill(os.getpid(), 11)", "died of SIGSEGV", marks=pytest.mark.extended
        ),
        pytest.param("wait_for('die'); sys.exit(3)", "exited with status 3", marks=pytest.mark.extended),
    ],
    ids=["exception", "signal", "status"],
)
def test_a_start_that_dies_is_told(launch, death, said):
    code = f"def load_config(): return {{}}['lr']\nif rank: {death}\nbuild()"
    job = starting(launch, code, {"FR_OTEL_INIT_SECONDS": 120})
    assert job.metrics_urls
    job.tell("die")

    job.wait_for(rf"rank 1 \(.*\) {said}")
    assert job.wait() and verdict_of(job.settles().dir).culprits == (1,)


def test_a_rank_that_is_cancelled_before_its_agent_is_up_leaves_no_run(launch):
    code = "print(f'rank {rank} has pid {os.getpid()}', flush=True); build()"
    job = starting(launch, code, {"FR_OTEL_INIT_SECONDS": 120, "FR_OTEL_STALL_SECONDS": 30})
    pids = job.pid_of(0), job.pid_of(1)
    os.kill(agent := job.agent(), signal.SIGSTOP)
    has_begun = bool(first_lines(job) or list(job.dir.glob("*")))
    for pid in pids:
        os.kill(pid, signal.SIGTERM)
    job.wait()
    with contextlib.suppress(ProcessLookupError):
        os.kill(agent, signal.SIGCONT)
    job.until(lambda: not job.agents(), "the agent's end")
    assert has_begun or not list(job.dir.glob("*")), job.output


@pytest.mark.extended
@pytest.mark.parametrize("who", ["True", "rank"], ids=["all", "one"])
def test_a_slow_start_that_moves_is_no_stall_and_is_not_ended(launch, aborts, who):
    code = f"""
        import subprocess
        compiler = "import time\\nuntil = time.time() + 2\\nwhile time.time() < until: pass"
        for _ in range(8 * {who}):
            subprocess.run([sys.executable, "-c", compiler])
    """
    job = starting(launch, code).succeeds()

    assert not re.search(HEADLINE, job.output), job.output
    assert dict(read_run(job.dir).account.seconds)["startup"] > 16


@pytest.mark.parametrize(
    "setting",
    [
        "os.environ.update(FR_OTEL_RUN='late', OTEL_SERVICE_NAME=f'rank{rank}')",
        pytest.param("import fr_otel; fr_otel.start(run='late')", marks=pytest.mark.extended),
    ],
    ids=["variables", "start"],
)
def test_settings_that_a_script_makes_once_its_start_is_watched_apply(launch, receiver, setting):
    job = starting(launch, f"build(); {setting}", {**receiver.env, "FR_OTEL_INIT_SECONDS": 120})
    job.until(job.agents, "an agent")
    job.tell("release")
    job.succeeds().until(lambda: not job.agents(), "the agents to leave")

    (trace,) = receiver.traces().values()
    assert len(trace) == 3 and {span.resource["fr.run"] for span in trace} == {"late"}
    assert len({span.resource["service.instance.id"] for span in trace}) == 1
    assert [path.name for path in job.dir.iterdir()] == ["late"] and "died" not in job.output, job.output


@pytest.mark.extended
def test_a_script_that_never_calls_init_and_ends_well_leaves_no_run(launch):
    job = launch(script="script.py", args=["wait_for('release')"], ranks=2, env={"FR_OTEL_INIT_SECONDS": 120})
    job.until(lambda: list(job.dir.glob("*/*/nodes/*.gz")), "the start's folder")
    job.tell("release")
    job.succeeds().until(lambda: not job.agents(), "the agent to leave")

    assert job.said == first_lines(job) and not list(job.dir.iterdir())


@pytest.mark.extended
def test_children_that_inherit_the_rank_start_nothing_and_a_fork_is_safe(launch):
    code = """
        import subprocess, threading
        count = "sum(thread.name.startswith('fr-otel') for thread in threading.enumerate())"
        wait_for("release")
        loader = torch.utils.data.DataLoader(range(2), num_workers=2, collate_fn=lambda _: eval(count))
        child = subprocess.check_output([sys.executable, "-c", f"import torch, threading; print({count})"])
        show("own", eval(count), "workers", list(loader), "child", int(child))
    """
    job = starting(launch, code, {"FR_OTEL_INIT_SECONDS": 120, "FR_OTEL_STALL_SECONDS": 120}, cold=True)
    agent = job.agent()
    job.tell("release")
    job.until(lambda: job.output.count("own 1 workers [0, 0] child 0") == 2, "both ranks' counts")

    assert job.agents() in ([agent], [])
    assert [line for line in job.succeeds().said if "wait counters" not in line] == first_lines(job)[:1]


@pytest.mark.extended
@pytest.mark.parametrize("parent", ["torchrun", "mp.spawn"])
def test_a_launcher_that_slurm_has_started_as_a_rank_leaves_only_its_ranks_run(launch, parent):
    job = launch.prepare({**SRUN, "FR_OTEL_INIT_SECONDS": 120})
    if parent == "torchrun":
        job.torchrun([JOBS / "script.py", TRAIN], ranks=2, cold=True)
    else:
        job.run([sys.executable, JOBS / "spawned.py", "spawn", free_port()])
    job.succeeds().until(lambda: not job.agents(), "the agents to leave")

    assert len(list(job.dir.glob("*/attempt-*"))) == 1 and not re.search(HEADLINE, job.output), job.output
    assert [rank.state.value for rank in read_run(job.dir).ranks] == ["ended"] * 2
    assert parent != "torchrun" or len(first_lines(job)) == 1


@pytest.mark.extended
@pytest.mark.parametrize("how", ["download()", "ThreadPoolExecutor().submit(download).result()"])
def test_a_slow_download_is_no_stall_until_it_stops(launch, how):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"""
            import socket
            from concurrent.futures import ThreadPoolExecutor
            def download():
                with socket.create_connection({server.getsockname()}) as connection:
                    while connection.recv(1 << 20):
                        pass
            {how} if rank else build()
        """
        job = starting(launch, code)
        with server.accept()[0] as connection:
            for _ in range(150):
                connection.sendall(bytes(50_000))
                time.sleep(0.1)
            assert not re.search(HEADLINE, job.output), job.output
            job.wait_for("STALL.*no rank has reached init_process_group")
