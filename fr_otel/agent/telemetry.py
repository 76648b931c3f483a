"""What one node sends out: spans for its records, metrics for its state, and verdicts as logs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fr_otel import stderr
from fr_otel.agent.accountant import Accountant
from fr_otel.agent.cluster.posts import Told
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.identity import Identity
from fr_otel.agent.incident.findings import Findings
from fr_otel.agent.incident.job_state import JobStateGauges
from fr_otel.agent.loop import Loop
from fr_otel.agent.metrics_port import MetricsPort
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.local_ranks import LocalRanks
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.agent.span_builder import SpanBuilder
from fr_otel.catalog import activity, timing
from fr_otel.catalog import attributes as names
from fr_otel.catalog.metric import Sample
from fr_otel.export.metrics.scrape import Collector
from fr_otel.export.metrics.state import agent_samples, rank_samples
from fr_otel.export.metrics.straggler_samples import straggler_samples
from fr_otel.export.metrics.totals import Totals, counter_samples
from fr_otel.export.metrics.usual_step import UsualStepGauges
from fr_otel.export.otlp.encode import Log
from fr_otel.export.otlp.metrics import Reading
from fr_otel.export.otlp.signals import Otlp
from fr_otel.export.traces.ids import Ids
from fr_otel.export.traces.spans import Member, Span, cause_attributes
from fr_otel.model.record import Record
from fr_otel.model.snapshot import Ending, Job, RankState
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.runfolder.writer import run_folder
from fr_otel.text import printable, rank_ranges


class Telemetry:
    """Holds the exporters, the metrics port and the running totals. The node's tick calls it last."""

    def __init__(
        self,
        loop: Loop,
        hosting: Hosting,
        identity: Identity,
        first: Hello,
        ranks: LocalRanks,
        accountant: Accountant,
    ) -> None:
        self._settings = settings = hosting.settings
        self._hosting = hosting
        self._identity = identity
        self._first = first
        self._outside = loop.outside
        self._ranks = ranks
        self._accountant = accountant
        self._failures = loop.failures
        own = hosting.span_exporter is not None or hosting.collector is not None
        resource, on_error = identity.resource(*identity.provisional), partial(loop.failures.add, "export")
        self.otlp = Otlp(settings, resource, on_error, hosting.span_exporter, own)
        self._collector = hosting.collector or Collector()
        self.port = MetricsPort(loop, settings, self._collector, self._may_yield_port)
        self._run: str | None = None
        self._members: dict[int, Member] = {}
        # None while traces are off, or the run has no name yet.
        self._spans: SpanBuilder | None = None
        self._totals = Totals()
        self._usual_step = UsualStepGauges(identity.agent)
        self._state = JobStateGauges(identity.agent, self.trace_of)
        self._counting_since_ns = self._outside.now_ns()
        self._pushed_at = 0.0

    def add_member(self, hello: Hello) -> None:
        self._members[hello.rank] = Member(hello.rank, self._identity.host, hello.pid, hello.local_rank)

    def _may_yield_port(self, run: str) -> bool:
        return self._ranks.all_left or (self._ranks.any_left and run == self._run)

    def rename(self, run: str, attempt: str, earlier: Job | None) -> None:
        """Gives all telemetry a new name.

        `earlier` is the job under its provisional one, if anything has gone out under that.
        """
        self._run, settings = run, self._settings
        if earlier:
            self._end_series(earlier)
        self.otlp.resource = self._identity.resource(run, attempt)
        if self.otlp.traces:
            ids = Ids(run, attempt, settings.trace_ratio)
            self._spans = SpanBuilder(settings, ids, self._members, self._first.world_size, self._emit)
            self._accountant.trace_to(ids.attempt_trace(), partial(self._emit, urgent=False))
        evidence = f"evidence in {printable(str(run_folder(settings.evidence_dir, run)))}"
        if earlier is None:
            metrics = self._serve_metrics(run)
            if self.port.server or not self._hosting.in_process or self._first.rank == 0:
                stderr.say(f"run {run}: traces {self.otlp.traces_go}; metrics {metrics}; {evidence}")
        elif earlier.run != run:
            stderr.say(f"all ranks have arrived, and {earlier.run} is now run {run}: {evidence}")

    def _serve_metrics(self, run: str) -> str:
        """Returns where they are, in words."""
        exporters = self._settings.metrics_exporter
        if self._hosting.collector:
            return "in your registry"
        if "prometheus" in exporters and "none" not in exporters:
            return self.port.open(run, self._identity.owner)
        return "pushed" if self.otlp.metrics else "off"

    def _end_series(self, job: Job) -> None:
        """Series under the provisional id must end like a finished run's, or the run would look lost."""
        ending = Ending(self._outside.now_ns())
        ranks = (
            replace(rank, state=RankState.ENDED, ending=ending, groups=(), records=(), counters=())
            for rank in job.ranks
        )
        job, verdict = replace(job, ranks=tuple(ranks)), Verdict(VerdictKind.HEALTHY)
        self.follow_state(job, verdict, None)
        reading = self._read(job, verdict, {}, ())
        self._state = JobStateGauges(self._identity.agent, self.trace_of)
        self._collector.inherit(reading)
        if self.otlp.metrics:
            self.otlp.metrics.put(reading, urgent=True)

    def _emit(self, span: Span, urgent: bool) -> None:
        if self.otlp.traces:
            self.otlp.traces.put(span, urgent)
            self._totals.add_exemplar(span)

    def export_spans(
        self,
        job: Job,
        findings: Findings,
        told: bool,
        alarmed: bool,
        tokens: Mapping[str, str | None],
        now: float,
    ) -> None:
        """Counts and traces the ops that have ended, and then the stuck ones. `job` has this node's ranks."""
        guard, spans, trackers = self._failures.guard, self._spans, self._ranks.trackers.values()
        if spans:
            spans.follow(findings.verdict)
        for tracker in trackers:
            steps, ended = tracker.records.take_news()
            with guard("metrics"):
                for number, _, began_at in steps:
                    self._totals.add_step(tracker.rank, number, began_at)
                if ended:
                    self._totals.add(
                        tracker.rank, [(record, len(group.ranks or ())) for record, group in ended]
                    )
            with guard("spans"):
                if spans and (steps or ended):
                    spans.add(tracker.rank, steps, ended, now)
        if spans is None:
            return
        with guard("spans"):
            spans.expire(None if self._ranks.all_left else now)
            spans.follow_shared(findings.job, tokens, now, self._ranks.all_left)
        with guard("spans"):
            spans.export_stuck(
                trackers, {rank.rank: rank for rank in job.ranks}, (findings.local, findings.verdict), alarmed
            )
            if told and findings.verdict.kind is not VerdictKind.STRAGGLER:
                spans.explain_stalls(findings.job, findings.verdict, with_absent=findings.speaks)

    def trace_of(self, verdict: Verdict) -> int | None:
        return self._spans.trace_of(verdict) if self._spans else None

    def log(self, verdict: Verdict, lines: Sequence[str], trace_id: int | None) -> None:
        if self.otlp.logs:
            severity = (
                "WARN"
                if verdict.kind in (VerdictKind.STRAGGLER, VerdictKind.PAUSED) or verdict.out_of_step
                else "ERROR"
                if verdict.alarming
                else "INFO"
            )
            attributes = {
                names.VERDICT: verdict.kind.value,
                names.CONFIDENCE: verdict.confidence.value,
                names.CULPRITS: rank_ranges(verdict.culprits)[:2000],
                names.WAITING: rank_ranges(verdict.waiting)[:2000],
                names.AWAITED: rank_ranges(verdict.awaited)[:2000],
                **({names.PROOF: verdict.proof.value} if verdict.proof else {}),
                **({names.ACTIVITY: verdict.activity.value} if verdict.activity else {}),
                **cause_attributes(verdict.cause),
            }
            self.otlp.logs.put(
                Log(self._outside.now_ns(), severity, "\n".join(lines), attributes, trace_id), True
            )

    def follow_state(self, job: Job, verdict: Verdict, told: Told | None) -> None:
        self._state.follow(job, verdict, told, self._outside.now_ns() / 1e9)

    def publish_metrics(self, job: Job, verdict: Verdict, more: Iterable[Sample], final: bool) -> None:
        """Sets the samples for the next scrape and push.

        The agent stays until a `final` state has been scraped.
        """
        more = (*more, *self._accountant.samples(job, self._identity.agent))
        self._collector.reading = self._read(job, verdict, self._ranks.trackers, more)
        if final:
            self.port.note_final_state(self._outside.now())

    def _read(
        self,
        job: Job,
        verdict: Verdict,
        trackers: Mapping[int, RankTracker],
        more: Iterable[Sample],
    ) -> Reading:
        def trace_id_of(rank: int, record: Record) -> int | None:
            group = trackers[rank].op_log.groups.by_key.get(record.group) if rank in trackers else None
            return self._spans.trace_id(rank, record, group.ranks) if group and self._spans else None

        agent, guard, now_ns = self._identity.agent, self._failures.guard, self._outside.now_ns()
        # The verdict goes out even if all else fails.
        samples = agent_samples(job, verdict, agent, self._identity.started_ns / 1e9, now_ns / 1e9)
        with guard("metrics"):
            samples += self._state.samples(job, now_ns / 1e9)
        with guard("metrics"):
            samples += rank_samples(job, verdict, agent, trace_id_of)
        with guard("metrics"):
            samples += straggler_samples(job, verdict)
        with guard("metrics"):
            samples += self._usual_step.samples(self._ranks.usual_step())
            node = agent, self._identity.host, self._first.torch, self._first.nccl
            samples.append(Sample(timing.NODE_INFO, node, 1))
        with guard("metrics"):
            samples += self._totals.samples(agent)
            for rank in job.ranks:
                samples += counter_samples(rank.rank, rank.counters)
        for number, tracker in trackers.items():
            samples.append(Sample(activity.RECORDS_LOST, (str(number),), tracker.op_log.lost))
            if tracker.hello.skipped_attempts:
                samples.append(
                    Sample(activity.ATTEMPTS_SKIPPED, (str(number),), tracker.hello.skipped_attempts)
                )
        samples += (*self.otlp.samples(agent), *self._failures.samples(agent), *more)
        return Reading(
            job.run or "", job.attempt or "", samples, self._counting_since_ns, now_ns, job.owner or ""
        )

    def push(self, now: float, at_once: bool) -> None:
        reading, due = (
            self._collector.reading,
            now - self._pushed_at >= self._settings.push_interval_ms / 1000,
        )
        if self.otlp.metrics and reading and (at_once or due):
            self._pushed_at = now
            self.otlp.metrics.put(reading)

    def close(self) -> None:
        self.port.close()
        self.otlp.close()
