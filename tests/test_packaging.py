"""The package as users install it, outside the checkout."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.harness.jobs import JOBS
from tests.harness.servers import REPO

SITE = Path(importlib.util.find_spec("torch").origin).parents[1]
OTEL = ("opentelemetry", "prometheus", "grpc", "google", "fr_otel", "_fr_otel", "_editable")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def environment(folder, *install):
    """A venv that has this one's torch, and none of fr-otel or its dependencies but what `install` adds."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    site = next(folder.glob("lib/*/site-packages"))
    for entry in SITE.iterdir():
        if not entry.name.lower().startswith((*OTEL, "protobuf", "pip", "__")):
            (site / entry.name).symlink_to(entry)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", *install)
    return folder / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory, wheel):
    return environment(tmp_path_factory.mktemp("bare"), "--no-deps", "--no-index", wheel)


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (REPO / "fr_otel").rglob("*") if path.is_file() and path.suffix != ".pyc")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("fr_otel/")}
    assert packed == {str(path.relative_to(REPO)) for path in files}


def one_rank(launch, bare, env):
    code = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1); dist.barrier()"
    job = launch.prepare({"PYTHONPATH": None, **env})
    return job.run([bare / "python", JOBS / "script.py", code]).succeeds()


def test_without_its_dependencies_the_hook_works_with_another_python_for_the_agent(launch, receiver, bare):
    one_rank(launch, bare, {**receiver.env, "FR_OTEL_AGENT_PYTHON": sys.executable})
    assert [span.rank for span in receiver.spans if span.parent_id] == [0]


def test_without_that_setting_one_line_names_it_and_the_job_runs(launch, bare):
    (line,) = one_rank(launch, bare, {}).said
    assert line.startswith("off: ") and "FR_OTEL_AGENT_PYTHON" in line


@pytest.mark.extended
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(launch, tmp_path, wheel, source):
    folder = environment(tmp_path / "venv", wheel if source == "wheel" else f"git+file://{REPO}")
    job = launch.prepare({"PYTHONPATH": None, "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"})
    assert job.run([folder / "fr-otel", "demo"]).wait() == 0, job.output
    assert "never entered all_reduce" in job.output
