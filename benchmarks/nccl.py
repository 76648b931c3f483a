"""What fr-otel costs a rank of an NCCL job, beside no exporter.

make bench-nccl    on the stand-in, where only the host's side is real
make bench-gpu     on GPUs; it adds what marks do to the time of a step and to overlap

The jobs that are compared are all alive and take short turns in shuffled order. A second job without an
exporter shows the noise. Intervals are 95% bootstrap ones.
"""

import argparse
import os

from benchmarks.designs import opened_bench
from benchmarks.measures import shown
from tests.gpu import standin

NAMES = ["none", "none again", "fr-otel", "fr-otel, no marks"]


def compare(what, found, unit):
    """Each job's turns against those of the job without an exporter."""
    base = found.pop("none")
    print(f"{what}, none: {shown(base, unit, 2)}")
    for name, values in found.items():
        pairs = list(zip(values, base, strict=True))
        if unit == " µs":
            added = shown([value - plain for value, plain in pairs], unit)
            added += f", {shown([value / plain for value, plain in pairs], ' times', 2)}"
        else:
            added = shown([100 * (value / plain - 1) for value, plain in pairs], "%", 2)
        print(f"  added by {name}: {added}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=60)
    rounds = parser.parse_args().rounds
    with opened_bench() as bench:
        found = bench.turns(NAMES, ("ops", 500), rounds, batches=2, rest_s=0.2)
        compare("the training thread's CPU for each op", found, " µs")
        found = bench.turns(NAMES, ("steps_of_50_ops", 5), rounds, batches=2)
        compare("a step of 100 ms of the host's work, with 50 ops", found, " ms")
        for name, values in bench.turns(["none", "fr-otel"], ("spin", 2), rounds // 3).items():
            print(f"longest pause in 2 s, {name}: {shown(values, ' ms')}, {max(values):.1f} at worst")
        if standin.is_loaded():
            return
        for connections in ("8", "1"):
            os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = connections
            found = bench.turns(NAMES, ("overlapped_steps", 10), rounds, ranks=2, batches=2)
            compare(f"a step that overlaps ops with compute, on {connections} connections", found, " ms")


if __name__ == "__main__":
    main()
