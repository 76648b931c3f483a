"""Whether lost time has the right cause and size, what it costs to work out, and what traceml-ai finds.

python -m benchmarks.lost_time real [--only REGEX]
python -m benchmarks.lost_time traceml [--only REGEX]    # needs `pip install traceml-ai`
python -m benchmarks.lost_time offline [--ranks 256 1024]
"""

import argparse
import ctypes
import functools
import itertools
import os
import pickle
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.sources.load import load_job
from tests.harness.jobs import JOBS, clean_environ, launcher
from tests.harness.sim.paces import Run, adds, dumps_of
from tests.harness.waiting import free_port

COMMON = ["--steps=30", "--step-seconds=0.8", "--since=0"]
ALL = "--slow=0,1,2,3"
# The arguments of tests/jobs/paced.py, the cause, and its ranks where they are certain.
CASES = [
    ("ddp", None, None),
    ("ddp --slow=2 --where=compute --adds=0.2", "slow_worker", (2,)),
    ("ddp --slow=1 --where=loader --adds=0.2", "slow_input", (1,)),
    (f"ddp {ALL} --where=loader --adds=0.3", "slow_input", (0, 1, 2, 3)),
    (f"ddp {ALL} --where=gc --adds=0.08", "gc", None),
    (f"ddp {ALL} --where=uneven --adds=0.4", "uneven_work", None),
    ("fsdp2", None, None),
    ("fsdp2 --slow=3 --where=load --adds=0.2", "slow_input", (3,)),
    ("one_f_one_b", None, None),
    ("one_f_one_b --slow=3 --where=compute --adds=0.25", "slow_worker", (3,)),
    ("one_f_one_b --slow=1,3 --where=compute --adds=0.125", "slow_stage", (1, 3)),
]


def mean_step_s(output):
    return float(re.search(r"the mean step is (\S+)", output)[1])


@functools.cache
def watched(arguments):
    """The mean step, and the lost time in the ended run's folder."""
    with tempfile.TemporaryDirectory() as folder, launcher(folder) as launch:
        job = launch(script="paced.py", args=[*arguments.split(), *COMMON]).succeeds()
        return mean_step_s(job.output), diagnose(load_job(str(job.dir))).lost_time


def real(args):
    results = []
    for arguments, cause, ranks in (case for case in CASES if re.search(args.only, case[0])):
        step_s, lost = watched(arguments)
        gain = 1 - watched(arguments.split()[0])[0] / step_s
        if cause is None:
            right, found = lost.share < 0.03, lost.share
        else:
            part = next((part for part in lost.parts[:1] if part.cause.value == cause), None)
            found = part.share_if_removed or part.share if part else 0.0
            right = bool(part) and ranks in (None, part.ranks) and abs(found - gain) <= gain / 4
        parts = [(part.cause.value, part.ranks, round(part.share, 3)) for part in lost.parts]
        print(
            f"{'right' if right else 'WRONG':6}{arguments:54} {found:.1%} for {gain:.1%} {parts}", flush=True
        )
        results.append(right)
    return all(results)


def children_cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def under(tool, arguments):
    """The job's output, and the CPU seconds of all its processes."""
    script, common = str(JOBS / "paced.py"), ["--nproc-per-node=4", f"--master-port={free_port()}"]
    if tool == "traceml":
        command = [
            "traceml",
            "run",
            *common,
            f"--aggregator-port={free_port()}",
            script,
            "--args",
            "--traceml",
        ]
    else:
        command = [sys.executable, "-m", "torch.distributed.run", *common, script]
    with tempfile.TemporaryDirectory() as folder:
        env = {**clean_environ(), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if tool == "fr-otel":
            env |= {"FR_OTEL": "1", "FR_OTEL_DIR": folder}
            env |= {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
        before = children_cpu_s()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
        output = subprocess.run(
            [*command, *arguments.split(), *COMMON], cwd=folder, env=env, **options
        ).stdout
        # traceml keeps the job's own output in files.
        output += "".join(path.read_text(errors="replace") for path in Path(folder).rglob("*.log"))
        # The agent leaves its parent, so it has to be adopted and waited for to be counted.
        while True:
            try:
                os.wait()
            except ChildProcessError:
                return output, children_cpu_s() - before


def traceml(args):
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    for arguments, cause, _ in (case for case in CASES if re.search(args.only, case[0])):
        for tool in ("traceml",) if cause else ("nothing", "fr-otel", "traceml"):
            output, cpu_s = under(tool, arguments)
            said = " ".join(text.strip() for text in re.findall(r"\|  (?:Verdict|Why): ([^|]*)", output)[:2])
            print(
                f"{tool:8}{arguments:54} {mean_step_s(output) * 1e3:.0f} ms, {cpu_s:.1f} s of CPU  {said}",
                flush=True,
            )
    return True


def offline(args):
    """`fr-otel diagnose` on timed dumps of 2,000 entries, in which rank 5 is slow."""
    for size, (layout, steps) in itertools.product(args.ranks, (("tp_dp", 200), ("1f1b", 16))):
        slow = adds(0.2, 5, where="compute")
        run = Run(layout, size, steps, 2.0, slow, timing="gpu", tp=8, stages=16, microbatches=31)
        with tempfile.TemporaryDirectory() as folder:
            for rank, dump in dumps_of(run):
                Path(folder, f"rank_{rank}").write_bytes(pickle.dumps(dump))
            before = children_cpu_s()
            command = [sys.executable, "-m", "fr_otel", "diagnose", folder]
            headline = subprocess.run(command, capture_output=True, text=True).stdout.partition("\n")[0]
            print(f"{layout}, {size} ranks: {children_cpu_s() - before:.1f} s of CPU; {headline}", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["real", "traceml", "offline"])
    parser.add_argument("--only", default="", metavar="REGEX", help="the jobs whose arguments match")
    parser.add_argument("--ranks", type=int, nargs="+", default=[256, 1024])
    args = parser.parse_args()
    raise SystemExit(not {"real": real, "traceml": traceml, "offline": offline}[args.part](args))


if __name__ == "__main__":
    main()
