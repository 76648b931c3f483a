"""Runs the tests marked `release` on each torch release, under frameworks, and on the oldest dependencies.

python -m tests.matrix [--only 2.8 floors ...] [PYTEST ARGUMENTS]

Each gets an environment in .venvs. They are CUDA builds, which take about 6 GB each and run on the CPU.
Each release also runs tests/gpu on the stand-in.
`floors` needs Python 3.10, which uv downloads unless it is on PATH.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASES = ("2.8.0", "2.9.1", "2.11.0", "2.13.0", "2.14.1", "2.16.0")
# torchft imports a class that later releases of the SDK lack.
TORCHFT = ["torchft", "opentelemetry-sdk<1.46"]
TOOLS = ["numpy", "pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "pyyaml", "tabulate"]
TOOLS += ["opentelemetry-exporter-otlp-proto-http"]
# Only these files have such tests. The others need tools that these environments lack.
MARKED = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.release" in path.read_text()]


def floors():
    required = (ROOT / "pyproject.toml").read_text().partition("\ndependencies = [")[2].partition("]")[0]
    return [f"{name}=={floor}" for name, floor in re.findall(r'"([\w.-]+)>=([\d.]+)', required)]


def environments():
    """By name: the Python, and what to install."""
    found = {release.rpartition(".")[0]: (sys.executable, [f"torch=={release}"]) for release in RELEASES}
    found["frameworks"] = (
        sys.executable,
        [
            f"torch=={RELEASES[-2]}",
            "lightning",
            "ray[train]",
            "accelerate",
            "transformers",
            "deepspeed",
            "ninja",
            *TORCHFT,
        ],
    )
    return {**found, "floors": ("3.10", [f"torch=={RELEASES[0]}", *floors()])}


def install(name, python, packages):
    folder, uv = ROOT / ".venvs" / name, [sys.executable, "-m", "uv", "--quiet"]
    if not folder.exists():
        subprocess.run([*uv, "venv", "--python", python, folder], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--compile-bytecode", "--python", folder, "-e", ROOT, *packages, *TOOLS],
        check=True,
    )
    return folder / "bin" / "python"


def run_on_standin(python, arguments):
    preload = subprocess.check_output([python, "-m", "tests.gpu.standin"], cwd=ROOT, text=True).strip()
    command = [python, "-m", "pytest", "-q", "--numprocesses=6", "--dist=loadgroup", "-m", "", "tests/gpu"]
    command += arguments
    env = {**os.environ, "LD_PRELOAD": preload, "JOB_BACKEND": "nccl"}
    return subprocess.run(command, cwd=ROOT, env=env, check=False).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=environments(), default=list(environments()))
    args, for_pytest = parser.parse_known_args()
    failed = []
    for name in args.only:
        print(f"--- {name}", flush=True)
        python = install(name, *environments()[name])
        command = [python, "-m", "pytest", "-q", "--numprocesses=3", "-m", "release", *MARKED, *for_pytest]
        if subprocess.run(command, cwd=ROOT, check=False).returncode:
            failed.append(name)
        if name[0].isdigit() and run_on_standin(python, for_pytest):
            failed.append(f"{name}'s NCCL")
    raise SystemExit(f"failed on {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
