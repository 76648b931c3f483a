"""Real torchrun jobs on loopback, and what they print, serve and leave behind."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.gpu import standin
from tests.harness.waiting import free_port, wait_until
from tests.harness.warm import WarmTorchrun

JOBS = Path(__file__).parents[1] / "jobs"
# With JOB_BACKEND=nccl the jobs of tests/jobs run on GPUs, or on the stand-in if that is preloaded.
ON_GPUS = os.environ.get("JOB_BACKEND") == "nccl"
# A GPU's first step loads kernels for seconds.
STALL_SECONDS = 6 if ON_GPUS else 3
if ON_GPUS:
    # Ranks are forked, and CUDA is spoilt for them if their parent has asked it for the GPUs.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# With JOB_SPREAD=1 each rank has a launcher and an evidence folder of its own, as in one pod for each.
SPREAD = os.environ.get("JOB_SPREAD") == "1"
# With JOB_ABORT=1 every job is ended as soon as FR_OTEL_ABORT_SECONDS allows, which no healthy one may be.
ABORTS = os.environ.get("JOB_ABORT") == "1"
# How long a test waits for a job before it fails.
PATIENCE_S = float(os.environ.get("PATIENCE_S", 200 if ON_GPUS else 120))


def clean_environ():
    """This process's variables, without those that would steer fr-otel or torch."""
    steering = ("FR_OTEL", "OTEL_", "TORCH_", "SLURM_", "KUBERNETES_", "MASTER_", "PYTEST_")
    return {name: value for name, value in os.environ.items() if not name.startswith(steering)}


def scrape(url, accept="text/plain"):
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Accept": accept}), timeout=20) as reply:
        return reply.read().decode()


