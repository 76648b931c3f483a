"""How soon a dead link is told, and what is named, when it dies at any moment of a real gloo job.

python -m benchmarks.links [--runs 1] [--threshold 30]

Four hosts in network namespaces train, with one network for the store and another for the ops. The figure
runs from the threshold, counted from the fault, until the message is in the job's log.
"""

import argparse
import contextlib
import re
import tempfile
import time

from tests.harness.jobs import JOBS, launcher
from tests.harness.namespaces import Network

TRAINS = """
    dist.init_process_group("gloo")
    data = torch.zeros(1_000_000)
    for step in range(10**6):
        time.sleep(0.02)
        dist.all_reduce(data)
        step == 100 and show("warm")
"""
# The hosts on the two sides of each fault, and what the message should say.
FAULTS = {
    "dead host": ([2], [0, 1, 3], r"culprit +rank 2 "),
    "dead pair": ([1], [2], r"suspects +ranks 1,2\n"),
    "partition": ([0, 1], [2, 3], r"split, with node-0, node-1 \(ranks 0,1\) on one side"),
}


def run(launch, threshold_s, senders, receivers):
    """Returns the first message after the fault, and how long after the threshold it came."""
    with contextlib.closing(Network(4)) as hosts, contextlib.closing(launch.prepare()) as job:
        job.env["FR_OTEL_STALL_SECONDS"] = str(threshold_s)
        hosts.torchrun(job, [JOBS / "script.py", TRAINS]).wait_for("warm")
        hosts.drop(senders, receivers)
        cut_at, before = time.monotonic(), len(job.output)
        told = job.until(lambda: re.search(r"(?s)STALL.*?summary.*?\]", job.output[before:]), "the message")
        return told[0], time.monotonic() - cut_at - threshold_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--threshold", type=float, default=30)
    options, wrong = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder, launcher(folder) as launch:
        for name, (senders, receivers, expected) in [*FAULTS.items()] * options.runs:
            message, late_s = run(launch, options.threshold, senders, receivers)
            is_right = re.search(expected, message) and "proof=link_dead" in message
            print(
                f"{name}: told {late_s:.1f} s after the threshold, {'rightly' if is_right else message}",
                flush=True,
            )
            wrong += not is_right
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
