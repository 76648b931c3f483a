"""Coalesced batches take their state from the entry that closes them."""

from fr_otel.recorder.batches import fold_batches
from fr_otel.recorder.entries import parse_entry
from tests.harness.dumps import dump, entry


def folded(*entries):
    return fold_batches(map(parse_entry, dump(entries, 2)["entries"]))


def test_batched_sends_stay_apart_and_finish_together():
    members = (entry(name, 0, False, p2p_seq_id=1) for name in ("nccl:send 0->1", "nccl:recv 0<-1"))
    found = folded(*members, entry("nccl:coalesced", 0, sizes=()))
    assert [(item.op, item.completed, item.coalesced) for item in found] == [
        ("send", True, True),
        ("recv", True, True),
    ]


def test_coalesced_collectives_become_one_with_all_their_bytes():
    members = (entry("nccl:_broadcast_oop", 3, False, sizes=((size,),)) for size in (1, 2))
    (found,) = folded(*members, entry("nccl:ALLGATHER_coalesced", 3, sizes=()))
    assert (found.op, found.seq, found.payload.size_bytes, found.retired) == ("all_gather", 3, 12, True)


def test_an_open_op_before_a_batch_is_not_closed_with_it():
    send = entry("nccl:send 0->1", 3, False, p2p_seq_id=1)
    found = folded(entry(seq=3, done=False), send, entry("nccl:coalesced", 3, sizes=()))
    assert [item.completed for item in found] == [False, True]


def test_a_closing_entry_whose_members_left_the_ring_is_dropped():
    assert [item.seq for item in folded(entry("nccl:coalesced", 3, sizes=()), entry(seq=4))] == [4]
