"""Feeds the ledger of an attempt's time with what the agent sees, and gives it out as metrics and a trace."""

import os
from collections.abc import Callable, Iterator

from fr_otel.agent.outside import Outside
from fr_otel.agent.ranks.hello import Hello
from fr_otel.agent.ranks.local_ranks import LocalRanks
from fr_otel.agent.ranks.standstill import STILL_S
from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.catalog import activity
from fr_otel.catalog import attributes as names
from fr_otel.catalog import goodput as metrics
from fr_otel.catalog.metric import Sample
from fr_otel.export.traces.attempt import AttemptTracer
from fr_otel.export.traces.spans import Span
from fr_otel.model.goodput import Account, Interruption, Part
from fr_otel.model.snapshot import Job
from fr_otel.model.verdict import Verdict
from fr_otel.performance.goodput import Ledger, gap_s, goodput, part_of, share_of_steps
from fr_otel.wire import Message

# While one rank saves or evaluates, the others wait for it.
_PRECEDENCE = (Part.CHECKPOINT, Part.EVALUATION, Part.WAIT)


class Accountant:
    """Holds a node's ledger. Every node keeps one, and that of rank 0's node stands for the job."""

    def __init__(self, ranks: LocalRanks, first: Hello, restarted: bool, outside: Outside) -> None:
        """`restarted`: an earlier agent has died."""
        self._ranks = ranks
        self._outside = outside
        now = outside.now()
        self._started_at = min(now, self._as_monotonic(first.since_ns)) if first.since_ns else now
        # A process that has been in an earlier attempt was not born for this one.
        self._is_reused = bool(first.sent_until_ns or first.skipped_attempts or restarted)
        self._started_ns = self._as_ns(self._started_at)
        self._ledger = Ledger(now if restarted else self._started_at)
        self._restarted = restarted
        self._until = now
        self._doing: dict[int, Part | None] = {}
        self._stepper: RankTracker | None = None
        self._went_wrong = self._is_over = self._has_recalled = False
        self._before: Interruption | None = None
        self._repeated_s, self._has_caught_up = 0.0, False
        self._tracer: AttemptTracer | None = None

    def start_from(self, born_at: float | None) -> None:
        """Takes the start of the first rank's process, before any message of its hook."""
        if born_at is not None and born_at < self._started_at and not self._is_reused:
            self._started_at, self._started_ns = born_at, self._as_ns(born_at)
            self._ledger = Ledger(born_at)

    def _as_ns(self, at: float) -> int:
        return self._outside.now_ns() + int((at - self._outside.now()) * 1e9)

    def _as_monotonic(self, at_ns: int) -> float:
        return self._outside.now() + (at_ns - self._outside.now_ns()) / 1e9

    @property
    def _speaks(self) -> bool:
        return 0 in self._ranks.trackers or 0 in self._ranks.expected

    def trace_to(self, trace_id: int, emit: Callable[[Span], None]) -> None:
        self._tracer = AttemptTracer(trace_id, os.environ.get("TRACEPARENT", ""), self._as_ns, emit)

    def recall(self, before: Interruption | None) -> None:
        self._before, self._has_recalled = None if self._restarted else before, True

    def hear(self, tracker: RankTracker, message: Message, now: float) -> None:
        """Takes a message that the rank's tracker has had."""
        if message["type"] == "news" and message.get("steps"):
            self._stepper = self._stepper or tracker
            for number, _, began_at in message["steps"] if tracker.rank == self._stepper.rank else ():
                self._ledger.begin_step(int(number), min(now, float(began_at)))
        elif message["type"] == "report" and ("stack" in message or "expected" in message):
            self._doing[tracker.rank] = part_of(tracker.latest_stack, tracker.excuses.declared)
            doing = {self._doing.get(rank) for rank, one in self._ranks.trackers.items() if not one.departure}
            self._ledger.see(next((part for part in _PRECEDENCE if part in doing), None), tracker.reported_at)

    def follow(
        self, own: Job, verdict: Verdict, told: Verdict | None, stuck_trace: int | None, now: float
    ) -> None:
        """Adds the time since the last tick to the account.

        `own` has this node's ranks, and `told` is the incident in the job's log.
        """
        ledger, trackers = self._ledger, self._ranks.trackers.values()
        told = told if told and told.is_hang_or_crash else None
        living = [rank for rank in own.ranks if rank.exiting or not rank.ending]
        ends = [tracker.departure.at for tracker in trackers if tracker.departure]
        has_left = self._ranks.all_left and not any(rank.exiting for rank in own.ranks)
        self._until = until = max([self._until, *ends]) if has_left else now
        self._went_wrong = told is not None
        if ledger.first_op_at is None:
            starts = [tracker.op_log.history[0].start_ns for tracker in trackers if tracker.op_log.history]
            ledger.first_op_at = self._as_monotonic(min(starts)) if starts else None
        ages = (record.age_s or 0.0 for one in trackers for record, group in one.open if not group.idle)
        ledger.see_wait(max(verdict.waited_s or 0.0, max(ages, default=0.0)), until)
        still_s = 0.0
        if told and told.hangs:
            quiet = (rank.idle_s if rank.exiting else rank.quiet_s for rank in living or own.ranks)
            still_s = min((seconds for seconds in quiet if seconds is not None), default=0.0)
            still_s = max(still_s, (verdict.waited_s or 0.0) if verdict.hangs and not ends else 0.0)
            if still_s >= STILL_S:
                ledger.hang(until - still_s, until)
        ledger.pass_time(until)
        self._count_repeated()
        if self._tracer and self._speaks and not self._is_over:
            self._tracer.add_stretches(ledger.stretches[: None if ledger.omitted else -1])
            self._tracer.follow_incident(told, stuck_trace, until - still_s, until)

    def _count_repeated(self) -> None:
        if self._before and self._before.last_step is not None and not self._has_caught_up:
            account, reached = self._account(()), self._before.last_step
            share = share_of_steps(account, account.first_step or 0, reached)
            self._repeated_s = max(self._repeated_s, share * self._ledger.seconds[Part.STEPS])
            self._has_caught_up = 0 < share < 1

    def end(self) -> None:
        """The ranks have left, and the last verdict has been told."""
        if self._is_over:
            return
        ledger, self._is_over = self._ledger, True
        ledger.settle(self._until)
        if self._tracer and self._speaks:
            self._tracer.add_stretches(ledger.stretches)
            about = {names.GOODPUT: goodput(ledger.seconds), names.OMITTED: ledger.omitted or None}
            self._tracer.end(self._started_at, self._until, about)

    @property
    def account(self) -> Account:
        seconds = self._ledger.seconds_at(self._until)
        return self._account(tuple((part.value, round(s, 3)) for part, s in seconds.items() if s))

    def _account(self, seconds: tuple[tuple[str, float], ...]) -> Account:
        ledger, stepper = self._ledger, self._stepper
        is_own = stepper is not None and ledger.steps_rise and not stepper.records.step_is_counted
        steps = (ledger.first_step, ledger.last_step) if is_own else (None, None)
        return Account(self._started_ns, seconds, *steps, self._went_wrong)

    def samples(self, own: Job, agent: str) -> Iterator[Sample]:
        seconds = self._ledger.seconds.copy()
        yield Sample(activity.HUNG, (agent,), seconds[Part.HANG] * len(own.ranks))
        # Until the last attempt is known, steps that it has made would be counted as new.
        if not (self._speaks and (self._has_recalled or self._is_over)):
            return
        # While its ranks arrive the attempt may have a provisional id, which must not have an account too.
        if not any(seconds.values()):
            return
        if self._before and self._before.went_wrong:
            seconds[Part.GAP] = gap_s(self._before.ended_ns / 1e9, self._started_ns / 1e9)
        seconds[Part.STEPS] -= self._repeated_s
        seconds[Part.REPEATED] = self._repeated_s
        for part in Part:
            yield Sample(metrics.GPU_SECONDS, (part.value,), seconds[part] * (own.world_size or 1))
        yield Sample(metrics.PROCESS_START, (), self._started_ns / 1e9)
        account = self._account(())
        for edge, step in (("first", account.first_step), ("last", account.last_step)):
            yield Sample(metrics.STEP_RANGE, (edge,), -1 if step is None else step)
