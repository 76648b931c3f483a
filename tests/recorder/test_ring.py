"""Entries that torch never retires."""

import pytest

from fr_otel.model.record import Status
from fr_otel.recorder.entries import parse_entry
from fr_otel.recorder.op_log import OpLog

GROUP = {"name": "0", "key": "0", "desc": "", "ranks": "0,1", "timeout_s": 600, "since_ns": 1}
ENTRY = {
    **{"record_id": 0, "pg_id": 0, "process_group": ("0", ""), "profiling_name": "gloo:broadcast"},
    **{"collective_seq_id": 1, "p2p_seq_id": 0, "op_id": 0, "time_created_ns": 100, "timeout_ms": 600_000},
    **{"state": "scheduled", "retired": False, "is_p2p": False},
}


@pytest.mark.parametrize(
    ("event", "failures", "ended"),
    [("destroyed", [], [Status.DONE]), ("ready", [], []), ("destroyed", [(99, 101, 200, "reset")], [])],
)
def test_a_gloo_op_ends_with_its_group_unless_it_was_seen_to_fail(event, failures, ended):
    log = OpLog()
    log.groups.apply({**GROUP, "event": "ready", "backends": ["gloo"]})
    log.absorb("gloo", [parse_entry(ENTRY)], 1, 200)
    log.failures += failures
    log.groups.apply({**GROUP, "event": event, "backends": ["gloo"]})
    assert [record.status for record, _ in log.release(2, final=True)] == ended
    assert len(log.open_records(2)) == 1 - len(ended)
