"""One raw entry to a typed one."""

import pytest

from fr_otel.model.record import DurationSource, Kind
from fr_otel.recorder.entries import parse_entry
from tests.harness.dumps import entry


def parsed(*arguments, **fields):
    return parse_entry({"record_id": 0, **entry(*arguments, **fields)})


@pytest.mark.parametrize(
    ("name", "op", "kind", "peer"),
    [
        ("nccl:_all_gather_base", "all_gather", Kind.COLLECTIVE, None),
        ("nccl:all_reduce_barrier", "barrier", Kind.COLLECTIVE, None),
        ("nccl2:all_to_all_single", "all_to_all", Kind.COLLECTIVE, None),
        ("acme:teleport", "teleport", Kind.COLLECTIVE, None),
        ("", "unknown", Kind.COLLECTIVE, None),
        ("nccl:send 0->3", "send", Kind.SEND, 3),
        ("xccl:recv 1<-0", "recv", Kind.RECV, 0),
        ("nccl2:recv 1<-?", "recv", Kind.RECV, None),
        ("gloo:recvAnySource", "recv", Kind.RECV, None),
        ("ncclx:send", "send", Kind.SEND, None),
    ],
)
def test_each_op_has_one_name(name, op, kind, peer):
    found = parsed(name)
    assert (found.op, found.kind, found.peer_position) == (op, kind, peer)


@pytest.mark.parametrize(
    ("name", "closes"), [("coalesced", True), ("ALLGATHER_coalesced", True), ("allreduce_coalesced", False)]
)
def test_only_the_entry_that_ends_a_batch_closes_it(name, closes):
    assert parsed(f"nccl:{name}").closes_batch is closes


@pytest.mark.parametrize(("dtype", "size"), [("BFloat16", 64), ("Float8_e4m3fn", 32), ("Quaternion", None)])
def test_the_size_is_the_larger_side_and_never_guessed(dtype, size):
    assert (
        parsed(output_sizes=[[4, 8]], input_dtypes=[dtype], output_dtypes=[dtype]).payload.size_bytes == size
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"duration_ms": 1.5}, (1_500_000, DurationSource.GPU)),
        ({}, (500, DurationSource.UPPER_BOUND)),
        ({"name": "gloo:all_reduce", "old": False}, (500, DurationSource.HOST)),
        ({"time_discovered_completed_ns": 0}, (None, DurationSource.UNKNOWN)),
    ],
)
def test_a_duration_says_where_it_came_from(fields, expected):
    assert parsed(**fields).duration() == expected
