"""The RAS client, against a server in the test's own process."""

import contextlib
import json
import os
import socket
import socketserver
import subprocess
import sys
import threading

import pytest

from fr_otel.host import ras
from fr_otel.model.health import HealthSignal

ME = os.getpid()


def present(rank, host, pid, error=0):
    status = {"init_state": 0, "async_error": error, "abort_flag": False}
    counts = {"Broadcast": 1, "AllReduce": 6}
    return {"rank": rank, "host": host, "pid": pid, "status": status, "collective_counts": counts}


def missing(rank, host, pid, unresponsive=True):
    status = {"unresponsive": unresponsive, "considered_dead": False}
    return {"rank": rank, "host": host, "pid": pid, "nvml_dev": 0, "status": status}


def report(*communicators):
    listed = [
        {
            "size": len(members),
            "ranks": [one for one in members if "collective_counts" in one],
            "missing_ranks": [one for one in members if "collective_counts" not in one],
        }
        for members in communicators
    ]
    return json.dumps({"nccl_version": "2.30.7", "communicators": listed}, indent=2).encode()


OURS = report(
    [present(0, "10.0.0.2", 71, error=6), missing(1, "10.0.0.2", 72)],
    [
        present(0, "10.0.0.1", ME),
        present(1, "10.0.0.1", 9, error=7),
        present(2, "10.0.0.2", 71),
        missing(3, "10.0.0.2", 72),
    ],
)
SILENCE = None


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.connections += 1
        answer = self.server.answers.pop(0) if len(self.server.answers) > 1 else self.server.answers[0]
        with contextlib.suppress(OSError):
            for line in self.rfile:
                if answer is SILENCE:
                    continue
                if line == b"STATUS\n":
                    self.wfile.write(answer)
                    return
                known = line.startswith(self.server.commands)
                self.wfile.write(b"OK\n" if known else b"ERROR: Unknown command " + line)


@pytest.fixture
def server(monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.server_bind()
        server.server_activate()
        server.connections, server.answers, server.commands = 0, [OURS], (b"SET FORMAT json", b"TIMEOUT ")
        monkeypatch.setenv("NCCL_RAS_ADDR", f"localhost:{server.server_address[1]}")
        monkeypatch.setattr(ras, "_GREETING_S", 60)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_silent_and_failed_processes_are_named_by_their_global_ranks(server):
    assert ras.ras_signals([ME], world_size=4) == (
        HealthSignal("ras", "NCCL reports a remote or network error in pid 71 on 10.0.0.2", ranks=(2,)),
        HealthSignal("ras", "NCCL reports no answer from pid 72 on 10.0.0.2", ranks=(3,)),
    )


def test_a_smaller_communicators_ranks_do_not_pass_for_global_ones():
    assert [signal.ranks for signal in ras.parse_report(OURS).signals(world_size=8)] == [(), ()]


def test_a_rank_that_has_left_a_communicator_is_no_signal():
    left = report([present(0, "10.0.0.1", ME), missing(1, "10.0.0.1", 9, unresponsive=False)])
    assert list(ras.parse_report(left).signals(2)) == []


def test_no_connection_is_made_for_processes_that_do_not_run_ras(server):
    assert ras.ask_ras([os.getppid()], 60) is None
    assert ras.ask_ras([], 60) is None
    assert server.connections == 0


def test_no_connection_is_made_while_another_job_shares_the_port(server):
    assert ras.ask_ras([ME], 60).communicators[1].members[0] == ras.Member(0, "10.0.0.1", ME, launched=7)
    code = f"import socket; s = socket.create_server({server.server_address}, reuse_port=True); input('\\n')"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=-1, stdout=-1) as other:
        assert other.stdout.readline()
        assert ras.ask_ras([ME], 60) is None
        other.stdin.write(b"\n")
    assert server.connections == 1


def test_a_process_that_never_answers_is_given_up(server):
    server.answers = [SILENCE]
    assert ras.ask_ras([ME], 0.1) is None


def test_an_nccl_without_json_gives_nothing(server):
    server.commands = (b"TIMEOUT ",)
    assert ras.ask_ras([ME], 60) is None
    assert server.connections == 1


def test_the_comma_that_one_release_leaves_out_is_supplied():
    broken = OURS.replace(b'"nvml_dev": 0,', b'"nvml_dev": 0')
    assert broken != OURS and ras.parse_report(broken) == ras.parse_report(OURS)


@pytest.mark.parametrize(
    "answer",
    [b"", b"\xff", OURS[:200], b"[]", b'{"communicators": [{"size": 1, "ranks": [3]}]}', b"[" * 9999],
    ids=range(6),
)
def test_a_garbled_answer_gives_nothing(server, answer):
    server.answers = [answer]
    assert ras.ask_ras([ME], 60) is None
    assert server.connections == 1
