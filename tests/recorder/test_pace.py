import json
import pickle
from itertools import count

import pytest

from fr_otel.model.pace import Basis
from fr_otel.model.record import DurationSource, Record, Status
from fr_otel.recorder.entries import make_payload
from fr_otel.recorder.pace_tracker import PaceTracker
from fr_otel.runfolder.codec import encode
from tests.harness.sim.engine import START_NS
from tests.harness.sim.paces import Run, job_of

MS = 1_000_000


def op(seq, start_ms, duration_ms, group="0", shape=(8, 8), **fields):
    fields = {"source": DurationSource.HOST, "backend": "gloo", **fields}
    payload = make_payload((shape,), (shape,), ("Float",), ("Float",))
    start_ns = START_NS + start_ms * MS
    return Record(
        group, "all_reduce", seq, start_ns=start_ns, duration_ns=duration_ms * MS, payload=payload, **fields
    )


def pace_of(records, group_size=4):
    tracker = PaceTracker()
    for record in records:
        tracker.add(record, group_size)
    return tracker.pace()


def steps(number, *ops):
    """Steps of 100 ms, each with these (start, duration, shape)."""
    seqs = count(1)
    return [
        op(next(seqs), 100 * step + start, duration, shape=shape, step=step)
        for step in range(number)
        for start, duration, shape in ops
    ]


def test_there_is_no_pace_before_a_whole_block_nor_in_a_group_of_one():
    assert pace_of(steps(1, (0, 10, (8, 8)))) is None
    assert pace_of(steps(50, (0, 10, (8, 8))), group_size=1) is None


def test_ops_that_overlap_count_once():
    assert pace_of(steps(10, (0, 30, (8, 8)), (20, 20, (8, 4)))).waited_s == pytest.approx(0.4)


def test_one_delay_that_shows_in_each_of_ddps_buckets_counts_once():
    buckets = (0, 10, (100,)), (20, 10, (900,)), (40, 12, (900,))
    assert pace_of(steps(10, *buckets)).waited_s == pytest.approx(0.12)


def test_the_same_flat_op_in_each_layer_counts_each_time():
    layers = (0, 10, (100,)), (20, 10, (100,)), (40, 10, (100,))
    assert pace_of(steps(10, *layers)).waited_s == pytest.approx(0.3)


def test_buckets_of_one_size_count_once_in_each_backward_pass():
    records = steps(10, *((start, 10, (100,)) for start in (0, 20, 50, 70)))
    records = [record._replace(backward=1 + index // 2) for index, record in enumerate(records)]
    assert pace_of(records).waited_s == pytest.approx(0.2)


def test_a_failed_op_is_no_wait():
    records = [*steps(10, (0, 10, (8, 8))), op(11, 1000, 5000, status=Status.FAILED)]
    assert pace_of(records).waited_s == pytest.approx(0.1)


def test_a_timed_side_group_does_not_make_untimed_nccl_look_measured():
    records = steps(50, (0, 10, (8, 8)))
    untimed = {"group": "1", "source": DurationSource.UPPER_BOUND, "backend": "nccl"}
    records += [record._replace(start_ns=record.start_ns + 20 * MS, **untimed) for record in records]
    pace = pace_of(sorted(records, key=lambda record: record.start_ns))
    assert (pace.basis, pace.tick_s) == (Basis.ARRIVAL, 0.1)


def test_a_group_that_is_used_only_now_and_then_has_no_lane():
    records = steps(400, (0, 10, (8, 8)))
    records += [op(n + 1, 2000 * n + 50, 10, group="checkpoint", step=20 * n) for n in range(20)]
    pace = pace_of(sorted(records, key=lambda record: record.start_ns))
    assert [lane.group for lane in pace.lanes] == ["0"]


def test_a_clock_that_is_set_back_starts_the_blocks_anew():
    records = steps(200, (0, 10, (8, 8)))
    records[100:] = [record._replace(start_ns=record.start_ns - 3600_000 * MS) for record in records[100:]]
    pace = pace_of(records)
    (lane,) = pace.lanes
    assert lane.first_seq > 100 and pace.step_s == pytest.approx(0.1)
    assert sum(lane.waited_us) / sum(lane.elapsed_us) == pytest.approx(0.1)


def test_ten_thousand_passing_groups_neither_grow_it_nor_push_out_the_busy_one():
    tracker = PaceTracker()
    for step, record in enumerate(steps(10_000, (0, 10, (8, 8)))):
        tracker.add(record, 4)
        tracker.add(op(1, 100 * step + 50, 1, group=f"g{step}", step=step), 4)
    (lane,) = tracker.pace().lanes
    assert (lane.group, lane.first_seq) == ("0", 1)
    assert len(pickle.dumps(tracker)) < 50_000


def test_the_pace_of_a_long_run_stays_a_few_kilobytes():
    pace = job_of(Run("tp_dp", steps=2000)).ranks[0].pace
    assert len(pace.lanes) == 2
    assert len(json.dumps(encode(pace), separators=(",", ":"))) < 8000
