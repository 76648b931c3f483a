"""Simulated jobs for the views to show, and the command line as a user runs it."""

import subprocess
import sys
from dataclasses import replace

from fr_otel.model.network import PROVING_TRIES, Address, Network, Route
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import GroupView, Job, Sharing, WaitCounter, World
from tests.diagnosis.live import BLOCKED, LOADING, idle, op
from tests.harness.jobs import clean_environ
from tests.harness.sim import paces
from tests.harness.sim.program import Layout
from tests.harness.sim.snapshots import Simulated
from tests.harness.sim.training import Fault

COMMAND = [
    sys.executable,
    "-c",
    "import sys; sys.modules['torch'] = None; from fr_otel.commands.cli.main import main; main()",
]
HOSTILE = "</script><img src=x onerror=alert(1)>\"'&\x1b[2J\ud800界"


def fr_otel(*arguments, cwd=None, **env):
    command, env = [*COMMAND, *map(str, arguments)], {**clean_environ(), **env}
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env, check=False)


def stuck(fault="sleep", culprit=3, at=0.5):
    """Tensor x data parallel on 4 ranks. With rank 3 asleep, 0 and 2 wait in one op and 1 in another."""
    return Simulated(Layout(tp=2, dp=2), (Fault(fault, culprit, at),)).job()


def large():
    """1,024 ranks that wait for rank 517."""
    return Simulated(Layout(tp=8, pp=4, dp=32, steps=2), (Fault("sleep", 517),)).job()


def slow():
    """Rank 2 of 4 adds 30% to each step."""
    return paced(paces.Run(extra=paces.adds(0.3, 2)))


def paced(run):
    records = paces.records_of(run)
    job = paces.job_of(run, records)
    return replace(job, ranks=tuple(replace(rank, records=tuple(records[rank.rank])) for rank in job.ranks))


def hostile():
    """A hang in which every text that a user can choose is an attack."""
    job, frame = stuck(), Frame(HOSTILE, f"/job/{HOSTILE}", 1)

    def spoiled(rank):
        records = (
            r._replace(
                group=r.group + HOSTILE,
                called=HOSTILE,
                site=frame,
                error=HOSTILE,
                payload=r.payload._replace(input_dtypes=(HOSTILE,)),
            )
            for r in rank.records
        )
        return replace(
            rank,
            host=HOSTILE,
            stack=(*rank.stack, frame),
            notes=(HOSTILE,),
            counters=(WaitCounter(HOSTILE, 1, 1, 1.0, 1.0, 5.0),),
            groups=tuple(replace(g, key=g.key + HOSTILE, desc=HOSTILE, backend=HOSTILE) for g in rank.groups),
            records=tuple(records),
        )

    return replace(job, run=HOSTILE, attempt=HOSTILE, location=HOSTILE, ranks=tuple(map(spoiled, job.ranks)))


def live(case, folder, at_s):
    """A drawn case as its first node's agent sees it at that time."""
    return case.live(folder).run(at_s).agents[0].job


def dead_links(*pairs):
    """Eight ranks on four hosts are all in one op, and TCP gets no answer between these pairs of hosts."""
    job = Simulated(Layout(dp=8), (Fault("network", 0),)).job()

    def on_its_host(rank):
        host, is_second = divmod(rank.rank, 2)
        peers = [other for pair in pairs if host in pair for other in pair if other != host]
        routes = tuple(Route(f"10.0.0.{host}", f"10.0.0.{peer}", tries=PROVING_TRIES) for peer in peers)
        network = None if is_second else Network((Address(f"10.0.0.{host}", "eth1"),), routes, now=45.0)
        return replace(rank, host=f"node-{host}", node=str(host), network=network)

    return replace(job, ranks=tuple(map(on_its_host, job.ranks)))


def two_worlds(waiting_members):
    """A trainer's rank 0 shares a group with a server's two ranks. These members wait in its sixth op."""

    def member(number, rank):
        waits = number in waiting_members
        records = [op(5, group="w", name="broadcast"), *[op(6, 45.0, "w", "broadcast")] * waits]
        view = GroupView("w", "weights", "gloo", entered=records[-1].seq, shared=Sharing("id", number, 3))
        own = idle(rank, records=tuple(records), stack=BLOCKED if waits else LOADING, groups=(view,))
        return replace(own, pid=7000 + number, idle_s=45.0)

    server = World("llama-ft", "1-server", "serve.py", (member(1, 0), member(2, 1)))
    return Job((member(0, 0),), 1, "llama-ft", "1-trainer", others=(server,))
