"""What fr-otel costs a rank, beside no exporter and beside the obvious design.

python -m benchmarks.overhead [--only steps long pauses cpu probe memory import] [--rounds 100]

The jobs that are compared are all alive and take short turns in shuffled order, so that the machine's noise
meets them alike. A second job without an exporter shows what noise remains. Intervals are 95% bootstrap ones.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measures import shown
from tests.harness.jobs import ON_GPUS, clean_environ
from tests.harness.otlp import Receiver
from tests.safety.plain import nursery_in

OFF = {"FR_OTEL": None}
VARIANTS = {
    "none": OFF,
    "none again": OFF,
    "fr-otel": {},
    "fr-otel, no probe": {"FR_OTEL_PROBE": 0},
    "empty kernel": OFF,
    "obvious": OFF,
}
if ON_GPUS:
    del VARIANTS["fr-otel, no probe"], VARIANTS["empty kernel"]
RING = 2000
# New processes for each batch of rounds, since a process can be lucky in its memory for life.
BATCHES = 8


class Ranks:
    def __init__(self, nursery, endpoint, name, count):
        self.job = job = nursery.prepare({**endpoint, "FR_OTEL_STALL_SECONDS": 600, **VARIANTS[name]})
        for rank in range(count):
            os.mkfifo(job.folder / f"orders-{rank}")
            os.mkfifo(job.folder / f"answers-{rank}")
        nursery.start(name, job=job, script=Path(__file__).with_name("rank.py"), ranks=count)
        self._orders = [(job.folder / f"orders-{rank}").open("w", buffering=1) for rank in range(count)]
        self._answers = [(job.folder / f"answers-{rank}").open() for rank in range(count)]
        self.ask("ops", RING)

    def ask(self, *order):
        for file in self._orders:
            print(json.dumps(order), file=file)
        answers = [file.readline() for file in self._answers]
        assert all(answers), self.job.output
        return json.loads(answers[0])


class Bench:
    def __init__(self, nursery, endpoint):
        self._nursery, self._endpoint = nursery, endpoint

    @contextlib.contextmanager
    def jobs(self, names, ranks=1):
        shuffled = random.sample(names, len(names))
        jobs = {name: Ranks(self._nursery, self._endpoint, name, ranks) for name in shuffled}
        for name in names:
            # Past the agent's start, and the first 1,000 ops, which are all traced.
            if "fr-otel" in name:
                job = jobs[name].job
                job.until(lambda job=job: job.metric("fr_exported_total", signal="traces") >= 2000, "spans")
        yield jobs
        self._nursery.clear()

    def turns(self, names, order, rounds, ranks=1, batches=1, rest_s=0.0):
        """`rest_s` lets a job's agent finish with one turn's ops before the next job is measured."""
        found = {name: [] for name in names}
        for _ in range(batches):
            with self.jobs(names, ranks) as jobs:
                for job in jobs.values():
                    job.ask(*order)
                for _ in range(max(1, rounds // batches)):
                    for name in random.sample(names, len(names)):
                        found[name].append(jobs[name].ask(*order))
                        time.sleep(rest_s)
        return found


def percent_added(ratios):
    """Their trimmed geometric mean. A plain mean of noisy ratios would be too high by their variance."""
    cut = len(ratios) // 20
    return 100 * (statistics.geometric_mean(sorted(ratios)[cut : len(ratios) - cut]) - 1)


def variants_but(*names):
    return [name for name in VARIANTS if name not in names]


def steps(bench, rounds, batch_size=4, names=None):
    names = names or variants_but("empty kernel")
    for kind in ("ddp", "fsdp2"):
        found = bench.turns(names, ("train", kind, batch_size), 4 * rounds, ranks=2, batches=BATCHES)
        base = found.pop("none")
        print(f"{kind}, {statistics.median(base) * 1e3:.0f} ms a step; added to it:")
        for name, values in found.items():
            ratios = [value / plain for value, plain in zip(values, base, strict=True)]
            print(f"  {name:18} {shown(ratios, '%', 2, percent_added)}", flush=True)


def long_steps(bench, rounds):
    """The same ops, with six times the work between them."""
    steps(bench, rounds, 24, ("none", "fr-otel"))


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
    "steps": steps,
    "long": long_steps,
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
    with (
        tempfile.TemporaryDirectory() as folder,
        nursery_in(folder) as nursery,
        contextlib.closing(Receiver()) as receiver,
    ):
        receiver.answer = lambda _: 200
        for part in args.only:
            PARTS[part](Bench(nursery, receiver.env), args.rounds)


if __name__ == "__main__":
    main()
