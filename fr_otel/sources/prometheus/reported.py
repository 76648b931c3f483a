"""The agents' verdict, as their last reports have it. Pure.

Raises ValueError on labels that no agent writes.
"""

from collections.abc import Sequence

from fr_otel.catalog import state as gauges
from fr_otel.catalog import timing
from fr_otel.catalog.state import JobState
from fr_otel.diagnosis.indexed_job import DEAD
from fr_otel.model.snapshot import RankSnapshot, RankState
from fr_otel.model.verdict import (
    Activity,
    Cause,
    Confidence,
    Domain,
    OutOfStep,
    Proof,
    Severity,
    Verdict,
    VerdictKind,
)
from fr_otel.sources.prometheus.ranks import Report
from fr_otel.text import parse_rank_ranges, printable

_OVER = (JobState.ENDED, JobState.CANCELLED, JobState.KILLED, JobState.CRASHED)
_INCIDENTS = (JobState.STALLED, JobState.KILLED, JobState.CRASHED)
_WHY_CALM = {JobState.ENDED: "the job has ended", JobState.CANCELLED: "the job was cancelled"}
_ENDED = Verdict(VerdictKind.HEALTHY, Confidence.INFERRED, reason=_WHY_CALM[JobState.ENDED])
_SILENT = Verdict(
    VerdictKind.UNKNOWN,
    Confidence.INFERRED,
    reason="a node stopped reporting with no ending, as when a memory limit kills its pod",
)


def _state(report: Report) -> JobState:
    return JobState(report.all(gauges.JOB_STATE)[0].labels["state"])


def _weight(report: Report) -> tuple[object, ...]:
    """Ranks a report. Of agents that see the whole job the newest wins, and else the one that says most."""
    state, about = _state(report), report.all(gauges.JOB_STATE)[0].labels
    current = report.lost_s is None and state not in _OVER
    if current and report.all(gauges.WHOLE_JOB):
        return True, report.clock_s
    incident = state in _INCIDENTS
    is_named = incident and bool(about["rank"])
    return False, incident, is_named, current, state is JobState.PAUSED, report.clock_s


def speaker(reports: Sequence[Report]) -> Report | None:
    """Returns the report whose verdict is the job's, or None if the job's release exports no state."""
    return max((report for report in reports if report.all(gauges.JOB_STATE)), key=_weight, default=None)


def agents_verdict(report: Report, reports: Sequence[Report]) -> Verdict:
    """Returns the verdict in `report`, which is the speaker among `reports`."""
    state, (first, *_) = _state(report), report.all(gauges.JOB_STATE)
    about = first.labels
    silent = any(
        one.lost_s is not None and one.all(gauges.JOB_STATE) and _state(one) not in _OVER for one in reports
    )
    if state not in _INCIDENTS and silent and (report.lost_s is not None or state in _OVER):
        # Another node's good end speaks for the job, whose last scrape may have been missed.
        ended = any(one.all(gauges.JOB_STATE) and _state(one) is JobState.ENDED for one in reports)
        return _ENDED if ended else _SILENT
    judged = next(
        (s.labels for s in report.all(gauges.VERDICT) if s.labels["verdict"] == about["verdict"]), {}
    )
    roles = {s.labels["role"]: parse_rank_ranges(s.labels["ranks"]) for s in report.all(gauges.JOB_RANKS)}
    waits = state in (JobState.PAUSED, JobState.STALLED)
    return Verdict(
        kind=VerdictKind(about["verdict"]),
        confidence=Confidence(judged.get("confidence", Confidence.INFERRED)),
        culprits=roles.get("culprits", ()),
        awaited=roles.get("awaited", ()),
        waiting=roles.get("waiting", ()),
        suspects=roles.get("suspects", ()),
        proof=Proof(judged["proof"]) if judged.get("proof") else None,
        activity=Activity(judged["activity"]) if judged.get("activity") else None,
        severity=Severity(about["severity"]) if about["severity"] else None,
        waited_s=max(report.clock_s - first.value, 0) if waits else None,
        out_of_step=OutOfStep(roles.get(state.value, ()), "") if state is JobState.OUT_OF_STEP else None,
        reason=_WHY_CALM.get(state, ""),
        cause=_cause(about, reports if state is JobState.SLOW else ()) if about["cause"] else None,
    )


def _cause(about: dict[str, str], with_costs: Sequence[Report]) -> Cause:
    costs = [cost for report in with_costs for cost in report.all(timing.COST)][:4]
    shares = (f"rank {int(cost.labels['rank'])} costs {cost.value:.0%} of the job's time; " for cost in costs)
    evidence = "".join(shares) + "the job's log has the evidence"
    name, advice = printable(about["cause"], 60), printable(about["advice"], 400)
    return Cause(name, Domain(about["domain"]), evidence, advice)


def notes(report: Report, reports: Sequence[Report]) -> list[str]:
    """Returns what limits the speaker's verdict."""
    found = [
        f"{int(series.value)} ranks are {printable(series.labels['role'], 20)}, and only the first are listed"
        for series in report.all(gauges.JOB_RANKS)
        if series.value > len(parse_rank_ranges(series.labels["ranks"]))
    ]
    # The store goes with the job, so the last reports of a job that is over prove nothing about it.
    if not any(one.all(gauges.WHOLE_JOB) or one.all(gauges.ATTEMPT_END) for one in reports):
        found.append(f"the nodes cannot reach each other: this is what {printable(report.agent, 100)} sees")
    return found


def aftermath(report: Report, ranks: Sequence[RankSnapshot]) -> str | None:
    """Returns what came of a hang that is over."""
    state, gone = _state(report), all(rank.state in (*DEAD, RankState.LOST) for rank in ranks)
    if not (state is JobState.KILLED or (state is JobState.STALLED and gone and report.lost_s is not None)):
        return None
    timed_out = any(record.error == "timed out" for rank in ranks for record in rank.records)
    aborted = any(rank.ending and rank.ending.signal == "SIGABRT" for rank in ranks)
    return "failed" if timed_out or aborted else "killed"
