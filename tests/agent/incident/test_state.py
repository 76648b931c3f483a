"""When a verdict is told, graded, cleared and acted on."""

from dataclasses import replace

from fr_otel.agent.incident.findings import Findings
from fr_otel.agent.incident.state import Effect, State, step
from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.model.snapshot import Limits
from fr_otel.model.verdict import Verdict, VerdictKind
from tests.diagnosis.live import around, idle, job

JOB = job(idle(0), idle(1))
HEALTHY = Verdict(VerdictKind.HEALTHY)
LIMITS = Limits(stall_s=30, pause_s=100, abort_s=150)


def absent(rank):
    return Verdict(VerdictKind.ABSENT, culprits=(rank,))


def run(moments):
    """The last state, and the effects by their time, for (time, job, verdict)."""
    state, found = State(), {}
    for at, seen, verdict in moments:
        state, effects = step(state, Findings(verdict, seen, verdict, True), 100 + at, last=False)
        found |= {at: effects} if effects else {}
    return state, found


def told(*verdicts):
    return run((n / 2, JOB, verdict) for n, verdict in enumerate(verdicts))[1]


def wait(seconds, still_s, begins_at=0):
    """Rank 2 is awaited for that long. `still_s(waited)` says for how long it has not moved."""
    for waited in range(1, seconds):
        still = still_s(waited)
        seen = around(idle(2, idle_s=still, working=still < 5, quiet_s=waited), waited, limits=LIMITS)
        yield begins_at + waited, seen, diagnose(seen)
    for after in range(3):
        yield begins_at + seconds + after, replace(JOB, limits=LIMITS), HEALTHY


def test_the_first_rank_to_raise_is_cleared_of_blame_when_the_others_raise_the_same():
    first, alike = (
        Verdict(VerdictKind.CRASHED, culprits=(0,)),
        Verdict(VerdictKind.CRASHED, failed_alike=(0, 1)),
    )
    assert told(first, *[alike] * 12) == {0.0: [Effect.TELL], 3.5: [Effect.TELL]}


def test_a_steady_stall_is_told_once_and_so_is_its_end():
    assert told(*[absent(1)] * 6, *[HEALTHY] * 6) == {1.0: [Effect.TELL], 4.0: [Effect.CLEAR]}


def test_a_glimpse_is_not_told():
    assert told(HEALTHY, absent(1), absent(1), HEALTHY, HEALTHY) == {}


def test_a_verdict_that_keeps_changing_is_still_told():
    assert told(*[absent(0), absent(1)] * 5) == {2.0: [Effect.TELL]}


def test_a_still_wait_is_told_then_turns_critical_and_is_then_ended():
    _, effects = run(list(wait(160, lambda waited: waited))[:-3])
    assert effects == {31: [Effect.TELL], 100: [Effect.GRADE], 150: [Effect.ABORT]}


def test_a_moving_wait_is_a_pause_until_half_the_timeout_and_is_never_ended():
    state, effects = run(wait(590, lambda waited: 0))
    assert effects == {31: [Effect.PAUSE], 301: [Effect.TELL], 591: [Effect.CLEAR]}
    assert state.longest_still_s == 0


def test_a_rank_that_stops_just_after_the_others_gets_no_pause_before_its_stall():
    _, effects = run(wait(40, lambda waited: max(0, waited - 2)))
    assert effects == {33: [Effect.TELL], 41: [Effect.CLEAR]}


def test_a_rank_that_moves_again_lowers_the_severity_and_clears_only_when_it_arrives():
    state, effects = run(wait(200, lambda waited: waited if waited < 60 else 0))
    assert Effect.GRADE in effects[61] and effects[200] == [Effect.CLEAR]
    assert not any(Effect.ABORT in found for found in effects.values())
    assert state.longest_still_s == 59


def test_a_pause_at_the_same_place_is_told_again_only_if_it_lasts_twice_as_long():
    moments = [m for n, long in enumerate((41, 41, 90)) for m in wait(long, lambda _: 0, 1000 * n)]
    assert run(moments)[1] == {31: [Effect.PAUSE], 2080: [Effect.PAUSE]}
