"""Gives a verdict that names no rank the failure that its source could not tie to one."""

from dataclasses import replace

from fr_otel.diagnosis.causes import AFTER_SIGNAL, cause
from fr_otel.diagnosis.error_causes import cause_in
from fr_otel.model.log import Failure
from fr_otel.model.verdict import Cause, Confidence, Verdict, VerdictKind

_AFTER_SIGNAL = {
    **AFTER_SIGNAL,
    "SIGHUP": "its terminal was closed, and nohup does not shield torchrun: use tmux, setsid or a scheduler",
    "SIGTERM": "find who ended it: the scheduler, a parent process, or the failure of another node",
    "SIGINT": "that is Ctrl-C; next time a job is stuck, run `fr-otel attach` before you end it",
}
_LAST_LINES = "read the job's last lines before this one, in its standard error and in the other nodes' logs"


def with_unplaced(verdict: Verdict, failure: Failure | None) -> Verdict:
    if failure is None or verdict.culprits or verdict.mismatch or verdict.failed_alike or verdict.cause:
        return verdict
    found = cause_in(failure.error, failure.seen)
    if found is None and failure.raised:
        found = cause("exception", failure.seen)
    elif found is None and failure.seen:
        found = Cause(evidence=failure.seen, advice=_AFTER_SIGNAL.get(failure.signal or "", _LAST_LINES))
    kind = VerdictKind.CRASHED if failure.crashed else verdict.kind
    return replace(verdict, kind=kind, confidence=Confidence.INFERRED, reason=failure.reason, cause=found)
