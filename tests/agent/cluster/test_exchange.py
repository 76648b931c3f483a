"""Simulated nodes on a real TCPStore, and on a folder."""

import os
import time
from dataclasses import replace

import pytest

from fr_otel.agent.cluster.tcp_store import TcpStore
from fr_otel.model.snapshot import Limits
from fr_otel.runfolder.peers import aged
from tests.harness.cluster import Cluster, Fault, Layout
from tests.harness.crowd import PER_NODE, Node
from tests.harness.waiting import wait_until

pytestmark = pytest.mark.release
LAYOUT = Layout(PER_NODE, 2, 2)


@pytest.fixture
def store():
    from torch.distributed import TCPStore

    return TCPStore("127.0.0.1", 0, is_master=True)


def hanging(rank=21, age_s=45.0):
    """A function that gives the job as it is by now."""
    job, began = Cluster(LAYOUT, (Fault("sleep", rank),), "nccl").live(age_s, limits=Limits(4.0)), time.time()
    return lambda: replace(job, ranks=tuple(aged(rank, time.time() - began) for rank in job.ranks))


def verdicts(nodes, job):
    return [verdict for node in nodes if (verdict := node.turn(job()))]


def named(nodes, job, kind, culprits):
    def one_speaks():
        return [(v.kind.value, v.culprits) for v in verdicts(nodes, job)] == [(kind, culprits)]

    wait_until(one_speaks, f"one leader to say {kind}")


@pytest.mark.parametrize("libuv", [True, False])
def test_the_client_and_torchs_see_the_same_keys_and_a_missing_one_is_no_error(libuv):
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, use_libuv=libuv)
    client, large = TcpStore("127.0.0.1", store.port, 30), os.urandom(300_000)
    store.set("theirs", "1")
    before = store.num_keys()
    client.set("a", large)
    client.append("b", b"x")
    client.append("b", b"y")
    assert client.get(["a", "b", "theirs", *["none"] * 100]) == [large, b"xy", b"1", *[None] * 100]
    assert store.get("b") == b"xy"
    client.delete(["a", "b", "none"])
    assert store.num_keys() == before
    client.close()


@pytest.mark.parametrize("board", ["store", "folder"])
def test_the_first_node_leads_and_another_takes_over_when_it_dies(board, store, tmp_path):
    nodes = [Node(number, tmp_path, store.port if board == "store" else None) for number in range(4)]
    job = hanging()
    named(nodes[::-1], job, "absent", (21,))
    assert [node.exchange.view.leading for node in nodes] == [True, False, False, False]
    wait_until(
        lambda: verdicts(nodes, job) and getattr(nodes[3].exchange.view.leader_state.verdict, "culprits", ()),
        "the leader state",
    )

    def lost_and_named():
        return [(v.missing, v.culprits) for v in verdicts(nodes[1:], job)] == [(tuple(range(8)), (21,))]

    wait_until(lost_and_named, "another leader")


def test_a_hang_is_reported_once_and_its_waits_still_pass_the_threshold(store, tmp_path):
    nodes, job = [Node(number, tmp_path, store.port) for number in range(4)], hanging(age_s=2.0)
    wait_until(lambda: verdicts(nodes, job), "a leader")
    sent = store.get("fr_otel/1-abc/report-16")
    named(nodes, job, "absent", (21,))
    assert store.get("fr_otel/1-abc/report-16") == sent and len(store.get("fr_otel/1-abc/beat-16")) < 200


def test_an_old_report_never_makes_its_ranks_look_absent(store, tmp_path):
    nodes = [Node(number, tmp_path, store.port) for number in range(4)]
    calm = Cluster(LAYOUT, budget=3).live(0.1, limits=Limits(4.0))
    named(nodes, lambda: calm, "healthy", ())
    job, blamed = hanging(), set()

    def node_3_is_lost():
        found = verdicts(nodes[:3], job)
        blamed.update(rank for verdict in found for rank in verdict.culprits)
        return found and found[0].missing == tuple(range(24, 32))

    wait_until(node_3_is_lost, "the silent node to be given up")
    assert blamed == {21}


def test_no_node_is_taken_for_the_stores_until_those_before_it_are_seen(store, tmp_path):
    nodes = [Node(number, tmp_path, store.port) for number in range(4)]
    calm = Cluster(LAYOUT, budget=3).live(0.1, limits=Limits(4.0))

    def store_ranks(present):
        verdicts(present, lambda: calm)
        view = nodes[3].exchange.view
        return view and view.leader_state.verdict and [[rank.rank for rank in view.leader_state.store_ranks]]

    assert wait_until(lambda: store_ranks(nodes[2:]), "a leader_state") == [[]]
    wait_until(lambda: store_ranks(nodes) == [list(range(8))], "the first node to be known as the store's")


def test_garbage_under_our_keys_is_noticed_and_replaced(store, tmp_path):
    nodes, job = [Node(number, tmp_path, store.port) for number in range(4)], hanging()
    named(nodes, job, "absent", (21,))
    for key in ("head", "leader-state", "nodes", "beat-8", "report-8", "beat-16", "report-16"):
        store.set(f"fr_otel/1-abc/{key}", b'{"leader": [' + os.urandom(500))
    nodes[0] = Node(0, tmp_path, store.port)
    named(nodes, job, "absent", (21,))
    assert nodes[0].garbage
