"""A job that has ended: the rank that failed is told from those that its failure took."""

from dataclasses import replace

import pytest

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.messages.verdict_words import explain
from fr_otel.model.record import Status
from fr_otel.model.snapshot import RankState
from fr_otel.recorder.entries import make_payload
from tests.diagnosis import live
from tests.diagnosis.live import PEER_GONE, TIMED_OUT, answer, ended, idle, job, op, waiting


def victim(rank, after_s=0.0, error=PEER_GONE, took_s=0.1):
    failed = op(6, took_s, status=Status.FAILED, duration_ns=int(took_s * 1e9), error=error)
    return ended(waiting(rank, took_s, failed), after_s, exit_code=1, exception=error)


def test_a_clean_end_is_healthy():
    assert answer(job(*(ended(idle(rank)) for rank in range(4)))) == ("healthy", [])


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGINT"])
def test_a_job_cancelled_in_mid_step_blames_nobody(signal):
    ranks = (ended(idle(0, quiet_s=0.1), signal=signal), ended(waiting(1, 0.1), signal=signal))
    assert answer(job(*ranks, victim(2, 0.05), victim(3, 0.05))) == ("healthy", [])


@pytest.mark.parametrize(
    "ending", [{"exception": "ValueError: bad"}, {"signal": "SIGKILL"}, {"exit_code": 3}]
)
def test_the_rank_that_failed_by_itself_is_named_even_if_a_victim_is_seen_to_end_first(ending):
    ranks = (victim(0), victim(1), victim(2, -0.1), ended(idle(3), 0.1, **ending))
    assert answer(job(*ranks)) == ("crashed", [3])


@pytest.mark.parametrize(
    "error", ["RuntimeError: DataLoader timed out", "ConnectionResetError: reset by peer"]
)
def test_an_error_that_only_sounds_like_the_network_is_the_ranks_own(error):
    assert answer(job(ended(idle(0), exception=error), *map(victim, (1, 2, 3)))) == ("crashed", [0])


def test_ranks_that_only_repeat_anothers_checkpoint_error_are_not_blamed():
    from torch.distributed.checkpoint.api import CheckpointException

    error = f"CheckpointException: {CheckpointException('write', {2: (OSError('No space left'), [])})}"
    ranks = (ended(idle(rank), 0.1 * rank, exit_code=1, exception=error) for rank in range(4))
    assert answer(job(*ranks)) == ("crashed", [2])


def test_the_ranks_that_time_out_are_not_blamed_for_the_one_that_hung():
    timed_out = (victim(rank, error=TIMED_OUT, took_s=600) for rank in (0, 1, 2))
    assert answer(job(*timed_out, ended(idle(3), 0.2, signal="SIGTERM"))) == ("absent", [3])


def test_a_rank_that_a_lost_node_took_along_is_not_blamed_for_missing_the_next_op():
    ahead = waiting(0, records=(op(5), op(6), op(7, 45.0)))
    lost = idle(3, state=RankState.LOST, records=(), stack=())
    assert answer(job(ahead, victim(1), victim(2), lost)) == ("unresponsive", [3])


def test_a_stopped_rank_that_the_launcher_had_to_kill_is_unresponsive():
    timed_out = (victim(rank, error=TIMED_OUT, took_s=600) for rank in (0, 1, 2))
    stopped = ended(idle(3, state=RankState.STOPPED, records_current=False), 30, signal="SIGKILL")
    assert answer(job(*timed_out, stopped)) == ("unresponsive", [3])


def test_the_receiver_that_gloo_aborts_is_not_blamed_for_a_peers_wrong_size():
    def sized(rank):
        shapes = ((99 if rank == 3 else 8,),)
        return waiting(rank, 0.1, op(6, 0.1, payload=make_payload(shapes, shapes, ("Float",), ("Float",))))

    others = (ended(sized(rank), 0.1, signal="SIGTERM") for rank in (1, 2, 3))
    assert answer(job(ended(sized(0), signal="SIGABRT"), *others)) == ("mismatch", [3])


@pytest.mark.parametrize("cancelled_after_s", [-0.001, 0.03, 0.5])
@pytest.mark.parametrize(("size", "expected"), [(99, ("mismatch", [3])), (8, ("crashed", []))])
def test_an_abort_is_no_cancel_and_is_judged_by_the_last_op(cancelled_after_s, size, expected):
    """The aborted rank's only dump is from its first op, which therefore still looks open."""

    def last(rank):
        shapes = ((size if rank == 3 else 8,),)
        return op(6, 0.0, payload=make_payload(shapes, shapes, ("Float",), ("Float",)))

    def died(rank, records, after_s, signal):
        unread = replace(waiting(rank, 0.0, last(rank)), records=records, records_current=False)
        return ended(unread, after_s, signal=signal)

    others = (died(rank, (last(rank),), cancelled_after_s, "SIGTERM") for rank in (1, 2, 3))
    made = job(died(0, (op(1, 0.01), last(0)), 0, "SIGABRT"), *others)
    assert answer(made) == expected
    said = explain(made, diagnose(made)).text()
    assert "#6" in said and "#1" not in said


def test_a_crash_is_no_stall_while_another_node_has_yet_to_show_it():
    def sized(rank):
        shapes = ((99 if rank == 0 else 8,),)
        return waiting(rank, 0.4, op(6, 0.4, payload=make_payload(shapes, shapes, ("Float",), ("Float",))))

    made = job(sized(0), sized(1), ended(sized(2), 0.1, signal="SIGTERM"), ended(sized(3), signal="SIGABRT"))
    assert answer(made) == ("mismatch", [0])
    assert explain(made, diagnose(made)).lines()[0] == "CRASH  llama-ft, attempt 2: the job has failed"


def test_an_abort_well_after_a_cancel_is_part_of_it():
    late = ended(waiting(1, 0.1, op(6, 0.1)), 0.6, signal="SIGABRT")
    assert answer(job(ended(idle(0), signal="SIGTERM"), late, size=2)) == ("healthy", [])


def test_victims_of_another_node_blame_nobody():
    verdict = diagnose(job(victim(0), victim(1), partial=True))
    assert (verdict.kind.value, verdict.culprits, verdict.confidence.value) == ("crashed", (), "inferred")


def test_a_job_killed_whole_from_outside_blames_nobody():
    assert answer(job(*(ended(idle(rank), signal="SIGKILL") for rank in range(4)))) == ("crashed", [])


def test_an_error_in_the_clean_up_after_a_cancel_is_no_crash():
    late = ended(idle(1), 5, exception="OSError: disk gone")
    assert answer(job(ended(idle(0), signal="SIGTERM"), late, size=2)) == ("healthy", [])


def test_a_rank_with_a_step_more_is_named_though_the_others_were_last_seen_at_its_line():
    site = live.STEP
    done = (live.op(4, site=site), live.op(5, site=site))
    others = (live.ended(live.idle(rank, records=done, stack=live.BLOCKED)) for rank in range(3))
    made = live.job(*others, live.waiting(3, record=live.op(6, 45.0, site=site)))
    assert live.answer(made) == ("mismatch", [3])
