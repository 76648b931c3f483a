"""Cases of benchmarks/fuzz_wire.py: a few at random, and those that have found something."""

import pytest

from tests.harness.garbled import run_case

FOUND = {
    106: "a step beyond 64 bits made the node's report unreadable",
    234: "damage in an entry that was not loaded was blamed on the evidence folder",
    330: "a time that OTLP cannot hold cost a batch of spans",
    1081: "a duration beyond any float broke the totals",
    2013: "such a sequence number broke every scrape",
    5120: "such a start broke the export of stuck ops",
}


@pytest.mark.parametrize("number", [*range(10), *FOUND])
def test_one_ranks_garbled_messages_break_nothing_else(number):
    assert run_case(number) == []


def test_a_failure_outside_the_reading_of_a_message_is_noticed(monkeypatch):
    monkeypatch.setattr("fr_otel.agent.telemetry.straggler_samples", None)
    assert "stage metrics" in run_case(0)[0]
