"""What each design adds to the steps of real DDP and FSDP2 jobs, with a core to spare.

python -m benchmarks.steps [--designs fr-otel obvious] [--batch-size 4] [--pairs 10]

A shared host's speed swings by a tenth from one step to the next, so the clock alone cannot show 1%. But a
step's time is its CPU time over the share of the training core that it gets, and each can be compared finely:
CPU time while both jobs run at once on that core and meet the same swings, the share while each runs alone.
The plain ratio by the clock is printed too, and on GPUs it is the one to read.
"""

import argparse
import math
import random
import statistics
from collections import defaultdict

from benchmarks.designs import opened_bench, variants_but
from benchmarks.measures import student_t

KINDS = ("ddp", "fsdp2")
ROUNDS = 2
SAMPLES_A_TURN = 48


def spent(answers):
    """Seconds by the clock, and of CPU, over a job's ranks."""
    began, ended, cpu_s = zip(*answers, strict=True)
    return max(ended) - min(began), sum(cpu_s)


def at_once(jobs, *order):
    names = random.sample(list(jobs), len(jobs))
    for name in names:
        jobs[name].tell(*order)
    return {name: spent(jobs[name].answers()) for name in names}


def compare(jobs, design, kind, batch_size):
    """The ratio of the step times, from its parts and by the clock; and the seconds of a plain step."""
    order, steps = ("train", kind, batch_size), max(1, SAMPLES_A_TURN // (batch_size + 4))
    together, wall, alone = (dict.fromkeys(jobs, 0.0) for _ in range(3))
    # The first turn builds the model, and grows the heap.
    at_once(jobs, *order, steps)
    for _ in range(ROUNDS):
        # This is the noisier part, so it gets more of the steps.
        for name, (_, cpu_s) in at_once(jobs, *order, 3 * steps).items():
            together[name] += cpu_s
            wall_s, cpu_s = at_once({name: jobs[name]}, *order, steps)[name]
            wall[name] += wall_s
            alone[name] += cpu_s
    cpu, clock, cpu_alone = (found[design] / found["none"] for found in (together, wall, alone))
    return cpu * clock / cpu_alone, clock, wall["none"] / ROUNDS / steps


def added(ratios):
    """Their geometric mean and its 95% interval, in percent."""
    logs = [math.log(ratio) for ratio in ratios]
    middle, half = statistics.mean(logs), student_t(len(logs) - 1) * statistics.stdev(logs) / len(logs) ** 0.5
    return "{:.2f}% ({:.2f} to {:.2f})".format(*(100 * math.expm1(middle + x) for x in (0, -half, half)))


def measure(bench, design, batch_size, pairs):
    """A process can be lucky in its memory for life, so an interval is over pairs of jobs, and not steps."""
    found = defaultdict(list)
    for _ in range(pairs):
        with bench.jobs(["none", design], ranks=2) as jobs:
            for kind in KINDS:
                found[kind].append(compare(jobs, design, kind, batch_size))
    for kind, rows in found.items():
        parts, clock, step_s = zip(*rows, strict=True)
        print(
            f"{design}, {kind}, batch {batch_size}, {statistics.median(step_s) * 1e3:.0f} ms a step: "
            f"adds {added(parts)}; by the clock {added(clock)}",
            flush=True,
        )


def main():
    designs = variants_but("none", "empty kernel")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--designs", nargs="+", choices=designs, default=designs)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=10)
    args = parser.parse_args()
    if args.pairs < 8:
        parser.error("--pairs: the interval needs at least 8")
    with opened_bench() as bench:
        for design in args.designs:
            measure(bench, design, args.batch_size, args.pairs)


if __name__ == "__main__":
    main()
