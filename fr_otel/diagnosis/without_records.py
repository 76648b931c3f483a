"""What a job that is known only from its log or its stacks lacks: a rank for each failure, and any health."""

from dataclasses import replace

from fr_otel.diagnosis.causes import AFTER_SIGNAL, cause
from fr_otel.diagnosis.error_causes import cause_in
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import is_leaving
from fr_otel.model.log import Failure
from fr_otel.model.snapshot import RankState, Source
from fr_otel.model.verdict import Cause, Confidence, Verdict, VerdictKind

_AFTER_SIGNAL = {
    **AFTER_SIGNAL,
    "SIGHUP": "its terminal was closed, and nohup does not shield torchrun: use tmux, setsid or a scheduler",
    "SIGTERM": "find who ended it: the scheduler, a parent process, or the failure of another node",
    "SIGINT": "that is Ctrl-C; next time a job is stuck, run `fr-otel attach` before you end it",
}
_NEXT_TIME = (
    "next time set FR_OTEL=1, or TORCH_FR_BUFFER_SIZE=2000 TORCH_NCCL_DUMP_ON_TIMEOUT=1 and keep the dumps; "
    "while a job is stuck, run `fr-otel attach`"
)
_WHERE = (
    "read the culprit's last lines; to see where it stands next time, set FR_OTEL=1, "
    "or run `fr-otel attach` while the job is stuck"
)
_ALL_NODES = "run `fr-otel attach --save DIR` on every node, and then `fr-otel diagnose DIR`"
_AGAIN = "attach again in a minute to see whether anything moves; with FR_OTEL=1 the ops are on record too"
_LAST_LINES = "read the job's last lines before this one, in its standard error and in the other nodes' logs"


def nothing_waits(indexed: IndexedJob) -> Verdict:
    """Gives the verdict where a log or stacks show no wait. It is never healthy, since they can miss one."""
    ranks = [rank for rank in indexed.ranks.values() if rank.stack]
    gone = sum(rank.state is RankState.ENDED for rank in indexed.ranks.values())
    unknown = Verdict(VerdictKind.UNKNOWN, Confidence.INFERRED, missing=indexed.missing)
    stopped = tuple(rank.rank for rank in indexed.ranks.values() if rank.state is RankState.STOPPED)
    if 0 < len(stopped) < len(indexed.ranks):
        return replace(unknown, kind=VerdictKind.UNRESPONSIVE, culprits=stopped)
    if any(map(indexed.moving, indexed.ranks)):
        return replace(unknown, reason="the ranks moved between the two looks, so the job may not be stuck")
    if (
        gone
        and ranks
        and (all(map(is_leaving, ranks)) or len(ranks) < gone)
        and not any(r.working for r in ranks)
    ):
        culprits, reason = tuple(rank.rank for rank in ranks), "the other ranks of its host have ended"
        return replace(unknown, kind=VerdictKind.ABSENT, culprits=culprits, reason=reason)
    no_failure = "the log has no timeout, and no error that is known to have ended a process"
    return replace(unknown, reason="no rank is seen to wait for another" if ranks else no_failure)


def how_to_see_more(indexed: IndexedJob, verdict: Verdict) -> str:
    """The advice where the cause is not known."""
    if indexed.job.source is Source.LOG:
        return _WHERE if verdict.culprits else _NEXT_TIME
    if verdict.culprits:
        return "read the culprit's stack to see what holds it up; the other ranks only wait"
    return _ALL_NODES if indexed.missing else _AGAIN


def with_unplaced(verdict: Verdict, failure: Failure | None) -> Verdict:
    """Gives a verdict that names no rank the failure that the log could not tie to one."""
    if failure is None or verdict.culprits or verdict.mismatch or verdict.failed_alike or verdict.cause:
        return verdict
    found = cause_in(failure.error, failure.seen)
    if found is None and failure.raised:
        found = cause("exception", failure.seen)
    elif found is None and failure.seen:
        found = Cause(evidence=failure.seen, advice=_AFTER_SIGNAL.get(failure.signal or "", _LAST_LINES))
    kind = VerdictKind.CRASHED if failure.crashed else verdict.kind
    return replace(verdict, kind=kind, confidence=Confidence.INFERRED, reason=failure.reason, cause=found)
