"""Weighs the verdict that fr-otel wrote into a log against what the log's other lines show."""

from dataclasses import replace

from fr_otel.diagnosis import causes
from fr_otel.diagnosis.summary_line import read_summary
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Cause, Verdict, VerdictKind


def prefer_told(job: Job, own: Verdict) -> Verdict:
    """The agent saw more than any line shows, so its verdict stands unless only the lines name a rank."""
    told = job.told and read_summary(job.told.summary)
    if not (job.told and told):
        return own
    if told.kind in (VerdictKind.STRAGGLER, VerdictKind.PAUSED):
        if own.kind is not VerdictKind.UNKNOWN or own.stalls or job.failure:
            return own
    elif own.culprits and not told.culprits:
        return own
    rows = {label: " ".join(lines) for label, lines in job.told.rows}
    found = replace(told.cause or Cause(), evidence=rows.get("cause", ""), advice=rows.get("next", ""))
    if found.name in causes.NAMES:
        found = causes.cause(found.name, found.evidence, domain=found.domain, advice=found.advice)
    else:
        found = replace(found, name=Cause().name)
    return replace(told, cause=found if told.alarming else None, retold=True)
