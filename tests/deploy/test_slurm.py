"""The batch script on a real four-node Slurm on this machine, where Slurm is installed.

The daemons run without authentication, so the tests insist on a network of their own. Slurm resolves no name
unless that network has an address besides 127.0.0.1.

    sudo apt-get install slurmctld slurmd slurm-client
    sudo unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo &&
        .venv/bin/python -m pytest -m extended tests/deploy/test_slurm.py'
"""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.test_restart import FAULTY_HOST, QUIET
from tests.harness.prometheus import prometheus
from tests.harness.servers import REPO, program
from tests.harness.waiting import wait_until

SCRIPT = "deploy/slurm/train.sbatch"
# Names that resolve.
NODES = FIRST, BAD, THIRD, FOURTH = [f"127.0.0.{number}" for number in range(1, 5)]

# Four nodes on this machine, each with the cores and GPUs that the script asks for, on paper.
CLUSTER = """\
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
MpiDefault=none
# A requeued job waits for its credential to expire: two minutes by default.
AuthInfo=cred_expire=10
GresTypes=gpu
NodeName=DEFAULT CPUs=16 Gres=gpu:8
NodeName=127.0.0.[1-4] Port=[17001-17004]
PartitionName=all Nodes=ALL Default=YES
"""


def test_shellcheck_accepts_the_script():
    done = subprocess.run([program("shellcheck"), REPO / SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_promtool_accepts_the_scrape_configuration_and_finds_the_rules():
    command = [program("promtool"), "check", "config", REPO / "deploy/slurm/prometheus.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 rule files found" in done.stdout


@pytest.fixture
def slurm(tmp_path):
    """A real Slurm. Yields a function that runs one of its commands from the repository's root."""
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))):
        pytest.skip("Slurm is not installed")
    # These daemons run anyone's job as root, so they must have a network of their own.
    if os.geteuid() != 0 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("run it as root under `unshare --net`, as this file's docstring shows")
    (tmp_path / "slurm.conf").write_text(CLUSTER.format(folder=tmp_path))
    # Slurm ignores a GPU that has no file.
    for number in range(8):
        (tmp_path / f"gpu{number}").touch()
    (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-7]\n")
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(REPO),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "SLURM_CONF": f"{tmp_path}/slurm.conf",
    }

    def run(*command, **more):
        done = subprocess.run(command, cwd=REPO, env=env | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(tmp_path / "daemons.log", "wb"))
        for command in (["slurmctld", "-D"], *(["slurmd", "-DN", node] for node in NODES)):
            daemon = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
        wait_until(lambda: run("sinfo", "--noheader", "--format=%D %t") == "4 idle", "all nodes to be idle")
        yield run
        run("scancel", "--user=root")
        wait_until(lambda: not run("squeue", "--noheader"), "the jobs to be gone", 120)


@pytest.mark.extended
def test_on_a_real_slurm_prometheus_finds_a_hung_job_and_its_entries_go_when_it_is_cancelled(slurm, tmp_path):
    targets, output = tmp_path / "targets", tmp_path / "job.log"
    targets.mkdir()
    settings = {
        "FR_OTEL_DIR": str(tmp_path / "evidence"),
        "FR_OTEL_DISCOVERY_DIR": str(targets),
        "FR_OTEL_STALL_SECONDS": "5",
        "FR_OTEL_ABORT_SECONDS": "",
        "OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_TRACES_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
        "GLOO_SOCKET_IFNAME": "lo",
        "RANKS_PER_NODE": "2",
        "HANG_RANK": "3",
        "HANG_STEP": "20",
    }
    with prometheus(tmp_path, discovery=targets) as server:
        job = slurm("sbatch", "--parsable", f"--output={output}", SCRIPT, **settings)
        ((culprit, _),) = wait_until(
            lambda: server.query('topk(1, fr_job_state{rank!=""} > 0)'), "a culprit", 180
        )
        assert (culprit["run"], culprit["rank"]) == (f"fr-otel-example-{job}", "3")
        assert len(list(targets.iterdir())) == 2
        wait_until(lambda: "load_batch" in output.read_text(), "the verdict in the job's log")

        slurm("scancel", job)
        wait_until(lambda: not slurm("squeue", "--noheader"), "the job to be gone", 120)
        assert list(targets.iterdir()) == []
        assert len(server.query('last_over_time(fr_rank_state{state="cancelled"}[5m])')) == 4


def submit_faulty(slurm, tmp_path, fault, *options, **settings):
    """Returns Slurm's record of the job and its log, once it has left the queue for good."""
    output = tmp_path / "job.log"
    settings = {"FR_OTEL_DIR": str(tmp_path / "evidence"), "RANKS_PER_NODE": "1", **QUIET, **settings}
    options = ("--parsable", f"--output={output}", "--job-name=my job", *options)
    job = slurm("sbatch", *options, SCRIPT, FAULTY_HOST, fault, BAD, **settings)
    wait_until(lambda: not slurm("squeue", "--noheader"), "the job to be over", 280)
    return dict(re.findall(r"(\w+)=(\S*)", slurm("scontrol", "show", "job", job))), output.read_text()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fault", "ranks", "cause", "restarts"),
    [("gpu", "1", "gpu_error", "1"), ("link", "1", "link", "1"), ("flaky_gpu", "2", "cuda_error", "2")],
)
def test_a_job_is_requeued_without_its_bad_host_or_those_excluded_before(
    slurm, tmp_path, fault, ranks, cause, restarts
):
    job, log = submit_faulty(slurm, tmp_path, fault, f"--exclude={FOURTH}", RANKS_PER_NODE=ranks)
    assert (job["JobState"], job["Restarts"]) == ("COMPLETED", restarts), log
    for field, nodes in (("NodeList", {FIRST, THIRD}), ("ExcNodeList", {BAD, FOURTH})):
        assert set(slurm("scontrol", "show", "hostnames", job[field]).split()) == nodes
    assert "CRASH" in log and f"Restarting without {BAD}: the cause is {cause}," in log and "trained" in log
    assert (
        slurm(
            "python",
            "-m",
            "fr_otel",
            "hosts",
            tmp_path / "evidence",
            "--exclude",
            f"--min-incidents={restarts}",
        )
        == BAD
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fault", "settings", "restarts", "why"),
    [
        ("bug", {}, "0", "domain is code"),
        ("bad_batch", {}, "1", "for the second time in a row"),
        ("lone_call", {"FR_OTEL_STALL_SECONDS": "5", "FR_OTEL_ABORT_SECONDS": "10"}, "0", "domain is code"),
        ("gpu", {"MAX_REQUEUES": "0"}, "0", "restarted 0 times"),
    ],
)
def test_a_job_is_not_requeued_for_a_bug_nor_beyond_the_limit(
    slurm, tmp_path, fault, settings, restarts, why
):
    job, log = submit_faulty(slurm, tmp_path, fault, f"--exclude={THIRD},{FOURTH}", **settings)
    assert (job["JobState"], job["Restarts"]) == ("FAILED", restarts) and why in log, log
