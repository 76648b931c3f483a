"""When a dump is due, for a job too fast for the dumps by the clock."""

import itertools
import json

import pytest

from fr_otel.hook.poller import Poller
from fr_otel.hook.torch.recorders import Recorder

RING = 2000


def read_by_each_dump(bursts):
    """The ops that each dump finds new, with one check after each burst and no time passing."""
    issued = dumped = 0

    def status():
        return json.dumps({"pg_status": {"0": {"last_enqueued_collective": issued}}}).encode()

    poller = Poller(Recorder("made up", status, lambda: b"", frees_gil=True), RING, 5.0)
    poller.dump_if_due(0.0)
    found = []
    for burst in itertools.islice(itertools.cycle(bursts), 600):
        issued += burst
        poller.check(0.0)
        if poller.dump_if_due(0.0):
            found.append(issued - dumped)
            dumped = issued
    return found


@pytest.mark.parametrize("bursts", [(10,), (100,), (333,), (600, 0, 0), (5,) * 20 + (650,)], ids=str)
def test_a_dump_comes_before_the_ring_has_lost_an_op(bursts):
    assert RING / 2 < max(read_by_each_dump(bursts)) <= RING


def test_ops_that_come_evenly_fill_more_of_the_ring_than_bursts_do():
    assert set(read_by_each_dump([50])) == {1600}
    assert set(read_by_each_dump([350])) == {1400}
