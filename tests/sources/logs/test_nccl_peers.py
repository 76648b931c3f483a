"""Logs in which NCCL names the peers that did not answer. They are written by hand, in NCCL's wordings."""

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.as_json import as_json
from tests.harness.logs import read, summary, timeout

WORDINGS = (
    "NET/IB : Got completion from peer {peer}<38560> with error 12, opcode 0, len 0, vendor err 129",
    "NET/IB: Got completion from peer {peer}<38560> with status=12 opcode=1 vendor err 129 (Send) hca mlx5_0",
    "NET/IB: Got completion from peer {peer}<38560> with status=IBV_WC_RETRY_EXC_ERR(12) "
    "opcode=IBV_WC_SEND(0) reqSize=0 vendor_err=129 req_type=Recv hca mlx5_2",
)
ON_ROCE = WORDINGS[1].replace("hca", "localGid ::ffff:10.7.0.{own} remoteGids::ffff:10.7.0.{other} hca")
AROUND_NODE_2 = (1, 2), (3, 2), (2, 1), (2, 3)
START = [f"node-{n}:70:70 [0] NCCL INFO Bootstrap : Using eth0:10.1.0.{n}<0>" for n in range(4)]
TRAINING = ["step 7: loss 2.31"] * 20_000


def warnings(pairs, wording=WORDINGS[1]):
    """NCCL repeats each for every GPU."""
    return [
        f"node-{own}:70:99 [{gpu}] transport/net_ib.cc:1984 NCCL WARN "
        + wording.format(peer=f"10.1.0.{other}", own=own, other=other)
        for own, other in pairs
        for gpu in range(8)
    ]


def told(*lines):
    job = read([*lines, *(line for rank in range(4) for line in timeout(rank))])
    return as_json(job, diagnose(job))


@pytest.mark.parametrize("wording", WORDINGS)
def test_the_host_in_all_errors_is_found_by_the_address_that_it_printed_at_the_start(wording):
    found = told(*TRAINING, *START, *TRAINING, *warnings(AROUND_NODE_2, wording), *TRAINING)
    assert (found["cause"], found["hosts"], found["proof"]) == ("link", ["node-2"], None)
    assert "node-2 did not answer node-1, node-3" in found["message"]


def test_on_roce_the_errors_alone_give_the_addresses():
    assert told(*warnings(AROUND_NODE_2, ON_ROCE))["hosts"] == ["node-2"]


def test_the_launchers_summary_gives_that_hosts_ranks():
    job = read([*warnings(AROUND_NODE_2, ON_ROCE), *timeout(2), *summary({2: -6}, host="node-2.example.org")])
    found = as_json(job, diagnose(job))
    assert (found["culprits"], found["hosts"]) == ([2], ["node-2.example.org"])


def test_an_address_that_no_line_places_is_told_and_no_host_is_named():
    found = told(*warnings(AROUND_NODE_2))
    assert (found["cause"], found["hosts"]) == ("link", [])
    assert "10.1.0.2 did not answer node-1, node-3" in found["message"]


@pytest.mark.parametrize("pairs", [[(1, 2), (2, 1)], [(1, 2), (0, 1)], [(1, 2), (3, 2)]])
def test_one_pair_or_a_peer_that_may_have_died_names_nobody(pairs):
    found = told(*START, *warnings(pairs))
    assert (found["cause"], found["hosts"], found["culprits"]) == ("link", [], [])


def test_an_error_of_another_kind_names_no_peer():
    found = told(*START, *warnings(AROUND_NODE_2, WORDINGS[1].replace("status=12", "status=129")))
    assert found["hosts"] == [] and "did not answer" not in found["message"]
