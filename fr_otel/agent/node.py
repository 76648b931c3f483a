"""One attempt on one node. Each tick diagnoses, tells and saves, and only then builds spans and metrics."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fr_otel.agent.accountant import Accountant
from fr_otel.agent.cluster.other_nodes import OtherNodes
from fr_otel.agent.cluster.posts import brief
from fr_otel.agent.cluster.publisher import Update
from fr_otel.agent.failures import Failures
from fr_otel.agent.hosting import Hosting
from fr_otel.agent.identity import Identity
from fr_otel.agent.incident.abort import Abort
from fr_otel.agent.incident.evidence_writer import EvidenceWriter
from fr_otel.agent.incident.findings import Finder, Findings
from fr_otel.agent.incident.notifier import Notifier
from fr_otel.agent.incident.reporter import IncidentReporter
from fr_otel.agent.incident.saver import Saver
from fr_otel.agent.inspector import Inspector
from fr_otel.agent.leaving import Leaving, Outlets
from fr_otel.agent.loop import Loop
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.local_ranks import LocalRanks
from fr_otel.agent.ranks.throttling import Throttling
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.agent.shutdown import Phase, Shutdown
from fr_otel.agent.telemetry import Telemetry
from fr_otel.agent.tick_rate import ALERT_TICK_S, CALM_TICK_S, LEAVING_TICK_S, is_near_threshold
from fr_otel.agent.worlds.other_worlds import OtherWorlds
from fr_otel.host.processes import Process
from fr_otel.model.snapshot import Job, Limits, RankState
from fr_otel.runfolder.last_attempt import Learned, learned_limits
from fr_otel.runfolder.layout import NodeReport
from fr_otel.runfolder.writer import attempt_folder, run_folder
from fr_otel.wire import WITHDRAW, Message

_FRESH_S = 1.0


class _Turn(NamedTuple):
    """What the first half of a tick has found and told."""

    report: NodeReport
    findings: Findings
    # Nothing more is about to be learned, and no later verdict is to be expected.
    settled: bool
    last: bool
    # Something has been told, and a rank's ending has changed. Either goes out at once.
    news: bool
    changed: bool
    # The state is saved and sent. After the last verdict that is done only where it has changed.
    goes_out: bool


class Node:
    """Holds the node's latest Job and when the next tick is due. Only the loop's thread calls it."""

    def __init__(self, loop: Loop, hosting: Hosting, first: Hello, now: float) -> None:
        self.due_at = 0.0
        self.job: Job | None = None
        self.shutdown = Shutdown()
        self._hosting = hosting
        self._first = first
        self._loop = loop
        self._outside = loop.outside
        self._learned = Learned()
        self._failures: Failures = loop.failures
        self._endings: object = None
        settings = hosting.settings
        self._identity = identity = Identity(first, settings, hosting.in_process, loop.outside)
        self.ranks = LocalRanks(loop, settings, first, hosting.in_process, self._hurry, now)
        self._accountant = Accountant(self.ranks, first, hosting.restarted, loop.outside)
        self._telemetry = Telemetry(loop, hosting, identity, first, self.ranks, self._accountant)
        number = min(self.ranks.expected, default=first.rank)
        self._others = OtherNodes(loop, settings, number, first.point, self._heard)
        self._worlds = OtherWorlds(loop, settings, first)
        evidence = EvidenceWriter(settings, identity.agent, identity.started_ns, loop.failures)
        self._saver = Saver(evidence, self.ranks.trackers.values(), loop.failures, loop.outside)
        self._notifier = Notifier(settings, identity.owner, loop.failures)
        self._finder = Finder(self._others, loop.failures)
        self._incidents = IncidentReporter(
            self._saver, self._others, self._telemetry, self._notifier, loop.failures, loop.outside
        )
        outlets = Outlets(evidence, self._telemetry, self._others, self._worlds, self._notifier)
        self.leaving = Leaving(self.shutdown, self.ranks, self._incidents, outlets)
        self._abort = Abort(self.ranks)
        self._throttling = Throttling(loop)
        self._inspector = Inspector(loop, self.ranks.trackers, self._look, self._save_whole_job)
        # When a command last had the whole job saved, and whether that is yet to be done.
        self._saved_whole_at, self._must_save = 0.0, False

    def join(self, hello: Hello, send: Callable[[Message], None], process: Process | None) -> RankTracker:
        self._telemetry.add_member(hello)
        if process and not self.ranks.trackers:
            with self._failures.guard("metrics"):
                self._accountant.start_from(process.born_at)
        if self._identity.is_unique:
            send({"type": "named", **dict(zip(("run", "attempt"), self._identity.provisional, strict=True))})
        return self.ranks.join(hello, send, process, self._outside.now())

    def receive(self, tracker: RankTracker, message: Message, blob: bytes) -> None:
        now = self._outside.now()
        if self.ranks.trackers.get(tracker.rank) is not tracker:
            if message["type"] == "bye":
                tracker.release()
        elif message["type"] == "bye" and message["reason"] == WITHDRAW:
            self.ranks.withdraw(tracker, now)
        elif message["type"] == "identity":
            self._identity.hear(tracker.rank, message["run"], message["attempt"])
        elif message["type"] == "answer":
            self._inspector.hear(tracker, message, blob)
        else:
            tracker.receive(message, blob, now)
            with self._failures.guard("metrics"):
                self._accountant.hear(tracker, message, now)
        if message["type"] in ("identity", "bye"):
            self._hurry()

    def _hurry(self) -> None:
        now = self._outside.now()
        self.ranks.departures.refresh_after_failure(now)
        self.due_at = min(self.due_at, now + 0.01)

    def _look(self) -> Job | None:
        self.tick(self._outside.now())
        return self.job

    def _save_whole_job(self) -> bool:
        """Asks for all nodes' latest reports. Returns whether the run's folder has them by now."""
        now = self._outside.now()
        self._others.watch(now)
        view = self._others.view
        if self._others.over or (view and view.merged and view.merged.has_stacks):
            if now - self._saved_whole_at < _FRESH_S:
                return self._saver.evidence.idle
            self._saved_whole_at, self._must_save = now, True
        self.tick(now)
        return False

    def _heard(self) -> None:
        if self._incidents.others_have_news:
            self.due_at = min(self.due_at, self._outside.now() + LEAVING_TICK_S)

    def tick(self, now: float) -> None:
        self.due_at = now + CALM_TICK_S
        report = self._observe(now)
        if report is None:
            return
        turn = self._judge_and_tell(report, now)
        with self._failures.guard("other_nodes"):
            self._post(turn, now)
            self._worlds.update(report.job, turn.findings.job, turn.findings.speaks, turn.last, now)
        with self._failures.guard("metrics"):
            self._account(turn, now)
        with self._failures.guard("save"):
            self._save_state(turn, now)
        self._export(turn, now)
        with self._failures.guard("other"):
            self._announce(report.job)
        told = turn.settled and not self._incidents.is_pending(turn.findings.verdict)
        self.leaving.advance(now, told)
        self._schedule(report.job, told, now)

    def _observe(self, now: float) -> NodeReport | None:
        """Returns this node's ranks as they are now. None while the run has no name yet."""
        with self._failures.guard("ranks"):
            self.ranks.observe(now)
        # A rank can start a second agent just after the first has told of its sibling's crash and gone.
        if self.job is None and self.ranks.never_began:
            self.shutdown.phase = Phase.DONE
            return None
        name = self._identity.current(now, urgent=self.ranks.any_left)
        if name is None:
            return None
        if self.job is None or name != (self.job.run, self.job.attempt):
            with self._failures.guard("metrics"):
                self._telemetry.rename(*name, earlier=self.job)
            self._recall(*name)
        report = self._report(name, now)
        self.job = report.job
        return report

    def _recall(self, run: str, attempt: str) -> None:
        def keep(found: Learned | None) -> None:
            self._learned = found or self._learned
            self._finder.history = self._learned.failures
            self._accountant.recall(self._learned.interruption)

        folder = attempt_folder(self._hosting.settings.evidence_dir, run, attempt)
        self._loop.in_background(
            lambda: self._outside.call(learned_limits, str(folder), self._first.rank), keep
        )

    def _judge_and_tell(self, report: NodeReport, now: float) -> _Turn:
        job, guard, ranks, incidents = report.job, self._failures.guard, self.ranks, self._incidents
        findings = self._finder.find(job, incidents.told, now, report.written_ns)
        settled = ranks.is_settled(now)
        last = self.leaving.is_last(findings, now, settled)
        with guard("tell"):
            self.ranks.say_notes(self._hosting)
        news = False
        with guard("tell"):
            news = settled and incidents.tell(job, findings, now, last)
        with guard("ranks"):
            ranks.nccl_status.follow(incidents.told, findings.job, ranks.trackers.values())
        with guard("other"):
            news |= self._follow_abort(job, findings, news, now)
        with guard("save"):
            aborted = self._abort.under_way or self._abort.done
            self._saver.save_incident(job, findings, incidents.told, aborted, incidents.told_here)
            news |= settled and self._saver.keep_dumps(findings.verdict, incidents.told, last)
        # What the rules act on goes out at once, and so does the end.
        endings = (
            [(r.rank, r.ending, r.ending and r.state, r.exiting) for r in job.ranks],
            last,
            self._others.over,
        )
        changed, self._endings = endings != self._endings, endings
        goes_out = changed or news or not last or self.shutdown.phase is Phase.WATCHING
        return _Turn(report, findings, settled, last, news, changed, goes_out)

    def _post(self, turn: _Turn, now: float) -> None:
        job = turn.report.job
        self._others.follow(self.ranks.point, max((rank.inits for rank in job.ranks), default=0))
        self.leaving.posted = not job.partial or (self._others.posted and not (turn.changed or turn.news))
        stacks = {number: tracker.latest_stack for number, tracker in self.ranks.trackers.items()}
        alarmed, agreed = turn.findings.local.is_hang_or_crash, self._identity.is_agreed
        # After its last post the leader still collects the others'.
        if job.ranks and (turn.goes_out or self.leaving.posted):
            self._others.update(
                Update(turn.report, stacks, alarmed, turn.settled, turn.last, agreed, self._first.is_restart),
                now,
            )

    def _account(self, turn: _Turn, now: float) -> None:
        verdict, told, trace_of = turn.findings.verdict, self._incidents.told, self._telemetry.trace_of
        stuck_trace = None
        with self._failures.guard("spans"):
            stuck_trace = (trace_of(verdict) or trace_of(told)) if told else None
        self._accountant.follow(turn.report.job, verdict, told, stuck_trace, now)
        if turn.last and not self.ranks.had_no_rank:
            self._accountant.end()

    def _save_state(self, turn: _Turn, now: float) -> None:
        urgent, self._must_save = turn.changed or turn.news or self._must_save, False
        view = self._others.view if turn.report.job.partial and self._others.is_in_reach(now) else None
        if turn.goes_out:
            lost = self._incidents.last_line.lost
            order = self._incidents.latest if self._abort.under_way or self._abort.done else None
            ended_at = order.ended_at if order else ""
            local, seen, verdict, *_ = turn.findings
            is_anothers = verdict is not local and not self._incidents.told_here
            heard = brief(verdict) if verdict.stalls and seen.partial and is_anothers else None
            report = replace(
                turn.report,
                slowdown=lost.slowdown if lost else None,
                ended_at=ended_at,
                heard=heard,
                account=self._accountant.account,
            )
            report = replace(report, nccl=self._first.nccl, step_time=self.ranks.usual_step())
            self._saver.save_state(report, view and view.merged, turn.findings.verdict, now, urgent)

    def _export(self, turn: _Turn, now: float) -> None:
        job, findings, incidents = turn.report.job, turn.findings, self._incidents
        in_trouble = incidents.told is not None and incidents.told.is_hang_or_crash
        is_told = incidents.is_told(findings.verdict)
        self._telemetry.export_spans(job, findings, is_told, in_trouble, self._worlds.tokens, now)
        ends = self.ranks.all_left or any(rank.state is RankState.CRASHED for rank in job.ranks)
        with self._failures.guard("metrics"):
            final = turn.last and (turn.changed or turn.news)
            self._telemetry.follow_state(job, findings.verdict, incidents.latest)
            shown = incidents.for_metrics(findings.verdict, now)
            self._telemetry.publish_metrics(job, shown, incidents.samples(findings), final)
            if turn.goes_out:
                self._telemetry.push(now, at_once=turn.news or (turn.changed and ends))

    def _announce(self, job: Job) -> None:
        if self.ranks.all_left:
            self._inspector.withdraw()
        else:
            self._inspector.announce(job, self._hosting.settings.evidence_dir)

    def _schedule(self, job: Job, told: bool, now: float) -> None:
        ending = self._abort.under_way or Phase.RUNNING < self.shutdown.phase <= Phase.TELLING
        if ending or self.ranks.any_waits_to_leave:
            self.due_at = now + LEAVING_TICK_S
        elif not self.ranks.all_left and (is_near_threshold(job) or not told):
            self.due_at = now + ALERT_TICK_S

    def _follow_abort(self, job: Job, findings: Findings, news: bool, now: float) -> bool:
        """Returns whether one has begun or been called off."""
        order, verdict = self._incidents.latest, findings.verdict
        # A node that follows has the leader's verdict, if it has any but its own.
        hangs = verdict.hangs or bool(verdict.proof) or not (findings.speaks or findings.heard)
        # The order stands until the hang clears, even if this node has called it off: others may not have.
        message = order.message if order and order.aborts and hangs else None
        if message and self._abort.begin(job, message.verdict, message.lines, now):
            return True
        if not self._abort.under_way:
            return False
        self._telemetry.otlp.hurry()
        sent = self.leaving.is_sent and not news
        return not self._abort.go_on(job, hangs, sent, now)

    def _report(self, name: tuple[str, str], now: float) -> NodeReport:
        settings, identity, first = self._hosting.settings, self._identity, self._first
        ranks, incomplete = self.ranks.snapshots(identity.host, identity.agent, now)
        if identity.pod:
            ranks = [replace(rank, pod=identity.pod) for rank in ranks]
        job = Job(
            self._throttling.added_to(tuple(ranks), now),
            first.world_size,
            *name,
            Limits(
                settings.stall_seconds,
                settings.init_limit_s,
                settings.pause_limit_s,
                settings.abort_seconds,
                max(self._learned.longest_still_s, self._incidents.state.longest_still_s),
                self._learned.ended_at,
            ),
            partial=len(ranks) < first.world_size,
            location=str(run_folder(settings.evidence_dir, name[0])),
            owner=identity.owner,
            others=self._worlds.others(now),
        )
        finished = self.ranks.all_left
        return NodeReport(
            identity.agent,
            identity.host,
            job,
            self._outside.now_ns(),
            first.torch,
            first.one_host,
            incomplete,
            finished,
        )

    def close(self) -> None:
        self._inspector.withdraw()
        self.leaving.close()
