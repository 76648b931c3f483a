"""How soon and how surely stragglers are named, and that nobody else is.

python -m benchmarks.stragglers real [--only REGEX] [--repeat 1] [--parallel 2]
python -m benchmarks.stragglers simulated [--seeds 10]
python -m benchmarks.stragglers cost
"""

import argparse
import itertools
import re
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.recorder.pace_tracker import PaceTracker
from fr_otel.sources.load import load_job
from tests.harness.jobs import launcher
from tests.harness.sim.paces import Run, adds, job_of, jobs_of, records_of

ONSET = 12
WITHIN = 100
# (arguments of tests/jobs/paced.py, the rank to name, launchers)
REAL = [
    *(
        (f"{workload} --slow={rank} --where={where}", rank, nodes)
        for workload in ("ddp", "fsdp2", "tp_dp")
        for where, rank, nodes in (("load", 3, 1), ("compute", 0, 2))
    ),
    ("pipeline --slow=2", 2, 1),
    ("moe --slow=2", 2, 1),
    *((workload, None, 1) for workload in ("ddp", "fsdp2", "tp_dp", "pipeline", "moe")),
    ("ddp --slow=1 --adds=10 --since=60 --until=61", None, 1),
    *((f"{w} --busy --step-seconds=0.03 --steps=400", None, 1) for w in ("ddp", "fsdp2", "tp_dp")),
    *((f"{w} --step-seconds=0 --steps=1500", None, 1) for w in ("ddp", "tp_dp")),
]


def real_case(arguments, culprit, nodes):
    """Right if the log, within 100 steps, and the ended run's folder name the culprit, and nobody else."""
    with tempfile.TemporaryDirectory() as folder, launcher(folder) as launch:
        job = launch(script="paced.py", args=[f"--steps={ONSET + WITHIN}", *arguments.split()], nodes=nodes)
        job.wait(900)
        output, ended = job.output, diagnose(load_job(str(job.dir)))
    told = re.findall(r"SLOW .* for ranks? (\S+)", output)
    wanted = [] if culprit is None else [culprit]
    right = told == list(map(str, wanted)) and list(ended.culprits) == wanted
    detail = f"log {told}, folder {ended.kind.value} {list(ended.culprits)}"
    if right and wanted:
        steps = re.findall(r"(\d+) steps done", output.partition("SLOW")[0])[-1]
        added = float(re.search(r"the delay is (\S+)", output)[1])
        found = ended.lags[0].step_delay_s
        detail = f"by step {int(steps) + 5 - ONSET}; {added * 1e3:.0f} ms added, {found * 1e3:.0f} ms found"
    print(f"{'right' if right else 'WRONG':6} {arguments:52} {detail}", flush=True)
    return right


def real(args):
    cases = [case for case in REAL if re.search(args.only, case[0])] * args.repeat
    with ThreadPoolExecutor(args.parallel) as pool:
        results = list(pool.map(lambda case: real_case(*case), cases))
    print(f"{sum(results)} of {len(results)} right")
    return all(results)


def first_naming(run):
    """The step at which anyone was first named, and everyone who ever was."""
    named = [(step, diagnose(job).culprits) for step, job in jobs_of(run, every=5)]
    return next((step for step, who in named if who), None), {rank for _, who in named for rank in who}


def simulated(args):
    print("timing layout    delay in  named   median steps  innocent   healthy runs with a name")
    innocents = 0
    for timing, layout in itertools.product(
        ("host", "gpu", "tick"), ("ddp", "fsdp", "tp_dp", "pipeline", "moe")
    ):
        runs = [
            Run(layout, 8, 200, noise=0.03, timing=timing, per_node=4, skew_s=30, seed=seed)
            for seed in range(args.seeds)
        ]
        false = sum(bool(first_naming(replace(run, noise=0.1))[1]) for run in runs)
        for where in ("load", "compute"):
            found = [first_naming(replace(run, extra=adds(0.1, 2, where=where, since=100))) for run in runs]
            steps = [step - 100 for step, named in found if named == {2}]
            wrong = sum(bool(named - {2}) for _, named in found)
            innocents += wrong + false
            soon = f"{statistics.median(steps):.0f}" if steps else "-"
            print(
                f"{timing:6} {layout:9} {where:9} {len(steps):2}/{len(runs):<4} {soon:13} {wrong:<10} {false}"
            )
    return not innocents


def best_cpu_s(function, times=5):
    def once():
        began = time.process_time()
        function()
        return time.process_time() - began

    return min(once() for _ in range(times))


def cost(_args):
    records = records_of(Run("tp_dp", steps=2000))[0]
    tracker = PaceTracker()

    def feed():
        tracker.__init__()
        for record in records:
            tracker.add(record, 2)

    print(f"PaceTracker.add: {best_cpu_s(feed) / len(records) * 1e6:.1f} µs an op")
    for size, ranks in itertools.product((8, 1024), ((), (5,))):
        job = job_of(Run("tp_dp", size, 160, tp=min(8, size // 2), per_node=8, extra=adds(0.1, *ranks)))
        seconds = best_cpu_s(lambda job=job: diagnose(job))
        print(f"diagnose, {size} ranks, {diagnose(job).kind.value}: {seconds * 1e3:.1f} ms")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["real", "simulated", "cost"])
    parser.add_argument("--only", default="", metavar="REGEX", help="the real jobs whose arguments match")
    parser.add_argument("--repeat", type=int, default=1)
    parser.add_argument("--parallel", type=int, default=2, help="real jobs at a time")
    parser.add_argument("--seeds", type=int, default=10, help="simulated runs of each kind")
    args = parser.parse_args()
    raise SystemExit(not {"real": real, "simulated": simulated, "cost": cost}[args.part](args))


if __name__ == "__main__":
    main()
