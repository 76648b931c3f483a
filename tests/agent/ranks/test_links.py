"""What a node reads of its links: real sockets in namespaces, and a folder in place of sysfs."""

import json
import sys

import pytest

from fr_otel.agent.ranks.routes import Routes
from fr_otel.host.connections import Connection, Sockets
from fr_otel.host.infiniband import port_counts
from fr_otel.model.network import PortCounts, Route
from tests.harness.recordings import revived
from tests.harness.sim.draw import ABORT_S, Case
from tests.harness.sim.host import Host
from tests.harness.sim.program import Layout
from tests.harness.waiting import wait_until

SERVER = """
import socket, sys
both = socket.create_server(("", 40000), family=socket.AF_INET6, dualstack_ipv6=True)
both.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
full = socket.create_server(("10.2.0.2", 40001), backlog=0)
print()
held = both.accept()
sys.stdin.read()
"""
CLIENT = """
import socket, sys
unread = socket.create_connection(("10.2.0.2", 40000))
unread.setblocking(False)
unread.send(bytes(1 << 20))
waiting = socket.create_connection(("10.2.0.2", 40001))
print()
sys.stdin.read()
"""
READ = """
import json, sys
from fr_otel.agent.recording import plain
from fr_otel.host.connections import sockets_of
print(json.dumps(plain(sockets_of((int(sys.argv[1]),)))))
"""


@pytest.mark.extended
def test_a_peer_that_does_not_read_answers_until_its_link_dies(network):
    hosts = network(2)
    processes = hosts.start_on(1, SERVER), hosts.start_on(0, CLIENT)

    def read(host):
        return revived(json.loads(hosts.on_host(host, sys.executable, "-c", READ, processes[1 - host].pid)))

    def unread():
        return next(one for one in read(0).connections.values() if one.peer == "10.2.0.2:40000")

    wait_until(lambda: "backoff:3" in hosts.on_host(0, "ss", "-tni"), "three probes of the closed window")
    assert unread().tries <= 1 and unread().answered_s is None and unread().busy_s < 1
    at_the_server = read(1)
    assert at_the_server.interfaces["10.2.0.2"] == "data0" and "data0" not in at_the_server.down
    # The address of a connection that an IPv6 socket has accepted is given as IPv4.
    assert {(one.local_ip, one.peer_ip, one.is_full) for one in at_the_server.connections.values()} == {
        ("::", "::", False),
        ("10.2.0.2", "10.2.0.1", False),
        ("10.2.0.2", "0.0.0.0", True),
    }
    (routes := Routes(None)).see(at_the_server, 0.0)
    assert routes.addresses == ()
    hosts.isolate(1)
    wait_until(lambda: unread().tries >= 3, "probes that go unanswered", 120)


def connection(peer, port=40000, sent=100, **fields):
    return Connection(f"{peer}:{port}", port, sent, 0, "10.2.0.1", 50000, **fields)


def silent(*readings):
    """Each reading is a list of connections, and they are ten seconds apart."""
    routes = Routes(29500)
    for number, reading in enumerate(readings):
        routes.see(
            Sockets({str(n): one for n, one in enumerate(reading)}, {"10.2.0.1": "eth0"}), 10.0 * number
        )
    return [route for route in routes.in_a_wait(0.0) if route.tries]


def test_silence_counts_from_the_last_answer_on_any_connection_to_that_peer():
    stuck, other = connection("10.2.0.2", tries=4, trying_s=4.0), connection("10.2.0.2", 40001)
    assert silent([stuck], [stuck._replace(tries=6)]) == [Route("10.2.0.1", "10.2.0.2", 40000, 5, -4.0)]
    assert silent([stuck, other], [stuck, other._replace(sent_bytes=200, answered_s=1.0)])[0].at == 9.0
    assert silent([stuck], [stuck._replace(sent_bytes=200, tries=3, trying_s=2.0)])[0].at == 8.0
    assert silent([stuck], [stuck._replace(sent_bytes=200, tries=0)]) == []


def test_the_store_and_this_host_are_left_out_and_a_report_has_few_routes():
    assert silent([connection("10.2.0.2", 29500, tries=6), connection("10.2.0.1", tries=6)]) == []
    assert len(silent([connection(f"10.3.{n // 256}.{n % 256}", tries=6) for n in range(2048)])) == 8


def test_the_counters_of_a_port_are_added_up_by_kind(tmp_path):
    files = {
        "mlx5_0/ports/1/state": "4: ACTIVE",
        "mlx5_0/ports/1/hw_counters/local_ack_timeout_err": "7",
        "mlx5_0/ports/1/hw_counters/packet_seq_err": "2",
        "mlx5_0/ports/1/counters/symbol_error": "N/A (no PMA)",
        "mlx5_0/ports/1/counters/port_rcv_errors": "40",
        "mlx5_1/ports/1/state": "1: DOWN",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert port_counts(tmp_path) == (PortCounts("mlx5_0:1", 9, 40),)


@pytest.mark.parametrize(("rises", "culprits"), [("in the stall", (1,)), ("long before", ())])
def test_only_what_the_ports_count_in_the_stall_is_joined(tmp_path, monkeypatch, rises, culprits):
    case = Case("is_cut_off", Layout(dp=3), "nccl", ("rests",), step=100, per_node=1)

    def counts(host):
        stalled_s = host._clock.now - host._trace.last_change_at
        risen = int(max(0, stalled_s) if rises == "in the stall" else min(host._clock.now, 4))
        is_faulty = any(hook.own.rank == 1 for hook in host._hooks.values())
        return (PortCounts("mlx5_0:1", 1000 + risen, 50 + risen * is_faulty),)

    monkeypatch.setattr(Host, "port_counts", counts)
    live = case.live(tmp_path)
    told = live.run(live.trace.last_change_at + 13).told[0].verdict
    assert (told.culprits, told.cause.name, told.proof) == (culprits, "link" if culprits else "unknown", None)


def test_a_link_that_comes_back_calls_off_the_abort(tmp_path):
    case = Case("link_flaps", Layout(dp=3), per_node=1, outage_s=ABORT_S + 1)
    live = case.live(tmp_path).run(ABORT_S + 12)
    assert [told.word for told in live.told] == ["STALL", "ABORT", "CLEARED"], live.log()
    assert live.killed_at is None and "are not ended now" in live.log()
