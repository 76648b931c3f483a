"""A running job: when a wait is a stall, whose fault it is, and when it is nobody's."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.record import Frame
from fr_otel.model.snapshot import GroupView, RankState
from fr_otel.model.verdict import Excuse, ExcuseKind
from tests.diagnosis.live import STEP, answer, around, ended, idle, job, op, waiting

HEALTHY = ("healthy", [])
PAUSED = ("paused", [])


def excuse(rank, kind=ExcuseKind.EXPECTED):
    return Excuse(kind, "checkpoint", rank, 100.0)


def starting(rank, quiet_s, state=RankState.INITIALIZING):
    return idle(rank, state=state, records=(), stack=(), quiet_s=quiet_s)


@pytest.mark.parametrize(("age_s", "expected"), [(29.0, HEALTHY), (30.0, ("absent", [3]))])
def test_a_wait_becomes_a_stall_at_the_threshold(age_s, expected):
    assert answer(around(idle(3), age_s)) == expected


@pytest.mark.parametrize("state", [RankState.SILENT, RankState.STOPPED])
def test_a_rank_that_holds_the_gil_or_is_stopped_is_unresponsive(state):
    assert answer(around(idle(0, state=state))) == ("unresponsive", [0])


def test_a_rank_stopped_inside_the_op_is_the_culprit_and_not_the_network():
    assert answer(around(waiting(1, state=RankState.STOPPED, records_current=False))) == ("unresponsive", [1])


def test_a_rank_that_left_early_is_absent():
    assert answer(around(ended(idle(2)))) == ("absent", [2])


def test_a_node_that_stopped_reporting_is_blamed_as_inferred():
    verdict = diagnose(job(waiting(0), waiting(1), *(idle(r, state=RankState.LOST) for r in (2, 3))))
    assert (verdict.kind.value, verdict.culprits, verdict.missing) == ("unresponsive", (2, 3), (2, 3))
    assert verdict.confidence.value == "inferred"


def test_a_node_that_sees_only_itself_blames_nobody_elsewhere():
    verdict = diagnose(job(waiting(0), waiting(1), partial=True))
    assert (verdict.kind.value, verdict.culprits, verdict.waiting) == ("paused", (), (0, 1))


def test_everyone_inside_is_all_waiting():
    assert answer(job(*map(waiting, range(4)))) == ("all_waiting", [])


def test_the_last_rank_arriving_is_not_taken_for_a_network_fault():
    assert answer(around(waiting(3, 0.2))) == HEALTHY


def test_a_rank_that_was_itself_kept_waiting_until_now_is_not_blamed():
    released = op(1, group="1", start_ns=op(1, 45.0).start_ns, duration_ns=44 * 10**9)
    late = idle(3, records=(op(5), released), quiet_s=1.0)
    assert answer(around(late, groups=[GroupView("1", "tp", "gloo", (2, 3))])) == PAUSED


def test_a_rank_that_is_busy_with_another_group_moves():
    busy = idle(3, records=(op(5), op(900, group="1")), quiet_s=0.1)
    assert answer(around(busy, groups=[GroupView("1", "solo", "gloo", (3,))])) == PAUSED


def test_a_checkpoint_on_all_ranks_is_a_pause():
    assert answer(job(*map(idle, range(4)))) == PAUSED


@pytest.mark.parametrize("kind", ExcuseKind)
def test_an_excuse_turns_a_stall_into_a_pause(kind):
    verdict = diagnose(around(idle(0, excuse=excuse(0, kind))))
    assert (verdict.kind.value, verdict.excuse.kind, verdict.waiting) == ("paused", kind, (1, 2, 3))


def test_a_rank_may_be_polling_for_one_that_has_declared_its_wait():
    assert answer(job(idle(0, excuse=excuse(0)), waiting(1), waiting(2), idle(3))) == PAUSED


def test_an_excuse_does_not_cover_a_stopped_rank():
    assert answer(around(idle(0, state=RankState.STOPPED, excuse=excuse(0)))) == ("unresponsive", [0])


def test_a_wait_in_an_idle_group_is_no_stall():
    listener = waiting(0, record=op(1, 500.0, group="1"), quiet_s=0.1)
    others = (idle(rank, quiet_s=0.1) for rank in (1, 2, 3))
    group = GroupView("1", "control", "gloo", (0, 1))
    assert answer(job(listener, *others, groups=[replace(group, idle=True)])) == HEALTHY


@pytest.mark.parametrize(("quiet_s", "expected"), [(100.0, HEALTHY), (121.0, ("absent", [1]))])
def test_a_rank_that_never_reaches_init_is_named_after_the_longer_limit(quiet_s, expected):
    ranks = [
        starting(r, quiet_s, RankState.NOT_STARTED if r == 1 else RankState.INITIALIZING) for r in range(4)
    ]
    assert answer(job(*ranks)) == expected


def test_a_recv_that_was_posted_early_does_not_clear_a_rank_that_hangs_in_its_own_code():
    early = idle(3, records=(op(5), op(1, 50.0, name="recv", peer=2)))
    assert answer(around(early)) == ("absent", [3])


def test_a_rank_in_a_recv_that_left_no_record_is_not_blamed():
    in_recv = (Frame("recv", "/env/torch/distributed/distributed_c10d.py", 2500), STEP)
    unrecorded = idle(2, sees_p2p=False, stack=in_recv, stack_unchanged_s=45.0)
    assert answer(job(waiting(0), waiting(1), unrecorded, idle(3))) == ("absent", [3])


def test_no_data_is_not_health():
    assert answer(job()) == ("unknown", [])
    assert answer(job(*(idle(r, state=RankState.LOST, quiet_s=0.1) for r in range(4)))) == ("unknown", [])


def test_a_hang_still_shows_after_everything_was_killed():
    hung = around(idle(3))
    verdict = diagnose(replace(hung, ranks=tuple(replace(r, state=RankState.LOST) for r in hung.ranks)))
    assert (verdict.culprits, verdict.confidence.value) == ((3,), "inferred")
