"""Decides what goes into the run's folder, and when: the state every few seconds, and an incident at once."""

import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from fr_otel.agent.cluster.merge_reports import Merged
from fr_otel.agent.cluster.posts import Told
from fr_otel.agent.failures import Failures
from fr_otel.agent.incident.evidence_writer import EvidenceWriter, Update
from fr_otel.agent.incident.findings import Findings
from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict
from fr_otel.runfolder import kept_dumps
from fr_otel.runfolder.layout import (
    WRITE_EVERY_S,
    Incident,
    NodeHistory,
    NodeReport,
    RankHistory,
    SavedVerdict,
)

_LEAVING_EVERY_S = 0.4
_HISTORY_EVERY_S = 30.0
# Writing this many a second takes about 1% of a core, so a long history is written less often.
_HISTORY_RECORDS_PER_S = 250


class Saver:
    """Holds what has been saved, and when. Only the node's tick calls it."""

    def __init__(
        self,
        evidence: EvidenceWriter,
        trackers: Collection[RankTracker],
        failures: Failures,
        outside: Outside,
    ) -> None:
        self.evidence = evidence
        self._trackers = trackers
        self._failures = failures
        self._outside = outside
        self._saved_at = self._history_due_at = 0.0
        self._history_ends: object = None
        self._alarmed = False
        self._incident: Incident | None = None
        self._dumped: set[int] = set()
        self._errors = ""

    def save_message(self, message: SavedVerdict) -> None:
        self.evidence.add(("verdict", message.verdict.alarming), lambda writer: writer.write_verdict(message))

    def save_outcome(self, told: Told) -> None:
        failure = None if told.cleared else told.failure
        self.evidence.add("outcome", lambda writer: writer.write_outcome(told.message, failure))

    def save_incident(
        self, own: Job, findings: Findings, told: Verdict | None, aborted: bool, told_here: bool
    ) -> None:
        """The job as it hangs, kept up with the verdict until a rank's end would blur it."""
        job, incident = findings.job, self._incident
        if told is None or not told.hangs:
            incident = None
        elif findings.speaks or (job is not own and not job.partial):
            same = (findings.verdict.kind, findings.verdict.culprits) == (told.kind, told.culprits)
            stale = incident and (
                aborted > incident.aborted or self._outside.now_ns() - incident.time_ns > 60e9
            )
            blurred = findings.remembered or any(rank.ending and not rank.exiting for rank in own.ranks)
            # In a shared folder, what the node that told it has saved is not replaced by a later view.
            is_first = incident is None and (told_here or not blurred)
            if is_first or (stale and same and not blurred):
                incident = Incident(self._outside.now_ns(), job)
        if incident and incident.aborted != aborted:
            incident = replace(incident, aborted=aborted)
        if incident is not self._incident:
            self._incident = incident
            self.evidence.add("incident", lambda writer: writer.write_incident(incident))

    def keep_dumps(self, verdict: Verdict, told: Verdict | None, last: bool) -> bool:
        """Saves the ranks' dumps, once for an incident, and returns whether it kept any.

        After a timeout gloo shows the op as finished.
        """
        if told is None or not told.is_hang_or_crash:
            if not verdict.is_incident:
                self._dumped.clear()
            if not (last and verdict.is_hang_or_crash):
                return False
        fresh = [tracker for tracker in self._trackers if tracker.rank not in self._dumped]
        for tracker in fresh:
            self._dumped.add(tracker.rank)
            op_log = tracker.op_log
            groups = {g.name: (g.desc, g.ranks) for g in op_log.groups.by_key.values() if g.ranks}
            sites = {r.start_ns: r.site for r in (*op_log.history, *(r for r, _ in tracker.open)) if r.site}
            for recorder, dump in tracker.records.dumps.items():
                kept = kept_dumps.KeptDump(
                    tracker.rank, recorder, dump.data, tracker.hello.since_ns, groups, sites
                )
                self.evidence.add(
                    ("dump", tracker.rank, recorder), partial(kept_dumps.keep, kept=kept, environ=os.environ)
                )
        return bool(fresh)

    def save_state(
        self, report: NodeReport, merged: Merged | None, verdict: Verdict, now: float, urgent: bool
    ) -> None:
        if (errors := self._failures.log()) != self._errors:
            self._errors = errors
            self.evidence.add("errors", lambda writer: writer.write_errors(errors))
        leaving = report.finished and not any(rank.exiting for rank in report.job.ranks)
        # Ticks come every half second, a little early or late.
        due = now - self._saved_at >= (_LEAVING_EVERY_S if leaving else WRITE_EVERY_S - 0.3)
        alarmed = verdict.is_hang_or_crash
        if not (urgent or due or alarmed != self._alarmed):
            return
        self._saved_at, self._alarmed = now, alarmed
        if report.finished or (urgent and alarmed) or now >= self._history_due_at:
            self._save_history(now)
        if merged is None:
            self.evidence.update(Update(report, {}))
            return
        # A node that has ended well cannot say how those that run on will end.
        calm_end = report.finished and not verdict.is_incident
        sightings = [seen for seen in merged.sightings if seen.report.finished or not calm_end]
        report = replace(
            report,
            job=replace(report.job, ranks=(*report.job.ranks, *merged.lost)),
            peers=tuple(seen.peer for seen in sightings),
            sees_all=not (merged.job.partial or calm_end),
        )
        self.evidence.update(Update(report, {seen.peer.node: seen.data for seen in sightings}))

    def _save_history(self, now: float) -> None:
        history = NodeHistory(tuple(RankHistory(w.rank, tuple(w.op_log.history)) for w in self._trackers))
        ends = [rank.records[-1:] for rank in history.ranks]
        if ends != self._history_ends and any(ends):
            count = sum(len(rank.records) for rank in history.ranks)
            self._history_due_at = now + max(_HISTORY_EVERY_S, count / _HISTORY_RECORDS_PER_S)
            self._history_ends = ends
            self.evidence.add("history", lambda writer: writer.write_history(history))
