"""What is left of a verdict when it rests on a log, from which any line may be missing."""

from dataclasses import replace

from fr_otel.diagnosis.explain import with_cause
from fr_otel.diagnosis.from_stacks import by_stacks
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.told import prefer_told
from fr_otel.diagnosis.unplaced import with_unplaced
from fr_otel.model.verdict import Cause, Confidence, Verdict, VerdictKind

_NEXT_TIME = (
    "next time set FR_OTEL=1, or TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 and keep the dumps; "
    "while a job is stuck, run `fr-otel attach`"
)
_WHERE = (
    "read the culprit's last lines; to see where it stands next time, set FR_OTEL=1, "
    "or run `fr-otel attach` while the job is stuck"
)
_NO_LINE = "a rank of which this log shows no op may be the cause, or its lines may only be missing"


def from_a_log(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    return prefer_told(indexed.job, _from_its_lines(indexed, verdict))


def _from_its_lines(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    if not verdict.stalls and verdict.kind is not VerdictKind.CRASHED:
        # Tracebacks after a Ctrl-C show where the ranks stood.
        verdict = by_stacks(indexed) if any(rank.stack for rank in indexed.ranks.values()) else verdict
    verdict = _as_far_as_shown(indexed, verdict)
    verdict = with_unplaced(verdict, indexed.job.failure)
    if verdict.cause and verdict.cause.name == Cause().name:
        return verdict
    verdict = with_cause(indexed, verdict)
    if verdict.cause and verdict.cause.name == "op_mismatch" and verdict.kind is VerdictKind.CRASHED:
        return replace(verdict, reason="torch found that ranks disagree, and its error names both sides")
    if not verdict.cause or verdict.cause.name != Cause().name:
        return verdict
    if verdict.kind is VerdictKind.CRASHED and (
        verdict.culprits or verdict.failed_alike or indexed.job.failure
    ):
        return verdict
    return replace(verdict, cause=replace(verdict.cause, advice=_WHERE if verdict.culprits else _NEXT_TIME))


def _undecided(verdict: Verdict, suspects: tuple[int, ...], reason: str) -> Verdict:
    keeps_kind = verdict.kind is VerdictKind.CRASHED or verdict.mismatch
    waiting = {rank for stall in verdict.stalls for rank in stall.waiting} or verdict.waiting
    return replace(
        verdict,
        kind=verdict.kind if keeps_kind else VerdictKind.UNKNOWN,
        confidence=Confidence.INFERRED,
        culprits=(),
        waiting=tuple(sorted(waiting)),
        suspects=suspects,
        waits_for=(),
        reason=reason,
        cause=None,
    )


def _as_far_as_shown(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    kind, culprits = verdict.kind, verdict.culprits
    if kind is VerdictKind.CRASHED:
        return (
            verdict
            if culprits or verdict.failed_alike
            else _undecided(verdict, verdict.suspects, _lost_a_peer(indexed))
        )
    if not (verdict.stalls or culprits):
        reason = "the log shows no rank's timeout, and no error that is known to have ended a rank"
        return _undecided(verdict, verdict.suspects, verdict.reason if verdict.waiting else reason)
    verdict = replace(verdict, confidence=Confidence.INFERRED)
    if verdict.mismatch:
        agreeing = len(verdict.mismatch.sides[-1].ranks)
        if culprits and indexed.missing and 2 * agreeing < indexed.world_size:
            return _undecided(verdict, culprits, "most ranks have no line in this log")
        return verdict
    if kind is VerdictKind.UNKNOWN:
        idle = [rank for rank in verdict.suspects if rank in indexed.ranks]
        reason = _NO_LINE if indexed.missing else "the log does not say which ranks the op needs"
        return _undecided(verdict, tuple(sorted({*idle, *indexed.missing})), reason)
    ranks = [indexed.ranks.get(rank) for rank in culprits]
    if not all(ranks):
        return _undecided(verdict, indexed.missing, _NO_LINE)
    if kind is VerdictKind.UNRESPONSIVE:
        reason = (
            "ranks timed out in different ops of one group, as after a skipped op or one of unequal sizes"
        )
        return _undecided(verdict, culprits, reason)
    by_elimination = verdict.stalls and not any(stall.absent for stall in verdict.stalls)
    if kind is VerdictKind.ABSENT and by_elimination:
        silent = not any(rank and (rank.groups or rank.stack) for rank in ranks)
        if indexed.job.partial or (silent and len(verdict.waiting) < indexed.world_size - 1):
            return _undecided(verdict, culprits, _NO_LINE)
        return replace(
            verdict, reason="every other rank has timed out or waits in an op, and this one does not"
        )
    return verdict


def _lost_a_peer(indexed: IndexedJob) -> str:
    return "these errors only follow from another rank's failure or the network's" + (
        ", and some ranks have no line in this log" if indexed.missing else "; look in the other nodes' logs"
    )
