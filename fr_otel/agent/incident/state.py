"""An incident's state machine. Pure: it alone knows the time, and what has been told already."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from fr_otel.agent.incident.findings import Findings, has_gone_on
from fr_otel.diagnosis.roles import all_stand_still
from fr_otel.diagnosis.stacks import users_frames, waits_for_commands
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import Activity, Confidence, Part, Verdict, VerdictKind

# Ranks are read at different moments, so a verdict must hold for a while before it is believed.
STEADY_S = 0.75
# But one that keeps changing is still told.
_LONGEST_DOUBT_S = 2.0
_CORRECTION_S = 3.0
_STRAGGLER_GONE_S = 20.0
# How long a message waits for a node's report: one that names a rank, and one that does not.
_AWAIT_NAMED_S, _AWAIT_UNNAMED_S = 1.5, 10.0
# By then a rank that holds the GIL has been read from outside, if it can be.
_FIRST_READ_S = 12.0
# Nodes see the same standstill begin at slightly different times.
SKEW_S = 2.0
_NEARLY_STILL_S = 3.0
_MOST_PLACES = 64


class Effect(Enum):
    TELL = "tell"  # a stall, a crash or a straggler, or a correction of one
    GRADE = "grade"  # what was told has another severity now
    CLEAR = "clear"
    PAUSE = "pause"  # a wait that is no fault yet
    ABORT = "abort"
    DESYNC = "desync"  # the job runs on with its ranks out of step


class Pause(NamedTuple):
    since: float
    # Where the awaited rank is, once the pause has been told.
    place: object = None


@dataclass(frozen=True, slots=True)
class State:
    # The incident that the log has, whichever node has told it; since when; and whether it is being ended.
    told: Verdict | None = None
    told_at: float = 0.0
    ordered: bool = False
    # The kind and culprits of the latest verdict, if that is an incident, and since when they are the same.
    candidate: object = None
    candidate_since: float = 0.0
    # Since when there has been some incident, and since when one has waited for a report.
    alarmed_since: float | None = None
    held_since: float | None = None
    pause: Pause | None = None
    # The longest pause so far at each place.
    pauses: tuple[tuple[object, float], ...] = ()
    # For how long the present wait has been still, and the longest such wait that has cleared.
    still_s: float = 0.0
    longest_still_s: float = 0.0
    # Some node has told that ranks are out of step, which is told only once.
    out_of_step: bool = False


def heard(state: State, told: Verdict | None, ordered: bool, now: float) -> State:
    """Returns the state after another node has told this verdict, or with None has cleared it."""
    return replace(state, told=told, ordered=ordered, told_at=state.told_at if state.told else now)


def step(state: State, findings: Findings, now: float, last: bool) -> tuple[State, list[Effect]]:
    """Returns the next state, and what to do now.

    `last` says that there will be no later verdict to wait for.
    """
    is_out_of_step = findings.verdict.out_of_step is not None and not state.out_of_step
    state = _learn(replace(state, out_of_step=True) if is_out_of_step else state, findings)
    if not findings.speaks:
        return state, []
    state = _time(state, findings, now)
    job, verdict, told = findings.job, findings.verdict, state.told
    state, effects = _pause(state, job, verdict, now)
    effects += [Effect.DESYNC] * is_out_of_step
    if told and _has_cleared(state, told, job, verdict, now, last):
        state, told = replace(state, told=None, ordered=False), None
        effects.append(Effect.CLEAR)
    if _is_news(state, job, verdict, now, last):
        is_new = told is None or bool(told.lags and not verdict.lags)
        return replace(state, told=verdict, told_at=now if is_new else state.told_at), [*effects, Effect.TELL]
    if told is None or state.ordered:
        return state, effects
    if (
        told.hangs
        and (verdict.stalls or verdict.hangs)
        and verdict.severity != told.severity
        and now - state.candidate_since >= STEADY_S
    ):
        graded = replace(told, severity=verdict.severity, activity=verdict.activity, proof=verdict.proof)
        return replace(state, told=graded), [*effects, Effect.GRADE]
    left_s, is_steady = abort_in_s(state, findings, now), now - state.candidate_since >= STEADY_S
    if left_s is not None and left_s <= 0 and not findings.awaited and is_steady:
        return replace(state, ordered=True), [*effects, Effect.ABORT]
    return state, effects


def abort_in_s(state: State, findings: Findings, now: float) -> float | None:
    """Returns the time until the job is ended, or None if it will not be.

    A message always comes first, by as much as the limit is above the stall threshold.
    """
    limits, left_s = findings.job.limits, findings.verdict.abort_in_s
    if left_s is None or limits.abort_s is None or findings.remembered or not state.told or state.told.lags:
        return None
    return max(left_s, limits.abort_s - limits.stall_s - SKEW_S - (now - state.told_at))


def _learn(state: State, findings: Findings) -> State:
    verdict = findings.verdict
    if verdict.activity is Activity.STILL and not findings.remembered:
        return replace(state, still_s=max(state.still_s, verdict.still_s or 0.0))
    if verdict.kind in (VerdictKind.HEALTHY, VerdictKind.STRAGGLER) and state.still_s and not state.ordered:
        went_on = all(rank.state not in _FAILED for rank in findings.job.ranks)
        return replace(
            state, still_s=0.0, longest_still_s=max(state.longest_still_s, state.still_s * went_on)
        )
    return state


_FAILED = (RankState.CRASHED, RankState.CANCELLED)


def _time(state: State, findings: Findings, now: float) -> State:
    verdict = findings.verdict
    if not verdict.is_incident:
        since = now if state.candidate else state.candidate_since
        return replace(state, candidate=None, candidate_since=since, alarmed_since=None, held_since=None)
    candidate = verdict.kind, _named(verdict)
    unread = not verdict.culprits and any(map(_is_about_to_be_read, findings.job.ranks))
    return replace(
        state,
        candidate=candidate,
        candidate_since=state.candidate_since if candidate == state.candidate else now - findings.took_s,
        alarmed_since=state.alarmed_since or now,
        held_since=(state.held_since or now) if findings.awaited or unread else None,
    )


def _named(verdict: Verdict) -> set[object]:
    """Returns the culprits, in this world and in others."""
    elsewhere = ((one.run, one.attempt, one.rank) for one in verdict.outsiders if one.part is Part.CULPRIT)
    return {*verdict.culprits, *elsewhere}


def _is_about_to_be_read(rank: RankSnapshot) -> bool:
    is_new = (rank.data_age_s or 0.0) < _FIRST_READ_S
    return rank.state is RankState.SILENT and not rank.records_current and is_new


def _has_cleared(state: State, told: Verdict, job: Job, verdict: Verdict, now: float, last: bool) -> bool:
    steady_s = now - state.candidate_since
    if told.kind is VerdictKind.STRAGGLER:
        # A job that ends or pauses has not got faster.
        running = all(rank.state is RankState.RUNNING for rank in job.ranks)
        return running and verdict.kind is VerdictKind.HEALTHY and steady_s >= _STRAGGLER_GONE_S
    # A crash soon after a stall has ended is another incident.
    if verdict.kind is VerdictKind.CRASHED and has_gone_on(job, told):
        return True
    # While the same ranks are awaited, their moving again only lowers the severity.
    waits_on = not set(verdict.awaited).isdisjoint(told.awaited) or (verdict.stalls and not verdict.awaited)
    if verdict.is_hang_or_crash or waits_on or any(r.state in (*_FAILED, RankState.LOST) for r in job.ranks):
        return False
    return last or steady_s >= STEADY_S


def _is_news(state: State, job: Job, verdict: Verdict, now: float, last: bool) -> bool:
    told, steady_s, slow = state.told, now - state.candidate_since, verdict.kind is VerdictKind.STRAGGLER
    limit_s = _AWAIT_NAMED_S if verdict.culprits else _AWAIT_UNNAMED_S
    is_held = state.held_since is not None and now - state.held_since <= limit_s and not last
    if not verdict.is_incident or is_held or (slow and told and told.is_hang_or_crash):
        return False
    if told is None or (told.kind is VerdictKind.STRAGGLER and not slow):
        # The launcher is about to end the job, and with it the log.
        crash = verdict.kind is VerdictKind.CRASHED and verdict.confidence is Confidence.CERTAIN
        doubted_s = now - (state.alarmed_since or now) if told is None else 0
        return (
            last
            or (crash and bool(verdict.culprits))
            or steady_s >= STEADY_S
            or doubted_s >= _LONGEST_DOUBT_S
        )
    # What follows the first failure is its aftermath, unless the first message could name nobody.
    failed = any(rank.state in _FAILED for rank in job.ranks)
    names_more = bool(_named(verdict) - _named(told)) and not (failed and (told.culprits or told.outsiders))
    # The first rank to raise was named, and the others have since raised the same.
    names_none = bool(verdict.failed_alike and told.culprits and not told.hangs)
    return (names_more or names_none) and (last or steady_s >= (_STRAGGLER_GONE_S if slow else _CORRECTION_S))


def _pause(state: State, job: Job, verdict: Verdict, now: float) -> tuple[State, list[Effect]]:
    """Tells a pause once. At the same place the next is told only if it lasts twice as long, or alerts."""
    pause, pauses = state.pause, dict(state.pauses)
    if verdict.kind is not VerdictKind.PAUSED:
        return replace(state, pause=None), []
    ranks = [rank for rank in job.ranks if rank.exiting or not rank.ending]
    waited_s = verdict.waited_s or min((rank.quiet_s or 0.0 for rank in ranks), default=0.0)
    if pause is None:
        return replace(state, pause=Pause(now)), []
    if pause.place is not None:
        pauses[pause.place] = max(waited_s, pauses.pop(pause.place, 0.0))
        return replace(state, pauses=tuple(pauses.items())[-_MOST_PLACES:]), []
    is_meant = verdict.excuse or (
        not verdict.stalls and any(r.excuse or waits_for_commands(r) for r in ranks)
    )
    # A world of one rank, or an actor, that pauses is no news unless other worlds have a part in that.
    is_among_worlds = verdict.outsiders or all_stand_still(job)
    is_meant = bool(verdict.excuse if is_among_worlds else is_meant or job.world_size == 1)
    if is_meant or not ranks or now - pause.since < STEADY_S:
        return state, []
    # A rank that stopped a moment after the others began to wait gets no PAUSED just before its STALL.
    still_s = verdict.still_s or 0.0
    is_nearly_still = still_s > waited_s / 2 or (still_s > 0 and not any(rank.working for rank in ranks))
    # Nor is a member said to be outside the job just before its agent is heard.
    is_nearly_still |= any(one.rank is None for one in verdict.outsiders)
    if verdict.activity is Activity.MOVING and is_nearly_still and now - pause.since < _NEARLY_STILL_S:
        return state, []
    # A rank that works is seen at many lines, all called from the same outer ones.
    awaited = next((rank for rank in ranks if rank.rank in verdict.awaited[:1]), ranks[0])
    place = tuple(users_frames(awaited.stack)[-2:])
    if waited_s < 2 * pauses.get(place, 0.0) and not verdict.severity:
        return state, []
    return replace(state, pause=pause._replace(place=place)), [Effect.PAUSE]
