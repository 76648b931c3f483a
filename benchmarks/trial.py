"""Runs a folder of labelled jobs once each, with abort on, and gives the rates with 95% Wilson intervals.

Each job's docstring has the lines `ranks: 2`, `healthy: yes|no`, `wait: moving|still|proven|declared`,
`awaited: [1]` and `culprits: [1]`. It prints FAULT when its long wait begins.
"""

import argparse
import ast
import contextlib
import json
import math
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fr_otel.diagnosis.summary_line import read_summary
from tests.harness.jobs import Job

SETTINGS = {"FR_OTEL_STALL_SECONDS": 4, "FR_OTEL_ABORT_SECONDS": 8, "FR_OTEL_INIT_SECONDS": 60}
HEALTHY_S, FAULTY_S = 60, 22
_starting = threading.Lock()


def run(path, logs):
    """For each question that applies to the job, whether the answer is yes."""
    label = dict(re.findall(r"(?m)^\s*(\w+): (.*)", ast.get_docstring(ast.parse(path.read_text()))))
    healthy, wait = label["healthy"] == "yes", label["wait"].split()[0]
    awaited, culprits = (set(json.loads(label[name])) for name in ("awaited", "culprits"))
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, SETTINGS)
        with _starting:
            job.torchrun([path.resolve()], ranks=int(label["ranks"]))
        with contextlib.suppress(AssertionError):
            job.wait_for("FAULT|Root Cause", 90)
            job.wait(HEALTHY_S if healthy else FAULTY_S)
        output = job.output
        job.close()
    (logs / f"{path.stem}.log").write_text(output)
    summaries = re.findall(r"fr-otel: summary +\[(.*)]", output)
    told = [verdict for text in summaries if (verdict := read_summary(text.replace(" ", "")))]
    ended, named = "fr-otel: ABORT" in output, {rank for verdict in told for rank in verdict.culprits}
    # The culprit of a still wait is the awaited rank, even if that wait would have ended.
    answers = {
        "an innocent rank is named": bool(
            named - culprits - (awaited if healthy and wait == "still" else set())
        )
    }
    if healthy:
        answers["a healthy job has a proof"] = any(verdict.proof for verdict in told)
    if healthy and wait in ("moving", "declared"):
        answers["a healthy job that moves gets a STALL"] = "fr-otel: STALL" in output
        answers["a healthy job that moves is ended"] = ended
    if not healthy:
        answers["a hang's awaited ranks are told"] = any(awaited <= {*v.awaited, *v.culprits} for v in told)
    if not healthy and wait != "moving":
        answers["a still or proven hang is ended"] = ended or "fr-otel: CRASH" in output
        answers["its culprits are named exactly"] = named == culprits
    return answers


def interval(count, total):
    middle, spread = count + 1.92, 1.96 * math.sqrt(count * (total - count) / total + 0.96)
    return f"{max(0.0, middle - spread) / (total + 3.84):.0%} to {(middle + spread) / (total + 3.84):.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", type=Path)
    parser.add_argument("--logs", type=Path, default=Path("build/trial"))
    parser.add_argument("--at-once", type=int, default=3)
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.at_once) as pool:
        results = dict(zip(args.jobs, pool.map(lambda path: run(path, args.logs), args.jobs), strict=True))
    for question in sorted({question for answers in results.values() for question in answers}):
        asked = {path.stem: answers[question] for path, answers in results.items() if question in answers}
        count = sum(asked.values())
        few = [name for name, answer in asked.items() if answer == (2 * count < len(asked))]
        print(f"{question}: {count} of {len(asked)} ({interval(count, len(asked))})", *few, sep="\n    ")


if __name__ == "__main__":
    main()
