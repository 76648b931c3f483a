"""How exact gloo's spans are: one of four ranks comes 300 ms late to each step.

python -m benchmarks.durations

A span's error is how far its length is from the time between its start and the late rank's.
"""

import contextlib
import statistics
import tempfile

from tests.harness.jobs import launcher
from tests.harness.otlp import Receiver

WORKLOADS = ("plain", "ddp", "fsdp2", "tp_dp", "pipeline", "moe", "overlapped", "compiled")
LATE = 3


def measure(workload):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Receiver()) as receiver:
        with launcher(folder) as launch:
            launch(workload, fault="late", culprit=LATE, steps=25, env=receiver.env).succeeds()
        for spans in receiver.traces().values():
            for late in (span for span in spans if span.rank == LATE):
                for span in (span for span in spans if span.parent_id):
                    if (lateness_s := (late.start_ns - span.start_ns) / 1e9) > 0.15:
                        yield span.seconds, abs(span.seconds - lateness_s), late.seconds


def main():
    print("medians, ms   others' spans   their error   the late rank's")
    for workload in WORKLOADS:
        medians = (1e3 * statistics.median(column) for column in zip(*measure(workload), strict=True))
        print(f"{workload:12}", *(f"{value:14.1f}" for value in medians), flush=True)


if __name__ == "__main__":
    main()
