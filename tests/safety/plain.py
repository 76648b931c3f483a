"""Jobs of plain processes that write to a real pipe, and the comparison with a run without us."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.harness.jobs import Job, clean_environ
from tests.harness.waiting import free_port

PROGRAMS = Path(__file__).parent / "programs"
# The promise is 3 s, which benchmarks/exits.py measures. A loaded machine gets this much, which is still less
# than any timeout that a rank or the agent could be waiting for.
GENEROUS_EXIT_S = 9.0


class PlainJob(Job):
    """Its one launcher is the `cat` that reads the pipe, so `wait` returns when nobody holds that."""

    def exits(self):
        """Each rank's exit code and the monotonic time of its end."""
        paths = [self.folder / f"exit-{rank}" for rank in range(self.ranks)]
        self.until(lambda: all(path.exists() for path in paths), "the ranks' ends")
        self.wait()
        return [json.loads(path.read_text()) for path in paths]

    @property
    def exit_codes(self):
        return [code for code, _ in self.exits()]

    @property
    def leaving_s(self):
        """From the last rank's last line of code until its process had gone."""
        last = max(at for _, at in self.exits())
        return last - max(map(float, re.findall(r"leaves at ([\d.]+)", self.output)))

    def sockets(self):
        return [path.name for path in self.tmp.rglob("*") if path.is_socket()]

    def metric(self, name, **labels):
        """0 while no agent answers."""
        try:
            return self.metrics().total(name, **labels)
        except OSError:
            return 0

    def is_gone(self):
        """An agent that has been scraped stays for one more scrape."""

        def gone():
            if self.scraped:
                self.metric("fr_world_size")
            return not self.processes()

        self.until(gone, "the agent's end")

    def finish(self):
        self.tell("release")
        self.tell("finish")
        self.exits()
        return self


class Nursery:
    def __init__(self, folder, env=None):
        self._folder = Path(folder)
        self._env = env or {}
        self._count = 0
        self._jobs = []
        self._process = subprocess.Popen(
            [sys.executable, PROGRAMS / "nursery.py"],
            stdin=subprocess.PIPE,
            env={**clean_environ(), "OMP_NUM_THREADS": "1", **(env or {})},
        )

    def prepare(self, env=None):
        self._count += 1
        self._jobs.append(PlainJob(self._folder / f"job{self._count}", {**self._env, **(env or {})}))
        return self._jobs[-1]

    def start(self, habit="ordinary", env=None, *, job=None, script=None, ranks=2, nodes=1, node_env=None):
        """`node_env` has more variables for some nodes, by their number."""
        job = job or self.prepare(env)
        os.mkfifo(job.folder / "pipe")
        job.run(["cat", "pipe"])
        job.ranks, job.nodes, local = ranks, nodes, ranks // nodes
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
        envs = []
        for rank in range(ranks):
            node, place = divmod(rank, local)
            own = {"RANK": rank, "LOCAL_RANK": place, "LOCAL_WORLD_SIZE": local, "GROUP_RANK": node}
            merged = {**job.env, **shared, **own, **(node_env or {}).get(node, {})}
            envs.append({name: str(value) for name, value in merged.items()})
        order = {
            "folder": str(job.folder),
            "argv": [str(script or PROGRAMS / "host.py"), habit],
            "envs": envs,
        }
        self._process.stdin.write(json.dumps(order).encode() + b"\n")
        self._process.stdin.flush()
        return job

    def clear(self):
        while self._jobs:
            self._jobs.pop().close()

    def close(self):
        self.clear()
        self._process.stdin.close()
        self._process.wait()


def nursery_in(folder, env=None):
    return contextlib.closing(Nursery(folder, env))


def losses_of(job):
    return sorted(re.findall(r"rank \d+ losses [-+\w. ]+", job.output))


def assert_unharmed(job, without_us):
    """The promise that holds under every fault."""
    assert job.exit_codes == without_us.exit_codes, job.output
    assert losses_of(job) == losses_of(without_us), job.output
    assert len(losses_of(job)) == job.ranks, job.output
    assert job.leaving_s < without_us.leaving_s + GENEROUS_EXIT_S
    assert "failed, " not in job.output, job.output
    job.is_gone()
