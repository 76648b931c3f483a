"""How far a GPU has come, and for how long its ops have really waited."""

import pytest

from fr_otel.model.record import Record, Stage, Status
from fr_otel.recorder.gpu import Gpu
from fr_otel.recorder.op_log import OpLog

OPEN = Record("0", "all_reduce", 2, status=Status.OPEN, start_ns=100, timeout_s=600)


@pytest.mark.parametrize(
    ("mark", "stage"),
    [
        ((90, 110, True), Stage.STARTED),
        ((90, 110, False), Stage.QUEUED),
        ((50, 60, False), Stage.QUEUED),
        pytest.param((50, 60, True), None, id="passing an earlier call's mark proves nothing"),
    ],
)
def test_a_mark_shows_whether_the_gpu_has_reached_the_op(mark, stage):
    gpu = Gpu()
    gpu.set_marks([mark])
    assert gpu.stage_of(OPEN.start_ns, started=False, connecting=False) is stage


@pytest.mark.parametrize(("issued_ns", "age_s"), [(50, 10), (150, 50)], ids=["an earlier op", "a later one"])
def test_a_wait_counts_from_when_the_last_earlier_op_finished(issued_ns, age_s):
    gpu = Gpu()
    gpu.finished(issued_ns, at=40)
    aged = gpu.aged(OPEN, since_at=0, seen_at=50)
    assert (aged.age_s, aged.timeout_s - aged.age_s) == (age_s, 550)


def test_a_wait_counts_from_when_nccl_had_connected():
    log = OpLog()
    group = {"name": "0", "key": "0", "desc": "", "ranks": "0,1", "timeout_s": 600, "since_ns": 1}
    log.groups.apply({**group, "event": "ready", "backends": ["nccl"]})
    call = {"key": "0", "op": "all_reduce", "seq": 2, "stage": "connecting", "start_ns": 99, "at": 0}
    log.own.set_open([call], at=1)
    log.own.set_open([], at=45)
    assert log.gpu.aged(OPEN, since_at=0, seen_at=50).age_s == 5
