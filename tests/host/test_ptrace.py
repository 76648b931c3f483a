"""A rank lets its agent read it. Only a kernel with Yama at scope 1 shows that this has an effect."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fr_otel import wire
from fr_otel.agent import server
from fr_otel.host.processes import forbids_ptrace

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
# The first fork leaves a process that is no descendant of the test's, as a rank is none of its agent's.
RANK = """
import os
from fr_otel.hook import ptracer
if os.fork():
    os._exit(0)
print(os.getpid())
ptracer.allow(int(input()))
if worker := os.fork():
    os.waitpid(worker, 0)
else:
    print(os.getpid())
    os.read(0, 1)
"""


@pytest.mark.parametrize("forbidden", [True, False])
def test_a_rank_is_asked_once_after_its_first_op_and_only_if_it_cannot_be_read(monkeypatch, forbidden):
    monkeypatch.setattr(server, "forbids_ptrace", lambda _: forbidden)
    agents_end, hooks_end = socket.socketpair()
    with agents_end, hooks_end:
        connection, history = server.Connection(agents_end, SimpleNamespace(pid=1234)), []
        connection.tracker = SimpleNamespace(op_log=SimpleNamespace(history=history))
        connection.ask_for_ptrace()
        connection.send({"type": "refresh"})
        history.append("an op")
        connection.ask_for_ptrace()
        connection.ask_for_ptrace()
        messages = [message for message, _ in wire.Decoder().feed(hooks_end.recv(4096))]
    assert messages == [{"type": "refresh"}] + [{"type": "ptracer", "pid": os.getpid()}] * forbidden


def test_a_rank_that_has_named_its_agent_can_be_read_and_so_can_its_later_workers():
    restricted = os.geteuid() != 0 and SCOPE.exists() and SCOPE.read_text() == "1\n"
    with subprocess.Popen([sys.executable, "-uc", RANK], stdin=-1, stdout=-1, text=True, bufsize=1) as parent:
        rank = int(parent.stdout.readline())
        parent.wait()
        assert forbids_ptrace(rank) == restricted
        print(os.getpid(), file=parent.stdin)
        worker = int(parent.stdout.readline())
        assert not forbids_ptrace(rank) and not forbids_ptrace(worker)
