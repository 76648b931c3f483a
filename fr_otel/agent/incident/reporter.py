"""Carries out the state machine's effects: in the log, for the other nodes and for the user's webhook."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fr_otel import stderr
from fr_otel.agent.cluster.other_nodes import OtherNodes, is_among_first_nodes
from fr_otel.agent.cluster.posts import Told, as_told, brief
from fr_otel.agent.failures import Failures
from fr_otel.agent.incident import state
from fr_otel.agent.incident.findings import UNDIAGNOSED, Findings
from fr_otel.agent.incident.incident_metrics import IncidentMetrics
from fr_otel.agent.incident.last_line import LastLine
from fr_otel.agent.incident.notifier import Notifier
from fr_otel.agent.incident.saver import Saver
from fr_otel.agent.incident.slowed_down import SlowedDown
from fr_otel.agent.incident.state import Effect, State
from fr_otel.agent.outside import Outside
from fr_otel.agent.telemetry import Telemetry
from fr_otel.catalog.metric import Sample
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.judge import place_of
from fr_otel.diagnosis.summary_line import summary_line
from fr_otel.messages.as_json import as_json
from fr_otel.messages.verdict_words import aborted, bare_message, cleared, desync, ended, explain
from fr_otel.model.snapshot import Job, RankState
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.runfolder.layout import SavedVerdict

_MOST_LINES = 60


class IncidentReporter:
    """Holds the incident's state, and its latest message. Ticks update it."""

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
        self.state = State()
        self.last_line = LastLine()
        self._slowed_down = SlowedDown()
        self._metrics = IncidentMetrics(saver.evidence.agent)
        # The verdict that this node's log has, and that still holds.
        self._logged: Verdict | None = None
        self._heard_ns = 0
        self._trace_id: int | None = None
        # The webhook has heard of a hang or a straggler, and is owed its end.
        self._owes_post = False
        # The verdict that the metrics have, and when the diagnosis last found no hang.
        self._shown: Verdict | None = None
        self._calm_at = 0.0

    @property
    def told(self) -> Verdict | None:
        return self.state.told

    def samples(self, findings: Findings) -> Iterator[Sample]:
        yield from self._saver.evidence.samples()
        yield from self._slowed_down.samples()
        yield from self._metrics.samples(self.latest, findings.covers_the_job)

    def for_metrics(self, verdict: Verdict, now: float) -> Verdict:
        """Returns the verdict, or the one before it while a hang is so new that it may be only skew."""
        self._calm_at = self._calm_at if verdict.hangs else now
        if not (self._shown and verdict.hangs) or self.told or now - self._calm_at > 2 * state.STEADY_S:
            self._shown = verdict
        return self._shown

    def is_pending(self, verdict: Verdict) -> bool:
        return verdict.is_incident and self.told is None

    def is_told(self, verdict: Verdict) -> bool:
        return _same(verdict, self.told)

    @property
    def others_have_news(self) -> bool:
        view = self._others.view
        verdict = view and view.merged and view.merged.verdict
        return self._others.told != self.latest or bool(verdict and self.is_pending(verdict))

    def awaits_other_nodes(self, findings: Findings) -> bool:
        """Whether, at the job's end, the other nodes' reports or the leader may still add a name."""
        told, local, verdict = self.told, findings.local, findings.verdict
        if not local.missing or (told and findings.remembered and told.culprits):
            return False
        if local.is_hang_or_crash:
            named = findings.speaks and verdict.culprits and not findings.awaited
            return not ((told and told.culprits and not told.lags) or named)
        return told is not None and findings.speaks and verdict.is_incident

    def tell(self, own: Job, findings: Findings, now: float, last: bool) -> bool:
        """Returns whether there was news. `own` has this node's ranks. `last`: no later verdict will come."""
        latest = self.latest
        self._hear(own, now)
        speaking, before = findings, self.state
        if last and not findings.speaks and not findings.remembered:
            # The leader has not answered in time, and this node's log is about to end.
            view, local = self._others.view, findings.local
            lone = bool(local.culprits) or not (view and view.following)
            speaks = lone if local.is_hang_or_crash else before.told is not None and before.told.hangs
            speaking = Findings(local, own, local, speaks)
        # Not knowing is no recovery.
        if speaking.verdict is not UNDIAGNOSED:
            self.state, effects = state.step(before, speaking, now, last)
            for effect in effects:
                self._carry_out(effect, own, speaking, before, now)
                before = replace(before, told=None) if effect is Effect.CLEAR else before
        if last and self.told and not any(rank.exiting for rank in own.ranks):
            self._post_end(ended(own, self.told).lines())
        self._slowed_down.consider(own, findings, now, self._outside.now_ns() / 1e9)
        self.last_line.consider(own, findings.verdict, last)
        return self.latest is not latest

    def _carry_out(self, effect: Effect, own: Job, findings: Findings, before: State, now: float) -> None:
        job, verdict = findings.job, findings.verdict
        if effect is Effect.TELL:
            self._tell_incident(own, findings, now, before.told)
        elif effect is Effect.GRADE and self.latest and self.told:
            self.latest = replace(
                self.latest,
                number=self.latest.number + 1,
                message=replace(self.latest.message, verdict=brief(self.told)),
            )
            self._others.tell(self.latest)
        elif effect is Effect.CLEAR and before.told:
            lines = cleared(job, before.told, now - before.told_at).lines()
            calm = Verdict(VerdictKind.HEALTHY) if verdict.is_hang_or_crash else verdict
            self._publish(job, calm, lines, aloud=self._logged is not None, cleared=True)
            self._post_end(lines)
        elif effect is Effect.PAUSE and (not job.partial or is_among_first_nodes(own)):
            message = explain(job, verdict)
            lines = message._replace(
                rows=tuple(row for row in message.rows if row.label != "evidence")
            ).lines()
            stderr.say(*lines, summary_line(verdict))
            with self._failures.guard("export"):
                self._telemetry.log(verdict, lines, self._telemetry.trace_of(verdict))
        elif effect is Effect.DESYNC and verdict.out_of_step:
            lines = desync(job, verdict.out_of_step).lines()
            stderr.say(*lines)
            self._notifier.post(lines)
            with self._failures.guard("export"):
                self._telemetry.log(verdict, lines, None)
        elif effect is Effect.ABORT:
            self._order_abort(job, verdict)

    def _hear(self, own: Job, now: float) -> None:
        """Takes on the leader's latest message, and repeats it if this node has rank 0 or a culprit."""
        told = self._others.told
        if told is None or told == self.latest:
            return
        # A new severity comes with the old message, whose incident this node may have seen end by now.
        if told.message.time_ns == self._heard_ns and self.told is None:
            return
        self._heard_ns = self._heard_ns if told.cleared else told.message.time_ns
        self.latest, self.told_here, verdict = told, False, told.message.verdict
        self.state = state.heard(self.state, None if told.cleared else verdict, told.aborts, now)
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

    def _tell_incident(self, own: Job, findings: Findings, now: float, before: Verdict | None) -> None:
        job, verdict = findings.job, findings.verdict
        is_new = before is None or bool(before.lags and not verdict.lags)
        if job.partial and (problem := self._others.store_problem):
            job = replace(job, notes=(*job.notes, problem))
        job = replace(job, location=None) if self._saver.evidence.failing else job
        message, self._trace_id = bare_message(job, verdict), None
        with self._failures.guard("spans"):
            self._trace_id = self._telemetry.trace_of(verdict)
        with self._failures.guard("tell"):
            trace_id = f"{self._trace_id:032x}" if self._trace_id else None
            abort_in_s = state.abort_in_s(self.state, findings, now)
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
        ended_at = place_of(IndexedJob(job), message.verdict) if aborts and not message.verdict.proof else ""
        self.latest = replace(
            as_told(number, job, message), cleared=cleared, aborts=aborts, ended_at=ended_at
        )
        self._others.tell(self.latest)
        self._saver.save_outcome(self.latest)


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