class Metrics(list):
    """Samples, each with a name, labels and a value."""

    def find(self, name, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [sample for sample in self if sample.name == name and wanted <= sample.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.find(name, **labels))


class Job:
    """One job in a folder of its own. Every process that has that folder as its working one is the job's."""

    def __init__(self, folder, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.dir = self.folder / "evidence"
        self.log = self.folder / "output"
        self.log.touch()
        self.tmp = Path(tempfile.mkdtemp(prefix="job", dir="/tmp"))
        self.launchers = []
        env = env or {}
        self.scraped = False
        self.sends = sends = any(
            name.startswith("OTEL_EXPORTER_OTLP") and name.endswith("ENDPOINT") for name in env
        )
        silent = {
            "OTEL_TRACES_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
            "OTEL_METRICS_EXPORTER": "prometheus",
        }
        merged = {
            **clean_environ(),
            "FR_OTEL": "1",
            "FR_OTEL_DIR": self.dir,
            "FR_OTEL_STALL_SECONDS": STALL_SECONDS,
            "FR_OTEL_STRICT": "1",
            "FR_OTEL_PAUSE_SECONDS": 600,
            "FR_OTEL_ABORT_SECONDS": (env.get("FR_OTEL_STALL_SECONDS", STALL_SECONDS) or 30)
            if ABORTS
            else None,
            "OTEL_EXPORTER_PROMETHEUS_PORT": "0",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "TMPDIR": self.tmp,
            # Each hung rank would take two cores, so only the tests that are about this turn it on.
            "STANDIN_SPIN": os.environ.get("STANDIN_SPIN", "0"),
            **({} if sends else silent),
            **env,
        }
        self.env = {name: str(value) for name, value in merged.items() if value is not None}

    def torchrun(self, command, ranks=4, nodes=1, cold=False, shared=True, options=()):
        """`ranks` in all, on `nodes` launchers. Without `shared`, each has an evidence folder of its own."""
        nodes, shared = (ranks, False) if SPREAD else (nodes, shared)
        port = free_port()
        for node in range(nodes):
            argv = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={ranks // nodes}"]
            argv += ["--master-addr=127.0.0.1", f"--master-port={port}", *options, *map(str, command)]
            env = self.env if shared or not node else {**self.env, "FR_OTEL_DIR": f"{self.dir}-{node}"}
            if cold:
                self.run([sys.executable, "-m", "torch.distributed.run", *argv], env)
            else:
                self.launchers.append(WarmTorchrun(argv, env, self.folder, self.log))
        self.nodes = nodes
        return self

    def run(self, command, env=None):
        """Any other launcher, or a plain process."""
        with self.log.open("ab") as log:
            options = {"cwd": self.folder, "stdout": log, "stderr": log, "start_new_session": True}
            self.launchers.append(subprocess.Popen(list(map(str, command)), env=env or self.env, **options))
        self.nodes = 1
        return self

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def said(self):
        """fr-otel's own lines, without their prefix."""
        return re.findall(r"fr-otel: (.*)", self.output)

    def until(self, condition, what, timeout=PATIENCE_S):
        try:
            return wait_until(condition, what, timeout)
        except (AssertionError, TimeoutError) as error:
            raise AssertionError(f"{error}\n--- the job's output:\n{self.output[-6000:]}") from None

    def wait_for(self, pattern, timeout=PATIENCE_S):
        return self.until(lambda: re.search(pattern, self.output), f"{pattern!r} in the output", timeout)

    def wait(self, timeout=PATIENCE_S):
        """The launchers' exit code, the worst if there are several."""
        self.until(
            lambda: all(launcher.poll() is not None for launcher in self.launchers), "the end", timeout
        )
        return max((launcher.poll() for launcher in self.launchers), key=abs, default=0)

    def succeeds(self):
        assert self.wait() == 0, self.output[-6000:]
        return self.settles()

    def settles(self):
        """Wait until the agents have said everything; and sent everything, unless they stay for a scrape."""

        def busy(pid):
            with contextlib.suppress(OSError):
                return (self.sends and not self.scraped) or Path(f"/proc/{pid}/fd/2").readlink() == self.log

        self.until(lambda: not any(map(busy, self.agents())), "the agents to finish")
        return self

    def tell(self, name):
        """`release` ends a hang, and `finish` a job of more than 1,000 steps."""
        (self.folder / name).touch()

    def pid_of(self, rank):
        return int(self.wait_for(rf"rank {rank} has pid (\d+)")[1])

    @property
    def metrics_urls(self):
        def found():
            urls = list(dict.fromkeys(re.findall(r"metrics at (http://\S+/metrics)", self.output)))
            return len(urls) >= self.nodes and urls[-self.nodes :]

        return self.until(found, "every node's first line")

    def metrics(self):
        self.scraped = True
        texts = [scrape(url) for url in self.metrics_urls]
        return Metrics(s for text in texts for f in text_string_to_metric_families(text) for s in f.samples)

    def processes(self):
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "cwd").readlink() == self.folder and int(entry.name) != os.getpid():
                    found.append(int(entry.name))
        return found

    def agents(self):
        found = []
        for pid in self.processes():
            with contextlib.suppress(OSError):
                found += [pid] if b"agent/boot.py" in Path(f"/proc/{pid}/cmdline").read_bytes() else []
        return found

    def agent(self, timeout=PATIENCE_S):
        """The agent's pid, once it serves."""
        assert self.metrics_urls
        return self.until(lambda: len(pids := self.agents()) == 1 and pids[0], "one agent", timeout)

    def kill(self):
        """SIGKILL for everything, all stopped first so that none sees another die."""
        while pids := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)

    def close(self):
        for launcher in self.launchers:
            if launcher.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    launcher.send_signal(signal.SIGKILL)
        self.kill()
        self.wait()
        shutil.rmtree(self.tmp, ignore_errors=True)


def start_job(
    folder, workload="plain", *, fault=None, culprit=2, steps=10, args=(), env=None, script=None, **how
):
    """Run tests/jobs/train.py, or `script` with `args`. `how` is passed to `Job.torchrun`."""
    command = [JOBS / script, *args] if script else [JOBS / "train.py", workload, f"--steps={steps}", *args]
    if fault:
        command += [f"--fault={fault}", "--culprits", *([culprit] if isinstance(culprit, int) else culprit)]
    return Job(folder, env).torchrun(command, **how)


@contextlib.contextmanager
def launcher(folder):
    """A function like `start_job` without its folder. On leaving, its jobs are killed."""
    jobs = []

    def launch(*args, **kwargs):
        jobs.append(start_job(Path(folder, f"job{len(jobs)}"), *args, **kwargs))
        return jobs[-1]

    def prepare(env=None):
        jobs.append(Job(Path(folder, f"job{len(jobs)}"), env))
        return jobs[-1]

    launch.prepare = prepare
    try:
        yield launch
    finally:
        for job in jobs:
            job.close()
    for job in jobs:
        assert "failed, so some telemetry is lost" not in job.output, job.output[-6000:]
        assert job.env.get("FR_OTEL") is None or standin.HARM not in job.output, job.output[-6000:]


@pytest.fixture
def launch(tmp_path):
    """`launch.prepare(env)` gives a Job that has not started, for `job.run(command)`."""
    with launcher(tmp_path) as function:
        yield function


@pytest.fixture
def aborts(monkeypatch):
    monkeypatch.setitem(globals(), "ABORTS", True)
