"""Tells a bad machine from a bug, by where and when the same kind of failure has struck before. Pure."""

import math
from collections.abc import Sequence
from dataclasses import replace

from fr_otel.model.recurrence import MEMORY_DAYS, FailedAttempt, Pattern, Recurrence
from fr_otel.model.snapshot import Job, RankSnapshot
from fr_otel.model.verdict import Cause, Confidence, Domain, Verdict, VerdictKind

AMBIGUOUS_CAUSES = ("cuda_error", "gpu_stuck")
_AMBIGUOUS_SIGNALS = ("SIGSEGV", "SIGILL", "SIGABRT")
# A host is named only if a bug that strikes ranks at random would single it out no more often than this.
# A bad GPU fails again itself, so failures on several of a host's GPUs have to show more.
_MOST_CHANCE_ON_ONE_GPU, _MOST_CHANCE = 0.25, 0.1
# A GPU runs behind its host, so one kernel's error may show in either of two steps.
_STEP_SLACK = 1
_MOST_CULPRITS, _MOST_SHOWN = 64, 4
_CONCLUSIONS = {
    Pattern.MACHINE: (Domain.MACHINE, "restart without the culprit's host, and have its GPUs tested"),
    Pattern.CODE: (
        Domain.CODE,
        "look at that step's batch and code; CUDA_LAUNCH_BLOCKING=1 finds a kernel that fails",
    ),
}


def failed_attempt(job: Job, verdict: Verdict, time_ns: int) -> FailedAttempt:
    """Returns the facts of a hang or a crash that later attempts are compared with."""
    cause, named = verdict.cause or Cause(), set(verdict.culprits or verdict.failed_alike)
    failed = [rank for rank in job.ranks if rank.rank in named]
    hosts = {rank.host for rank in failed if rank.host and verdict.culprits}
    # A rank that a signal has ended sent no last report. Those that came to wait for it know the step.
    signals = [rank.ending.signal for rank in failed if rank.ending and rank.ending.signal]
    latest = _furthest(failed if failed and not signals else job.ranks)
    size = job.world_size or len(job.ranks) or 1
    # Until another rank is seen to wait, the culprit may only be the first of many to fail.
    is_alone = verdict.confidence is Confidence.CERTAIN or bool(verdict.waiting)
    is_spared = is_alone and hosts and any(rank.host and rank.host not in hosts for rank in job.ranks)
    is_native_crash = (
        verdict.kind is VerdictKind.CRASHED
        and cause.name == Cause().name
        and any(signal in _AMBIGUOUS_SIGNALS for signal in signals)
    )
    is_open = cause.domain is Domain.UNKNOWN or cause.recurrence is not None
    return FailedAttempt(
        job.run or "",
        job.attempt or "",
        time_ns,
        cause.name,
        cause.domain.value,
        verdict.culprits[:_MOST_CULPRITS],
        tuple(sorted(hosts)),
        latest.step if latest else None,
        bool(latest and latest.step_is_counted),
        size,
        sum(rank.host in hosts for rank in job.ranks) / size if is_spared else 1.0,
        is_open and (cause.name in AMBIGUOUS_CAUSES or is_native_crash),
        tuple(rank.gpu for rank in failed[:_MOST_CULPRITS] if rank.gpu),
    )


def _furthest(ranks: Sequence[RankSnapshot]) -> RankSnapshot | None:
    return max((rank for rank in ranks if rank.step is not None), key=lambda r: r.step or 0, default=None)


def with_recurrence(job: Job, verdict: Verdict, history: Sequence[FailedAttempt], time_ns: int) -> Verdict:
    """Returns the verdict with what `history` says of its failure, and with the domain that follows."""
    if not (history and verdict.is_hang_or_crash):
        return verdict
    return _concluded(verdict, compare(failed_attempt(job, verdict, time_ns), history))


def with_saved_recurrence(job: Job, verdict: Verdict) -> Verdict:
    """Returns the verdict with what the job's agents have concluded, if that was about the same ranks."""
    saved = job.outcome
    is_same = saved is not None and saved.failure.culprits == verdict.culprits[:_MOST_CULPRITS]
    return _concluded(verdict, saved.recurrence) if saved and is_same else verdict


def _concluded(verdict: Verdict, found: Recurrence | None) -> Verdict:
    cause = verdict.cause
    if not (found and cause and cause.domain is Domain.UNKNOWN):
        return verdict
    domain, advice = _CONCLUSIONS.get(found.pattern, (cause.domain, cause.advice))
    return replace(verdict, cause=replace(cause, domain=domain, advice=advice, recurrence=found))


