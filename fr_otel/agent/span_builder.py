"""Turns a node's ended and stuck ops into spans."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from fr_otel.agent.ranks.tracker import RankTracker
from fr_otel.agent.worlds.shared_traces import SharedTraces
from fr_otel.config import Settings
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.export.traces.absence import absence
from fr_otel.export.traces.ids import Ids, OpKey, op_key
from fr_otel.export.traces.spans import GroupInfo, Member, Span
from fr_otel.export.traces.step_tracer import StepTracer
from fr_otel.export.traces.tracer import Tracer
from fr_otel.model.record import UNKNOWN_OP, Frame, Record, Stage, Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import STALLS_SHOWN, Verdict
from fr_otel.recorder.groups import Group

_MOST_ABSENT = 64
_GONE = (RankState.ENDED, RankState.CANCELLED, RankState.CRASHED, RankState.LOST)


class SpanBuilder:
    """Holds the traces of one attempt that still wait for some of the node's ranks."""

    def __init__(
        self,
        settings: Settings,
        ids: Ids,
        members: dict[int, Member],
        world_size: int,
        emit: Callable[[Span, bool], None],
    ) -> None:
        self._settings = settings
        self._steps = StepTracer(ids, members, world_size, emit) if settings.step_traces else None
        self._tracer = Tracer(ids, members, emit, settings.stall_seconds, self._in_step_trace)
        self._shared = SharedTraces(settings, members, str(ids.attempt_trace()), emit)

    def trace_id(self, rank: int, record: Record, group_ranks: Sequence[int] | None) -> int | None:
        if record.group in self._shared:
            return self._shared.trace_id(rank, record)
        return self._tracer.trace_id(rank, record, group_ranks)

    def _in_step_trace(self, record: Record) -> bool:
        return self._steps is not None and record.step is not None

    def add(
        self,
        rank: int,
        steps: Iterable[tuple[int, int, float]],
        ended: Sequence[tuple[Record, Group]],
        now: float,
    ) -> None:
        infos = {group: GroupInfo(group.desc, group.ranks) for group in {group for _, group in ended}}
        own = ended
        if any(group.shared for group in infos):
            own = [pair for pair in ended if not pair[1].shared]
            for record, group in ended:
                if group.shared:
                    self._shared.add(rank, record, group.desc, group.shared, now)
        self._tracer.add(rank, ((record, infos[group]) for record, group in own), now)
        if self._steps:
            for number, start_ns, _ in steps:
                self._steps.begin(rank, number, start_ns, now)
            for record, group in own:
                self._steps.add(rank, record, infos[group])

    def follow(self, verdict: Verdict) -> None:
        self._tracer.lags = verdict.lags

    def follow_shared(self, job: Job, tokens: Mapping[str, str | None], now: float, final: bool) -> None:
        for rank in job.ranks if tokens else ():
            for view in rank.groups:
                if view.shared and view.key in tokens and not view.shared.destroyed:
                    self._shared.note(view.key, view.desc, rank.rank, view.shared, now)
        self._shared.expire(tokens, now, final)

    def expire(self, now: float | None) -> None:
        """Sends the traces that have waited long enough; with None, all of them."""
        self._tracer.expire(now)
        if self._steps:
            self._steps.expire(now)

    def export_stuck(
        self,
        trackers: Iterable[RankTracker],
        ranks: Mapping[int, RankSnapshot],
        verdicts: Sequence[Verdict],
        alarmed: bool,
    ) -> None:
        """Traces the ops beyond the threshold, and those that a rank left unfinished at its clean end.

        `alarmed` says that a hang or a crash has been told. One tick's verdict is too weak for a span that
        stays.
        """
        stall_s = self._settings.stall_seconds
        alarmed &= any(verdict.alarming for verdict in verdicts)
        excused = not alarmed or any(verdict.excuse for verdict in verdicts)
        culprits = {rank for verdict in verdicts for rank in verdict.culprits}
        ops: dict[OpKey, tuple[GroupInfo, list[tuple[int, Record, tuple[Frame, ...]]]]] = {}
        due: dict[OpKey, bool] = {}
        for tracker in trackers:
            rank = ranks.get(tracker.rank)
            for record, group in tracker.open if rank and rank.records_current else ():
                assert rank
                # A culprit whose GPU has not reached the op gets the span of an absent rank.
                if not record.group or (record.stage is Stage.QUEUED and rank.rank in culprits):
                    continue
                key = op_key(tracker.rank, record, group.ranks)[0]
                ops.setdefault(key, (GroupInfo(group.desc, group.ranks), []))[1].append(
                    (rank.rank, record, rank.stack)
                )
                overdue = (record.age_s or 0) >= stall_s and not (group.idle or excused or rank.excuse)
                # Counters lag, so they do not prove that an op was left unfinished.
                if overdue or (rank.state is RankState.ENDED and record.op != UNKNOWN_OP):
                    # An earlier agent had it beyond the threshold.
                    due[key] = record.start_ns + (stall_s + 1) * 1e9 < tracker.hello.sent_until_ns
        for key, quietly in due.items():
            if key.group in self._shared:
                self._shared.stuck(ops[key][1], quietly)
            else:
                self._tracer.stuck(ops[key][1], ops[key][0], quietly)

    def explain_stalls(self, job: Job, verdict: Verdict, with_absent: bool) -> None:
        """Gives stuck traces their roots, and a span for each rank that they wait for."""
        indexed = IndexedJob(job)
        ranks = indexed.ranks
        waits_for, culprits = dict(verdict.waits_for), set(verdict.culprits)
        if with_absent:
            self._shared.explain_stalls(indexed, verdict)
        for stall in verdict.stalls[:STALLS_SHOWN]:
            record = stall.record
            if record.group in self._shared or not (
                stall.members and stall.waiting and self._is_stuck(record)
            ):
                continue
            desc = next((g.desc for rank in job.ranks for g in rank.groups if g.key == record.group), "")
            unseen = () if job.partial else stall.unseen
            late = [*stall.absent, *unseen] if with_absent else []
            late = sorted(late, key=lambda rank: rank not in culprits)[:_MOST_ABSENT]
            owner = ranks.get(min(stall.members))
            gone = not job.partial and (
                owner is None or all(rank.state in _GONE for rank in job.ranks if rank.node == owner.node)
            )
            self._tracer.explain_stall(
                stall.waiting[0],
                record,
                GroupInfo(desc, stall.members),
                [absence(indexed, number, waits_for.get(number), verdict) for number in late],
                with_absent and gone,
                verdict.culprits,
            )

    def _is_stuck(self, record: Record) -> bool:
        waited = (
            record.status is Status.OPEN
            and (record.start_ns or record.group not in self._shared)
            and (record.age_s or 0) >= self._settings.stall_seconds
        )
        return bool(waited and record.group)

    def trace_of(self, verdict: Verdict) -> int | None:
        """The trace of the op nearest to the cause, if that has been exported."""
        for stall in verdict.stalls:
            if stall.waiting and (self._is_stuck(stall.record) or stall.record.status is Status.FAILED):
                return self.trace_id(stall.waiting[0], stall.record, stall.members or None)
        theirs = (one.waits_in for one in verdict.outsiders if one.waits_in and self._is_stuck(one.waits_in))
        return next(
            (self.trace_id(-1, record, None) for record in theirs if record.group in self._shared), None
        )
