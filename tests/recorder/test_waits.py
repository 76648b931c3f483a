"""Which part of a send counts as a wait."""

import pytest

from fr_otel.model.record import DurationSource, Kind, Record
from fr_otel.recorder.overlap import Waits


@pytest.mark.parametrize(("recv_at_ms", "waited_ms"), [(1, 100), (80, 0)], ids=["a batch", "work between"])
def test_a_send_is_a_wait_unless_the_rank_went_on_meanwhile(recv_at_ms, waited_ms):
    send = Record("0", "send", 1, Kind.SEND, duration_ns=100 * 10**6, source=DurationSource.HOST)
    recv = send._replace(op="recv", kind=Kind.RECV, source=DurationSource.UPPER_BOUND)
    waits = Waits()
    added_ns = waits.take(send, 0, False)[2] + waits.take(recv, recv_at_ms * 10**6, False)[2]
    assert added_ns == waited_ms * 10**6