def compare(now: FailedAttempt, history: Sequence[FailedAttempt]) -> Recurrence | None:
    """Returns what the earlier failures say about this one, or None if none of them bears on it."""
    if not (now.is_ambiguous and now.hosts):
        return None
    since_ns = now.time_ns - MEMORY_DAYS * 86400 * 10**9
    recent = sorted((one for one in history if one.time_ns >= since_ns), key=lambda one: one.time_ns)
    alike = [one for one in recent if one.is_ambiguous]
    own = [one for one in alike if one.run == now.run]
    elsewhere = [one for one in own if one.hosts != now.hosts]
    if same := [one for one in elsewhere if one.hosts and is_same_step(one, now)]:
        return _found(
            Pattern.CODE, "the same step has failed on different hosts, so it is the code or the data", same
        )
    if elsewhere and (own[-1] is elsewhere[-1] or any(one.culprits == now.culprits for one in elsewhere)):
        return _found(
            Pattern.NOTHING,
            "this run has also failed like this on other hosts, so no host is named",
            elsewhere,
        )
    here = [one for one in alike if one.hosts == now.hosts]
    if len(now.hosts) > 1 or now.hosts_share == 1:
        return _found(Pattern.NOTHING, "no other host is seen to be spared, so no host is named", here)
    faults = [
        one
        for one in recent
        if one.hosts == now.hosts
        and one.cause in ("gpu_error", "gpu_stuck")
        and one.domain == Domain.MACHINE.value
        and not one.is_ambiguous
    ]
    if faults:
        return _found(
            Pattern.MACHINE,
            f"a GPU of {now.hosts[0]} has lately reported a fault, so it is the machine",
            faults,
        )
    return _on_one_host(now, here, own, alike)


def _on_one_host(
    now: FailedAttempt, here: list[FailedAttempt], own: list[FailedAttempt], alike: list[FailedAttempt]
) -> Recurrence | None:
    """Weighs the failures that were on this host, among this run's own and among those of all runs."""
    host = now.hosts[0]
    stepped = [one for one in here if one.step is not None and now.step is not None]
    if not stepped:
        return _found(
            Pattern.NOTHING, f"{host} has failed like this before, but the steps are not known", here
        )
    moved = [one for one in stepped if not is_same_step(one, now)]
    if not moved:
        return _found(
            Pattern.NOTHING, "the same host has failed at the same step, which a bug would do too", stepped
        )
    # Rank 0 runs code that no other rank does, and is usually on the same host each time.
    telling = [one for one in moved if one.hosts_share < 1 and not (0 in one.culprits and 0 in now.culprits)]
    if not telling:
        reason = "each time it was rank 0, or the job's only host, which a bug would explain too"
        return _found(Pattern.NOTHING, reason, moved)
    for among in (own, alike):
        repeats = _at_different_steps(now, [one for one in telling if one in among])
        tried = [one for one in among if one not in here and one.hosts_share < 1]
        if repeats and _is_beyond_chance(now, repeats, len(tried)):
            return _found(
                Pattern.MACHINE, f"{host} has failed at different steps, so it is the machine", repeats
            )
    return _found(
        Pattern.SUSPECT, f"{host} has failed like this before, but that may still be chance", telling
    )


def _found(pattern: Pattern, reason: str, earlier: list[FailedAttempt]) -> Recurrence | None:
    shown = tuple(replace(one, hosts=one.hosts[:_MOST_SHOWN]) for one in earlier[-_MOST_SHOWN:])
    return Recurrence(pattern, reason, shown) if shown else None


def is_same_step(one: FailedAttempt, other: FailedAttempt) -> bool:
    if one.step is None or other.step is None or one.step_is_counted != other.step_is_counted:
        return False
    return abs(one.step - other.step) <= _STEP_SLACK


def _is_another_step(earlier: FailedAttempt, later: FailedAttempt) -> bool:
    """Returns whether the steps surely differ. A lower count may be the same step, after a resume."""
    if not (earlier.step_is_counted or later.step_is_counted):
        return not is_same_step(earlier, later)
    is_comparable = earlier.step_is_counted and later.step_is_counted and earlier.run == later.run
    return is_comparable and (later.step or 0) > (earlier.step or 0) + _STEP_SLACK


def _at_different_steps(now: FailedAttempt, earlier: list[FailedAttempt]) -> list[FailedAttempt]:
    """Returns one failure for each other step, since a bug that repeats at its step is one event."""
    kept = [now]
    for one in reversed(earlier):
        if all(_is_another_step(one, later) for later in kept):
            kept.append(one)
    return kept[:0:-1]


def _is_beyond_chance(now: FailedAttempt, repeats: list[FailedAttempt], elsewhere: int) -> bool:
    """Returns whether so many random failures would seldom meet on one host, beside `elsewhere` others."""
    chance, limit = float(math.comb(len(repeats) + 1 + elsewhere, elsewhere)), _MOST_CHANCE_ON_ONE_GPU
    for one in repeats:
        if one.gpus == now.gpus if one.gpus and now.gpus else one.culprits == now.culprits:
            chance *= len(now.culprits) / max(min(one.world_size, now.world_size), 1)
        else:
            chance, limit = chance * max(one.hosts_share, now.hosts_share), _MOST_CHANCE
    return chance <= limit
