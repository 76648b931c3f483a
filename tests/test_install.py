"""Installing fr-otel changes nothing that a training environment has. These tests download packages."""

import json
import re
import subprocess
import sys

import pytest

from tests.harness.jobs import JOBS
from tests.matrix import floors
from tests.test_packaging import SITE, run, wheel  # noqa: F401

pytestmark = [pytest.mark.extended, pytest.mark.timeout(900)]

TORCH = "torch(gen)?|functorch|numpy|filelock|fsspec|jinja2|markupsafe|mpmath|networkx|setuptools|sympy"
# What is there before, and what must still import afterwards.
NEIGHBOURS = {
    "oldest": ([*floors(), "opentelemetry-sdk==1.30.0", "protobuf==5.26.1"], "opentelemetry.sdk.trace"),
    "api-alone": (["opentelemetry-api==1.33.0", "protobuf==5.29.5"], "opentelemetry.trace"),
    "newest": (
        ["opentelemetry-sdk", "opentelemetry-exporter-otlp"],
        "opentelemetry.exporter.otlp.proto.grpc",
    ),
    "torchft-ray-wandb": (
        ["torchft", "ray[default]", "wandb", "opentelemetry-sdk<1.46"],
        "torchft, ray, wandb",
    ),
}
CRASH = """
    dist.init_process_group("gloo")
    dist.barrier()
    wait_for("crash")
    raise ValueError("bad batch")
"""


def with_torch(folder):
    """A venv that sees this one's torch through a folder outside it, so that pip cannot remove any of it."""
    borrowed, venv = folder / "borrowed", folder / "venv"
    borrowed.mkdir()
    for entry in SITE.iterdir():
        if re.match(rf"({TORCH})($|[-.])", entry.name.lower()):
            (borrowed / entry.name).symlink_to(entry)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (next(venv.glob("lib/*/site-packages")) / "torch.pth").write_text(str(borrowed))
    return venv / "bin" / "python"


def install(python, *packages):
    """Returns the version of every package that is there afterwards."""
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--quiet", "--no-compile", *packages)
    listed = json.loads(subprocess.check_output([*pip, "list", "--format=json"]))
    return {package["name"]: package["version"] for package in listed}


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_an_install_upgrades_nothing_and_all_signals_arrive(launch, receiver, tmp_path, wheel, name):  # noqa: F811
    packages, modules = NEIGHBOURS[name]
    python = with_torch(tmp_path)
    before = install(python, "typing-extensions", *packages)
    after = install(python, f"{wheel}[stacks,nvml]")
    assert {package: after[package] for package in before} == before
    run(python, "-c", f"import {modules}")

    for env in (receiver.env, receiver.grpc_env()):
        del receiver.spans[:], receiver.points[:], receiver.logs[:]
        job = launch.prepare({"PYTHONPATH": None, "OTEL_METRICS_EXPORTER": "otlp", **env})
        job.run([python, "-m", "torch.distributed.run", "--standalone", JOBS / "script.py", CRASH])
        job.until(lambda: receiver.spans and receiver.points, "spans and metrics")
        job.tell("crash")
        job.until(lambda: any("bad batch" in log.text for log in receiver.logs), "the verdict")
        job.wait()
        job.settles()
