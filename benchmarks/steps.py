"""What each design adds to the steps of real DDP and FSDP2 jobs, with a core to spare.

python -m benchmarks.steps [--designs fr-otel obvious] [--batch-sizes 4 96] [--rounds 3]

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

KINDS = ("ddp", "fsdp2")
# A process can be lucky in its memory for life, so an interval is over pairs of jobs, and not over steps.
PAIRS, STUDENT_T = 8, 2.365
SAMPLES_A_TURN = 48


def spent(answers):
    """Seconds by the clock, and of CPU, over a job's ranks."""
    began, ended, cpu_s = zip(*answers, strict=True)
    return max(ended) - min(began), sum(cpu_s)


def compare(jobs, design, order, rounds):
    """The ratio of the step times, from its parts and by the clock; and the seconds of a plain turn."""
    together, wall, alone = (dict.fromkeys(jobs, 0.0) for _ in range(3))
    for number in range(-1, rounds):
        names = random.sample(list(jobs), len(jobs))
        for name in names:
            jobs[name].tell(*order)
        turn = {name: spent(jobs[name].answers()) for name in names}
        # The first turn builds the model, and grows the heap.
        for name in names if number >= 0 else ():
            together[name] += turn[name][1]
            jobs[name].tell(*order)
            wall_s, cpu_s = spent(jobs[name].answers())
            wall[name] += wall_s
            alone[name] += cpu_s
    cpu, clock, cpu_alone = (found[design] / found["none"] for found in (together, wall, alone))
    return cpu * clock / cpu_alone, clock, wall["none"] / rounds


def added(ratios):
    """Their geometric mean and its 95% interval, in percent."""
    logs = [math.log(ratio) for ratio in ratios]
    middle, half = statistics.mean(logs), STUDENT_T * statistics.stdev(logs) / math.sqrt(PAIRS)
    return "{:.2f}% ({:.2f} to {:.2f})".format(*(100 * math.expm1(middle + x) for x in (0, -half, half)))


def measure(bench, design, batch_sizes, rounds):
    found = defaultdict(list)
    for _ in range(PAIRS):
        with bench.jobs(["none", design], ranks=2) as jobs:
            for kind in KINDS:
                for size in batch_sizes:
                    steps = max(1, SAMPLES_A_TURN // (size + 4))
                    parts, clock, turn_s = compare(jobs, design, ("train", kind, size, steps), rounds)
                    found[kind, size].append((parts, clock, turn_s / steps))
    for (kind, size), rows in found.items():
        parts, clock, step_s = zip(*rows, strict=True)
        print(
            f"{design}, {kind}, batch {size}, {statistics.median(step_s) * 1e3:.0f} ms a step: "
            f"adds {added(parts)}; by the clock {added(clock)}",
            flush=True,
        )


def main():
    designs = variants_but("none", "empty kernel")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--designs", nargs="+", choices=designs, default=designs)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[4, 96])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with opened_bench() as bench:
        for design in args.designs:
            measure(bench, design, args.batch_sizes, args.rounds)


if __name__ == "__main__":
    main()
