"""Many nodes' real code for exchange on a board, fed by a simulated job. A real TCPStore serves them."""

import errno
import subprocess
import sys
from dataclasses import replace

from fr_otel.agent.cluster.exchange import Exchange
from fr_otel.agent.cluster.publisher import Update
from fr_otel.agent.cluster.store_link import StoreLink
from fr_otel.agent.cluster.tcp_store import TcpStore
from fr_otel.agent.outside import REAL, Outside
from fr_otel.model.record import Stage, Status
from fr_otel.runfolder.layout import NodeReport

PER_NODE = 8
_SERVER = """
import socket, sys, torch.distributed as dist
# On a socket of its own choice it asks DNS for the name of each client, which can take seconds.
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()
"""


class MemoryStore(dict):
    """Stands in for the job's TCPStore. `state` is "up", "silent" (stopped, or its host is gone) or "closed".

    Give `connect` where the agent asks for a TcpStore. `sleep` moves the clock while a call waits in vain.
    """

    def __init__(self, sleep=lambda seconds: None):
        self.state, self.sleep = "up", sleep

    def connect(self, host, port, timeout_s, is_on_this_host=False):
        if self.state == "closed":
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        return MemoryConnection(self, timeout_s, is_on_this_host)


class MemoryConnection:
    def __init__(self, store, timeout_s, is_on_this_host):
        self.store, self.timeout_s, self.is_on_this_host = store, timeout_s, is_on_this_host
        self.timed_out = False

    def _values(self):
        if self.store.state == "silent":
            self.store.sleep(0.0 if self.timed_out else self.timeout_s)
            self.timed_out = True
            raise TimeoutError("timed out")
        if self.store.state == "closed":
            raise ConnectionResetError("it closed the connection")
        return self.store

    def get(self, keys):
        return list(map(self._values().get, keys))

    def set(self, key, value):
        self._values()[key] = value

    def first(self, key, value):
        return self._values().setdefault(key, value)

    def append(self, key, value):
        self.set(key, self._values().get(key, b"") + value)

    def delete(self, keys):
        for key in keys:
            self._values().pop(key, None)

    def is_silent(self):
        self.timed_out &= self.store.state == "silent"
        return self.timed_out

    def close(self):
        pass


class Clock:
    now = 1000.0


class FakeOutside(Outside):
    """One node's, with a clock that the test moves and a store in memory."""

    def __init__(self, clock, store, has_store):
        self.clock, self.store, self.has_store = clock, store, has_store

    def now(self):
        return self.clock.now

    def now_ns(self):
        return int(self.clock.now * 1e9)

    def call(self, function, *args):
        return self.store.connect(*args, self.has_store) if function is TcpStore else function(*args)


def store_process():
    """A process that serves a store until its input closes, and the store's port."""
    process = subprocess.Popen([sys.executable, "-c", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return process, int(process.stdout.readline())


class Node:
    """Without a port it has only the folder."""

    def __init__(self, number, folder, port=None, outside=REAL, size=PER_NODE):
        self.name, self.folder, self.garbage = f"node-{number}", folder, []
        self.outside = outside
        self.ranks = slice(number * size, (number + 1) * size)
        self.link = port and StoreLink(f"tcp://127.0.0.1:{port}", 30.0, outside)
        self.exchange = Exchange(self.ranks.start, self.link, lambda: self.garbage.append(1), outside)

    def turn(self, whole, last=False):
        """Returns its verdict on the whole job, if it leads."""
        return self.turn_with(whole, whole.ranks[self.ranks], last)

    def turn_with(self, whole, ranks, last=False):
        job = replace(whole, ranks=tuple(ranks), partial=True)
        report = NodeReport(self.name, self.name, job, self.outside.now_ns(), finished=last)
        self.exchange.turn(Update(report, {}, last=last), None, False, self.folder)
        view = self.exchange.view
        return view.merged.verdict if view and view.leading and not view.merged.awaited else None


def with_marks(job):
    """As a job on GPUs is seen by default: each GPU is in its first open op, and the rest are queued."""

    def marked(rank):
        records, stage = [], Stage.STARTED
        for record in rank.records:
            is_open = record.status is Status.OPEN
            records.append(record._replace(stage=stage) if is_open else record)
            stage = Stage.QUEUED if is_open else stage
        return replace(rank, records=tuple(records), idle_s=rank.quiet_s)

    return replace(job, ranks=tuple(map(marked, job.ranks)))
