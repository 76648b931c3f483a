"""A real agent, scraped and exporting, fed by 8 simulated ranks at 1,000 collectives a second each.

python -m benchmarks.agent [--seconds 65] [--records 10000000]
"""

import argparse
import contextlib
import os
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest import mock

from benchmarks.measures import cpu_s, resident_mb, shown, status, yardstick_ms
from fr_otel.hook.spawn import Spawner
from tests.harness.feed import RING, SimulatedHook, encoded
from tests.harness.jobs import Job
from tests.harness.otlp import Receiver
from tests.harness.waiting import wait_until

RANKS, RATE = 8, 1000
SCRAPE_S = 5


class Load:
    def __init__(self, job, backend):
        self.job, self.dumped = job, 0
        self.hooks = [SimulatedHook(rank, backend=backend) for rank in range(RANKS)]
        with mock.patch.dict(os.environ, job.env, clear=True), _as_a_rank_of(job):
            spawner = Spawner("benchmark", "", None, {})
            self.connections = [spawner() for _ in self.hooks]
        for connection in self.connections:
            connection.setblocking(True)
        self.send(lambda hook: hook.hello() + hook.report())
        job.nodes = 1
        self.pid = job.agent(timeout=60)

    def send(self, frames_of):
        for hook, connection in zip(self.hooks, self.connections, strict=True):
            connection.sendall(encoded(frames_of(hook)))

    def second(self, paced=True):
        """What a hook sends at this rate: news ten times, two reports, and a dump at two thirds of a ring."""
        began = time.monotonic()
        for tick in range(1, 11):
            if paced:
                time.sleep(max(0, began + tick / 10 - time.monotonic()))
            self.send(lambda hook: hook.issue(RATE // 10, 0.1 if paced else 0.001))
            if self.hooks[0].count - self.dumped >= RING * 2 / 3:
                self.dumped = self.hooks[0].count
                self.send(SimulatedHook.dump)
            if tick % 5 == 0:
                self.send(lambda hook, tick=tick: hook.report(whole=tick == 10))

    def lost(self):
        """By our own count, not only by the agent's."""
        self.send(SimulatedHook.dump)
        sent = sum(hook.count for hook in self.hooks)
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.job.metrics().total("fr_collectives_total") == sent, "all records", 20)
        return int(sent - self.job.metrics().total("fr_collectives_total"))


@contextlib.contextmanager
def _as_a_rank_of(job):
    """The agent takes its working folder and stderr from whoever starts it."""
    here, stderr = os.getcwd(), os.dup(2)
    with job.log.open("ab") as log:
        os.chdir(job.folder)
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.chdir(here)
        os.dup2(stderr, 2)
        os.close(stderr)


@contextlib.contextmanager
def load(backend):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Receiver()) as receiver:
        receiver.answer = lambda _: 200
        env = {**receiver.env, "FR_OTEL_STALL_SECONDS": 30}
        with contextlib.closing(Job(Path(folder), env)) as job:
            yield Load(job, backend)


def cost(backend, seconds):
    with load(backend) as running:
        # Until each group is past its first 1,000 ops, which are all traced, and those spans have gone.
        for _ in range(6):
            running.second()
        wait_until(
            lambda: running.job.metrics().total("fr_exported_total", signal="traces") >= 36_000, "spans"
        )
        marks = [(cpu_s(running.pid), time.monotonic(), running.dumped)]
        yardsticks = []
        for _ in range(seconds // SCRAPE_S):
            for _ in range(SCRAPE_S):
                running.second()
                yardsticks.append(yardstick_ms())
            metrics = running.job.metrics()
            marks.append((cpu_s(running.pid), time.monotonic(), running.dumped))
        shares = [100 * (new[0] - old[0]) / (new[2] - old[2]) * RATE for old, new in pairwise(marks)]
        series = Counter(sample.labels.get("rank") for sample in metrics)
        print(
            f"agent, {backend}: CPU {shown(shares, '% of a core', statistic=lambda v: sum(v) / len(v))}; "
            f"peak memory {status(running.pid, 'VmHWM') / 1024:.0f} MB; {running.lost()} records lost; "
            f"{series['0']} series a rank and {series[None]} for the node; "
            f"the feed took {(marks[-1][1] - marks[0][1]) / seconds:.2f} of real time; "
            f"yardstick {shown(yardsticks, ' ms')}",
            flush=True,
        )


def growth(records):
    """As fast as the agent takes them."""
    with load("gloo") as running:
        sizes = []
        for _ in range(10):
            for _ in range(records // 10 // RANKS // RATE):
                running.second(paced=False)
            running.job.metrics()
            sizes.append(f"{resident_mb(running.pid):.0f}")
        print(f"agent, MB after each tenth of {records:,} records: {' '.join(sizes)}; {running.lost()} lost")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    # Long enough for the agent to write the ranks' history once.
    parser.add_argument("--seconds", type=int, default=65)
    parser.add_argument("--records", type=int, default=10_000_000)
    args = parser.parse_args()
    for backend in ("nccl", "gloo") if args.seconds else ():
        cost(backend, args.seconds)
    if args.records:
        growth(args.records)


if __name__ == "__main__":
    main()
