"""Runs every benchmark, one after another: about four hours. Name some to run only those."""

import subprocess
import sys

RUNS = (
    "steps --pairs 12",
    "steps --designs fr-otel --batch-size 96 --pairs 80",
    "overhead",
    "durations",
    "exits",
    "remakes",
    "agent",
    "nodes",
    "nodes --fault link",
    "links --runs 3",
    "diagnose",
    "history",
    "logs",
    "alerts",
    "accuracy",
    "causes",
    "simulate",
    "restart",
    "stragglers real",
    "stragglers simulated",
    "lost_time real",
    "lost_time offline",
    "fuzz_dumps",
    "fuzz_wire",
)

if __name__ == "__main__":
    names = {run.split()[0] for run in RUNS}
    if unknown := set(sys.argv[1:]) - names:
        sys.exit(f"{', '.join(unknown)}: the benchmarks are {', '.join(sorted(names))}")
    failed = []
    for name, *arguments in map(str.split, RUNS):
        if name in (sys.argv[1:] or names):
            print(f"\n--- {' '.join((name, *arguments))}", flush=True)
            if subprocess.run(
                [sys.executable, "-m", f"benchmarks.{name}", *arguments], check=False
            ).returncode:
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
