"""Tells an incident: in the job's log, to the other nodes, and to whoever else the user has named."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fr_otel import stderr
from fr_otel.agent.cluster.other_nodes import OtherNodes, is_among_first_nodes
from fr_otel.agent.cluster.posts import Told, as_told
from fr_otel.agent.failures import Failures
from fr_otel.agent.incident import abort
from fr_otel.agent.incident.debounce import News, NewsFilter, is_hang_or_crash, is_incident
from fr_otel.agent.incident.findings import UNDIAGNOSED, Findings
from fr_otel.agent.incident.incident_metrics import IncidentMetrics
from fr_otel.agent.incident.last_line import LastLine
from fr_otel.agent.incident.notices import Notices
from fr_otel.agent.incident.notifier import Notifier
from fr_otel.agent.incident.saver import Saver
from fr_otel.agent.outside import Outside
from fr_otel.agent.telemetry import Telemetry
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.summary_line import summary_line
from fr_otel.messages.as_json import as_json
from fr_otel.messages.verdict_words import aborted, bare_message, cleared, ended, explain
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import Verdict
from fr_otel.runfolder.layout import SavedVerdict

# How long a message waits for a node's report: one that names a rank, and one that does not.
_AWAIT_NAMED_S, _AWAIT_UNNAMED_S = 1.5, 10.0
# By then a rank that holds the GIL has been read from outside, if it can be.
_FIRST_READ_S = 12.0
_MOST_LINES = 60


class IncidentReporter:
    """Holds the current incident: what was told of it, since when, and by whom. Ticks update it."""

    def __init__(
        self,
        saver: Saver,
        others: OtherNodes,
        telemetry: Telemetry,
        notifier: Notifier,
        failures: Failures,
        outside: Outside,
    ) -> None:
        # The latest message of any node's.
        self.latest: Told | None = None
        # Whether it was this node that told it.
        self.told_here = False
        self._saver = saver
        self._others = others
        self._telemetry = telemetry
        self._notifier = notifier
        self._failures = failures
        self._outside = outside
        self._news = NewsFilter()
        self._notices = Notices()
        self.last_line = LastLine()
        self._metrics = IncidentMetrics(saver.evidence.agent)
        # The verdict that this node's log has, and that still holds.
        self._logged: Verdict | None = None
        self._awaited_since: float | None = None
        self._began_at = 0.0
        self._trace_id: int | None = None
        # The webhook has heard of a hang or a straggler, and is owed its end.
        self._owes_post = False

    @property
    def told(self) -> Verdict | None:
        return self._news.told

    def samples(self, own: Job, findings: Findings) -> Iterator[Sample]:
        yield from self._saver.evidence.samples()
        yield from self._metrics.samples(own, self.latest, findings.covers_the_job)

    def is_pending(self, verdict: Verdict) -> bool:
        return self._news.is_pending(verdict)

    def is_told(self, verdict: Verdict) -> bool:
        return _same(verdict, self.told)

    @property
    def others_have_news(self) -> bool:
        view = self._others.view
        verdict = view and view.merged and view.merged.verdict
        return self._others.told != self.latest or bool(verdict and self.is_pending(verdict))

    def awaits_other_nodes(self, findings: Findings) -> bool:
        """At the end: whether their reports, or the leader, may still add a name."""
        told, local, verdict = self.told, findings.local, findings.verdict
        if not local.missing or (told and findings.remembered and told.culprits):
            return False
        if is_hang_or_crash(local):
            named = findings.speaks and verdict.culprits and not findings.awaited
            return not ((told and told.culprits and not told.lags) or named)
        return told is not None and findings.speaks and is_incident(verdict)

    def tell(self, own: Job, findings: Findings, now: float, last: bool) -> bool:
        """Returns whether there was news. `own` has this node's ranks. `last`: no later verdict will come."""
        latest = self.latest
        self._hear(own, now)
        job, verdict, before = findings.job, findings.verdict, self.told
        speaks = findings.speaks
        if last and not speaks and not findings.remembered:
            # The leader has not answered in time, and this node's log is about to end.
            view, job, verdict = self._others.view, own, findings.local
            lone = bool(verdict.culprits) or not (view and view.following)
            speaks = lone if is_hang_or_crash(verdict) else before is not None and before.hangs
        # Not knowing is no recovery.
        if speaks and verdict is not UNDIAGNOSED:
            news = self._news.consider(job, verdict, now, last, hold=self._holds_back(findings, now))
            if news is News.INCIDENT:
                self._tell_incident(own, job, verdict, now, before)
            elif news is News.CLEARED and before:
                lines = cleared(job, before, now - self._began_at).lines()
                self._publish(job, verdict, lines, aloud=self._logged is not None, cleared=True)
                self._post_end(lines)
            elif not (self.latest and self.latest.aborts) and abort.is_due(
                findings, before, now - self._began_at
            ):
                self._order_abort(job, verdict)
        if last and self.told and not any(rank.exiting for rank in own.ranks):
            self._post_end(ended(own, self.told).lines())
        self._notices.consider(own, findings, now)
        self.last_line.consider(own, findings.verdict, last)
        return self.latest is not latest

    def _holds_back(self, findings: Findings, now: float) -> bool:
        unread = not findings.verdict.culprits and any(map(_is_about_to_be_read, findings.job.ranks))
        waits = (findings.awaited or unread) and is_incident(findings.verdict)
        self._awaited_since = (self._awaited_since or now) if waits else None
        limit_s = _AWAIT_NAMED_S if findings.verdict.culprits else _AWAIT_UNNAMED_S
        return waits and now - (self._awaited_since or now) <= limit_s

    def _hear(self, own: Job, now: float) -> None:
        """Take on the leader's latest message, and repeat it if this node has rank 0 or a culprit."""
        told = self._others.told
        if told is None or told == self.latest:
            return
        self._began_at = self._began_at if self.told else now
        self.latest, self.told_here, verdict = told, False, told.message.verdict
        self._news.adopt(None if told.cleared else verdict)
        self._saver.save_outcome(told)
        if told.cleared or told.aborts:
            aloud = self._logged is not None
        else:
            aloud = (told.names_any(own) or own.ranks[0].rank == 0) and not _same(verdict, self._logged)
        if aloud:
            self._logged = None if told.cleared else verdict
            summary = () if told.cleared or told.aborts else (summary_line(verdict),)
            stderr.say(*told.message.lines[: 1 if told.aborts else _MOST_LINES], *summary)
        if aloud and not told.aborts:
            self._saver.save_message(told.message)

    def _tell_incident(
        self, own: Job, job: Job, verdict: Verdict, now: float, before: Verdict | None
    ) -> None:
        is_new = before is None or bool(before.lags and not verdict.lags)
        self._began_at = now if is_new else self._began_at
        if job.partial and (problem := self._others.store_problem):
            job = replace(job, notes=(*job.notes, problem))
        job = replace(job, location=None) if self._saver.evidence.failing else job
        message, self._trace_id = bare_message(job, verdict), None
        with self._failures.guard("spans"):
            self._trace_id = self._telemetry.trace_of(verdict)
        limits = job.limits
        left_s = limits.abort_s and limits.abort_s - limits.stall_s - (now - self._began_at)
        with self._failures.guard("tell"):
            trace_id = f"{self._trace_id:032x}" if self._trace_id else None
            abort_in_s = left_s if abort.could_end(job, verdict) else None
            message = explain(job, verdict, trace_id=trace_id, abort_in_s=abort_in_s)
        # Nodes that see only themselves would all say the same, unless it is about one of their ranks.
        is_here = any(rank.rank in verdict.culprits for rank in own.ranks)
        self._publish(
            job, verdict, message.lines(), aloud=not job.partial or is_here or is_among_first_nodes(own)
        )
        if is_new and _acts_for_the_job(own, job, verdict):
            self._owes_post = verdict.hangs or bool(verdict.lags)
            self._notifier.post(message.lines())
            self._notifier.run(partial(as_json, job, verdict))
            if not verdict.lags:
                self._metrics.count(verdict)

    def _order_abort(self, job: Job, verdict: Verdict) -> None:
        lines = aborted(job, verdict).lines()
        self._set_latest(job, SavedVerdict(self._outside.now_ns(), verdict, tuple(lines)), aborts=True)
        stderr.say(lines[0])
        with self._failures.guard("export"):
            self._telemetry.log(verdict, lines, self._trace_id)
        self._post_end(lines[:1])

    def _post_end(self, lines: list[str]) -> None:
        if self._owes_post:
            self._owes_post = False
            self._notifier.post(lines)

    def _publish(
        self, job: Job, verdict: Verdict, lines: list[str], aloud: bool, cleared: bool = False
    ) -> None:
        saved = SavedVerdict(self._outside.now_ns(), verdict, tuple(lines))
        self._saver.save_message(saved)
        self._set_latest(job, saved, cleared=cleared)
        if aloud:
            self._logged = None if cleared else verdict
            stderr.say(*lines, *(() if cleared else (summary_line(verdict),)))
            with self._failures.guard("export"):
                self._telemetry.log(verdict, lines, self._trace_id)

    def _set_latest(
        self, job: Job, message: SavedVerdict, cleared: bool = False, aborts: bool = False
    ) -> None:
        self.told_here = True
        number = self.latest.number + 1 if self.latest else 1
        self.latest = replace(as_told(number, job, message), cleared=cleared, aborts=aborts)
        self._others.tell(self.latest)
        self._saver.save_outcome(self.latest)


def _is_about_to_be_read(rank: RankSnapshot) -> bool:
    is_new = (rank.data_age_s or 0.0) < _FIRST_READ_S
    return rank.state is RankState.SILENT and not rank.records_current and is_new


def _same(verdict: Verdict, other: Verdict | None) -> bool:
    return other is not None and (verdict.kind, verdict.culprits) == (other.kind, other.culprits)


def _acts_for_the_job(own: Job, job: Job, verdict: Verdict) -> bool:
    """Where nodes cannot agree on a leader, it is the first that is not known to be lost."""
    lost = {rank.rank for rank in job.ranks if rank.state is RankState.LOST}
    first = next(rank for rank in range(len(lost) + 1) if rank not in lost)
    # By the time of a hang at exit, the other nodes have gone.
    exits = any(
        rank.exiting and rank.rank in verdict.culprits for rank in own.ranks
    ) and is_among_first_nodes(own)
    return (
        not job.partial or len(job.ranks) - len(lost) > len(own.ranks) or own.ranks[0].rank == first or exits
    )
