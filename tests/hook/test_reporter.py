"""What the hook remembers for an agent that replaces a dead one."""

import time
from types import SimpleNamespace

import torch.distributed  # noqa: F401

from fr_otel.hook.calls import Calls
from fr_otel.hook.graphs import Graphs
from fr_otel.hook.groups import Groups
from fr_otel.hook.poller import Dump
from fr_otel.hook.reporter import Reporter
from fr_otel.hook.sites import Sites
from fr_otel.hook.sources import Sources
from fr_otel.hook.unrecorded import Unrecorded


def test_an_op_that_was_issued_during_a_dump_counts_as_sent(monkeypatch):
    issued_ns = []

    def read(_sources, now):
        issued_ns.append(time.time_ns())
        recorder = SimpleNamespace(name="gloo", server_request=None, server_gives_ring=False)
        return [(recorder, Dump(b"", now, issued_ns[0] - 1000))]

    monkeypatch.setattr(Sources, "read", read)
    groups, calls = Groups(), Calls(None)
    unrecorded = Unrecorded(groups, calls, Graphs(calls))
    reporter = Reporter(SimpleNamespace(send=lambda *_: None), groups, Sites(), calls, unrecorded)
    reporter.tick()
    assert reporter.sent_until_ns >= issued_ns[0]
