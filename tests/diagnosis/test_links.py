"""The join of the nodes' routes, for networks that the real jobs of tests/test_links.py do not have."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from fr_otel.model.health import HealthSignal
from fr_otel.model.lost_time import LossCause
from fr_otel.model.network import Address, Network, PortCounts, Route
from fr_otel.model.pace import Basis, Pace, Steps
from fr_otel.model.snapshot import Limits, ThreadState
from fr_otel.runfolder import codec
from tests.diagnosis import live

RANKS_PORTS = (33000, 60000)


def ip(node):
    return f"10.2.0.{node}"


def dead(one, other, seconds=40.0, tries=5, port=40000):
    return one, Route(ip(one), other if isinstance(other, str) else ip(other), port, tries, -seconds)


def answered(one, other, ago_s=40.0):
    return one, Route(ip(one), ip(other), at=-ago_s)


def hung(*routes, size=4, changes=(), **fields):
    """Each rank has a host of its own, and waits in the same op."""

    def node(rank):
        own = tuple(route for at, route in routes if at == rank)
        network = Network((Address(ip(rank), "eth1", ports=RANKS_PORTS),), own)
        blocked = live.waiting(rank, thread_state=ThreadState.BLOCKED, idle_s=45.0)
        made = replace(blocked, host=f"node-{rank}", node=str(rank), network=network)
        return dict(changes).get(rank, lambda same: same)(made)

    return live.job(*map(node, range(size)), size=size, **fields)


def with_network(**fields):
    return lambda rank: replace(rank, network=replace(rank.network, **fields))


def told(job):
    verdict = diagnose(job)
    assert codec.decode(type(verdict), codec.encode(verdict)).links == verdict.links
    return as_json(job, verdict)


def gist(job):
    found = told(job)
    links = found["evidence"]["links"]
    return found["hosts"], found["proof"], links and links["shape"]


STAR = dead(1, 2), dead(3, 2)
NAMED, PAIRS, SPLIT = (
    (["node-2"], "link_dead", "host"),
    ([], "link_dead", "pairs"),
    ([], "link_dead", "partition"),
)
NOTHING = [], None, None
CASES = {
    "only its peers send": (hung(*STAR), NAMED),
    "only it sends": (hung(dead(2, 1), dead(2, 3)), NAMED),
    "one connection carries data": (hung(dead(1, 2), answered(0, 1)), PAIRS),
    "a second link has only just missed a packet": (hung(dead(1, 2), dead(3, 2, 2.0, 3)), PAIRS),
    "a link elsewhere has begun to fail too": (hung(*STAR, dead(0, 1, 2.0, 3)), SPLIT),
    "it died in mid-op": (hung(*STAR, answered(2, 0, 40.5)), NAMED),
    "a third host still reaches it": (hung(*STAR, answered(0, 2, 5.0)), SPLIT),
    "two pairs that nothing joins": (hung(dead(0, 1), dead(2, 3)), PAIRS),
    "three hosts that all lose each other": (hung(dead(0, 1), dead(1, 2), dead(2, 0)), PAIRS),
    "all to all across a split": (hung(dead(0, 2), dead(0, 3), dead(1, 2), dead(1, 3)), SPLIT),
    "dead for less than the threshold": (
        hung(dead(1, 2, 20.0), dead(3, 2, 20.0)),
        (["node-2"], None, "host"),
    ),
    "too few tries": (hung(dead(1, 2, tries=4), dead(3, 2, tries=4)), (["node-2"], None, "host")),
    "dead for a moment": (hung(dead(1, 2, 5.0), dead(3, 2, 5.0)), NOTHING),
    "a server on a node of the job": (hung(dead(1, 2, port=5000), dead(3, 2, port=5000)), NOTHING),
    "behind NAT": (hung(dead(1, "192.0.2.7"), dead(3, "192.0.2.7")), NOTHING),
    "two hosts have that address": (
        hung(*STAR, changes={0: with_network(addresses=(Address(ip(2)),))}),
        NOTHING,
    ),
    "a node is out of sight": (hung(*STAR, partial=True), NOTHING),
    "both interfaces are down": (
        hung(
            dead(1, 2), changes={n: with_network(addresses=(Address(ip(n), "eth1", True),)) for n in (1, 2)}
        ),
        PAIRS,
    ),
    "two pods on one host lose one peer": (
        hung(*STAR, changes={3: lambda rank: replace(rank, host="node-1")}),
        PAIRS,
    ),
    "two pods on the dead host": (
        hung(dead(0, 2), dead(1, 3), changes={3: lambda rank: replace(rank, host="node-2")}),
        NAMED,
    ),
}


@pytest.mark.parametrize(("job", "expected"), CASES.values(), ids=list(CASES))
def test_a_host_is_named_only_where_the_dead_links_single_it_out(job, expected):
    assert gist(job) == expected


def test_a_silent_peer_that_is_no_rank_is_told_and_blames_nobody():
    found = told(hung(dead(1, "192.0.2.7")))
    assert (found["cause"], found["culprits"]) == ("unknown", [])
    assert "node-1 gets no answer from 192.0.2.7 port 40000" in found["message"]


def test_the_interface_is_the_one_whose_links_are_dead():
    both = with_network(addresses=(Address("10.9.0.2", "eth0"), Address(ip(2), "eth1")))
    on_the_other = 0, Route(ip(0), "10.9.0.2", at=-1.0)
    found = told(hung(*STAR, on_the_other, changes={2: both}))
    assert found["hosts"] == ["node-2"] and "node-2 (eth1, 10.2.0.2)" in found["message"]


def test_a_rank_that_never_came_stays_the_culprit_beside_a_dead_link():
    absent = {0: lambda rank: replace(live.idle(0), network=rank.network, node="0")}
    assert told(hung(*STAR, changes=absent))["culprits"] == [0]


def test_a_receiver_whose_senders_have_finished_is_not_blamed_for_a_dead_pair():
    def ahead(rank):
        return replace(rank, records=(live.op(5), live.op(6), live.op(7, 45.0)))

    changes = dict.fromkeys((0, 1, 3), ahead)
    assert told(hung(changes=changes))["culprits"] == [2]
    found = told(hung(dead(1, 2), changes=changes))
    assert (found["culprits"], found["suspects"], found["proof"]) == ([], [1, 2], "link_dead")


def test_a_faulty_gpu_comes_before_a_dead_link():
    faulty = {0: lambda rank: replace(rank, health=(HealthSignal("gpu", "GPU 0 reported Xid 79"),))}
    assert told(hung(*STAR, changes=faulty))["cause"] == "gpu_error"


def test_the_abort_limit_counts_from_when_the_link_died():
    assert diagnose(hung(dead(1, 2, 30.0), limits=Limits(abort_s=40.0))).abort_in_s == 10.0


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({1: (9, 0), 2: (9, 400), 3: (9, 0)}, ("link", ["node-2"])),
        # The sender counts the timeouts, and it may be the innocent end.
        ({1: (9, 0)}, ("link", [])),
        ({1: (9, 3), 2: (9, 400), 3: (9, 0)}, ("link", [])),
        ({1: (9, 0), 3: (9, 0), 0: (0, 2)}, ("link", [])),
        ({2: (0, 400)}, ("unknown", [])),
    ],
)
def test_the_counters_of_ports_name_a_host_only_where_two_signs_agree(counts, expected):
    changes = {n: with_network(ports=(PortCounts("mlx5_0:1", *risen),)) for n, risen in counts.items()}
    found = told(hung(changes=changes))
    assert (found["cause"], found["hosts"], found["proof"]) == (*expected, None)


def raising(peer):
    error = (
        "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"
        f"\\nLast error:\\nNET/IB: Got completion from peer {ip(peer)}<4711> with status=12 opcode=0 len=0"
    )
    return lambda rank: live.ended(rank, exit_code=1, exception=error)


@pytest.mark.parametrize(
    ("peers", "hosts"),
    [
        ({1: 2, 3: 2}, ["node-2"]),
        ({1: 2}, []),
        # Node 1 has died of node 2's link, and then does not answer node 0.
        ({1: 2, 0: 1}, []),
        ({1: 2, 2: 1, 0: 1}, []),
    ],
)
def test_the_peers_in_nccls_errors_are_joined_by_the_nodes_addresses(peers, hosts):
    found = told(hung(changes={rank: raising(peer) for rank, peer in peers.items()}))
    assert (found["cause"], found["hosts"]) == ("link", hosts)
    assert "node-2 did not answer node-1" in found["message"] and "failed first" not in found["message"]


def running(busy, sent=(), waited=0.6):
    """A ring of four. `busy` and `sent` are for the routes that differ from the rest."""
    ring = [(one, (one + step) % 4) for one in range(4) for step in (1, 3)]
    routes = [
        (pair[0], Route(*map(ip, pair), busy=busy.get(pair, 0.05), bytes_per_s=dict(sent).get(pair, 1e6)))
        for pair in ring
    ]
    steps = Steps(Basis.HOST, tuple(range(12)), (100_000,) * 12, (int(waited * 100_000),) * 12)

    def trains(rank):
        return replace(
            rank, records=rank.records[:2], quiet_s=0.1, idle_s=0.1, pace=Pace(Basis.HOST, (), steps=steps)
        )

    parts = diagnose(hung(*routes, changes=dict.fromkeys(range(4), trains))).lost_time.parts
    return [(part.ranks, round(part.share, 2)) for part in parts if part.cause is LossCause.SLOW_NETWORK]


def test_a_link_is_slow_only_beside_others_that_carry_as_much():
    into, out_of = dict.fromkeys([(1, 2), (3, 2)], 0.5), dict.fromkeys([(2, 1), (2, 3)], 0.5)
    assert running(into | out_of) == [((2,), 0.55)]
    assert running({(1, 2): 0.3, (2, 1): 0.3}) == [((1, 2), 0.5)]
    assert running({}) == []
    # A parameter server's links carry more, and a late rank's kernel puts off its acknowledgements.
    assert running(into | out_of, sent=dict.fromkeys(into | out_of, 1e7)) == []
    assert running(into) == []
    # Transfers that run beside the work cost nothing.
    assert running(into | out_of, waited=0.05) == []
