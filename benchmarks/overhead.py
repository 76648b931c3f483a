"""What fr-otel costs a rank, beside no exporter and beside the obvious design.

python -m benchmarks.overhead [--only pauses cpu probe memory import] [--rounds 100]

The jobs that are compared are all alive and take short turns in shuffled order, so that the machine's noise
meets them alike. A second job without an exporter shows what noise remains. Intervals are 95% bootstrap ones.
"""

import argparse
import statistics
import subprocess
import sys

from benchmarks.designs import opened_bench, variants_but
from benchmarks.measures import shown
from tests.harness.jobs import clean_environ


def pauses(bench, rounds):
    for name in ("none", "fr-otel", "obvious"):
        (values,) = bench.turns([name], ("spin", 2), rounds // 5).values()
        print(f"longest pause in 2 s, {name}: {shown(values, ' ms')}, {max(values):.1f} at worst", flush=True)


def cpu(bench, rounds):
    print(f"one dump of a full ring: {shown(bench.turns(['none'], ('dump',), 20)['none'], ' ms')}")
    for name in variants_but("none", "none again", "empty kernel"):
        with bench.jobs([name]) as jobs:
            # The first window at each rate has what the ops before it left to do.
            busy = [jobs[name].ask("paced", 10, 500) for _ in range(max(4, rounds // 15))][1:]
            idle = [jobs[name].ask("paced", 7, 0) for _ in range(4)][1:]
        figures = (shown(values, "%", 2, statistics.mean) for values in (busy, idle))
        print("CPU of its threads, {}: {} at 500 ops a second, {} idle".format(name, *figures), flush=True)


def probe(bench, rounds):
    found = bench.turns(variants_but("obvious"), ("ops", 1000), rounds // 2, batches=2, rest_s=0.2)
    base = found.pop("none")
    for name, values in found.items():
        added = [value - plain for value, plain in zip(values, base, strict=True)]
        print(f"added to the training thread for each op, {name}: {shown(added, ' µs')}", flush=True)


def memory(bench, rounds):
    with bench.jobs(["none", "fr-otel"]) as jobs:
        for number in range(1, 5):
            for job in jobs.values():
                job.ask("ops", 500 * rounds)
            plain_mb, plain_threads = jobs["none"].ask("footprint")
            mb, threads = jobs["fr-otel"].ask("footprint")
            added = f"{mb - plain_mb:.1f} MB and {threads - plain_threads} threads"
            print(f"added to a rank after {500 * rounds * number:,} ops: {added}", flush=True)


def importing(_bench, _rounds):
    code = (
        "import importlib.metadata as m, time; [point] = m.entry_points(group='torch.backends');"
        "began = time.perf_counter(); point.load()(); print(1e3 * (time.perf_counter() - began))"
    )
    run = [sys.executable, "-c", code]
    values = [float(subprocess.check_output(run, env=clean_environ())) for _ in range(15)]
    print(f"added to `import torch` when off: {shown(values, ' ms', 2)}")


PARTS = {
    "pauses": pauses,
    "cpu": cpu,
    "probe": probe,
    "memory": memory,
    "import": importing,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    with opened_bench() as bench:
        for part in args.only:
            PARTS[part](bench, args.rounds)


if __name__ == "__main__":
    main()
