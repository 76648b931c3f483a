"""The traces that the agents would have sent, from a job's saved records."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b

from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob, waited_s
from fr_otel.export.traces.absence import absence
from fr_otel.export.traces.ids import Ids, OpKey, op_key
from fr_otel.export.traces.spans import GroupInfo, Member, Span, State
from fr_otel.export.traces.tracer import Tracer
from fr_otel.model.record import Record, Status
from fr_otel.model.snapshot import Job, RankState
from fr_otel.model.verdict import Stall, Verdict

# The same limit as the agent's.
_MOST_ABSENT = 64
_LATEST_NS = 1 << 62
UNDATED = "when the dump was taken"


@dataclass(slots=True)
class _Op:
    group: GroupInfo
    records: list[tuple[int, Record]] = field(default_factory=list)
    stall: Stall | None = None


def attempt_of(job: Job) -> str:
    """Returns the attempt's id. That of dumps comes from their times, so it is the same at each reading."""
    starts = [(rank.rank, rank.records[0].start_ns) for rank in job.ranks if rank.records]
    return job.attempt or f"0-{blake2b(repr(sorted(starts)).encode(), digest_size=4).hexdigest()}"


class Replay:
    """Holds a job's saved records, joined by op."""

    def __init__(self, job: Job, verdict: Verdict) -> None:
        self.job = job
        self._indexed = IndexedJob(job)
        self._verdict = verdict
        self._groups: dict[str, GroupInfo] = {}
        self._ops: dict[OpKey, _Op] = {}
        # Records with no usable time, which a span cannot do without.
        self.untimed = 0
        # The last instant on record.
        self.end_ns = 0
        for stall in verdict.stalls:
            if stall.waiting and stall.record.group:
                op = self._op(stall.waiting[0], stall.record)
                op.stall = op.stall or stall
        for rank in job.ranks:
            for record in rank.records:
                length_ns = record.duration_ns or int((waited_s(rank, record) or 0) * 1e9)
                if not 0 < record.start_ns <= record.start_ns + length_ns < _LATEST_NS:
                    self.untimed += bool(record.group)
                elif record.group:
                    self.end_ns = max(self.end_ns, record.start_ns + length_ns)
                    self._op(rank.rank, record).records.append((rank.rank, record))

    def _op(self, rank: int, record: Record) -> _Op:
        indexed, name = self._indexed, record.group
        if name not in self._groups:
            self._groups[name] = GroupInfo(indexed.view(name).desc, indexed.members(name))
        key = op_key(rank, record, self._groups[name].ranks)[0]
        return self._ops.get(key) or self._ops.setdefault(key, _Op(self._groups[name]))

    def __len__(self) -> int:
        return sum(1 for op in self._ops.values() if op.records)

    def traces(self, ids: Ids, shift_ns: int = 0) -> Iterator[list[Span]]:
        """Yields each op's spans, the root first, or none if it is not sampled. Stalled ops come first."""
        spans: list[Span] = []
        members = {number: Member(number) for number in range(self._indexed.world_size)}
        members |= {rank.rank: Member(rank.rank, rank.host, rank.pid) for rank in self.job.ranks}
        tracer = Tracer(ids, members, lambda span, _: spans.append(span), self.job.limits.stall_s)
        ops = [op for op in self._ops.values() if op.records]
        for op in sorted(ops, key=lambda op: 0 if op.stall else op.records[0][1].start_ns):
            spans.clear()
            self._trace(tracer, op)
            yield _finished(spans, shift_ns, self._indexed.from_files)

    def _trace(self, tracer: Tracer, op: _Op) -> None:
        ranks = self._indexed.ranks
        stuck = [
            (rank, self._aged(rank, record), ranks[rank].stack)
            for rank, record in op.records
            if record.status is Status.OPEN and (op.stall or self._overdue(rank, record))
            if not (rank in self._verdict.culprits and self._indexed.computing(rank))
        ]
        if stuck:
            tracer.stuck(stuck, op.group)
        for rank, record in op.records:
            if record.status is not Status.OPEN:
                tracer.add(rank, [(record, op.group)], 0.0)
        tracer.expire(None)
        if stall := op.stall:
            late = [*stall.absent, *(() if self.job.partial else stall.unseen)]
            late.sort(key=lambda rank: rank not in self._verdict.culprits)
            waits_for = dict(self._verdict.waits_for)
            absent = [
                absence(self._indexed, rank, waits_for.get(rank), self._verdict)
                for rank in late[:_MOST_ABSENT]
            ]
            rank, record = next((pair for pair in op.records if pair[0] in stall.waiting), op.records[0])
            tracer.explain_stall(
                rank, self._aged(rank, record), op.group, absent, True, self._verdict.culprits
            )

    def _overdue(self, number: int, record: Record) -> bool:
        """Returns whether an open op gets a span. One that was merely under way had none live either."""
        rank = self._indexed.ranks[number]
        if self._indexed.idle(record.group) or self._verdict.excuse or not rank.records_current:
            return False
        if rank.state is RankState.DUMPED:
            return bool(self._verdict.stalls)
        return rank.state in DEAD or (record.age_s or 0) >= self.job.limits.stall_s

    def _aged(self, rank: int, record: Record) -> Record:
        waited = waited_s(self._indexed.ranks[rank], record)
        return record._replace(age_s=(self.end_ns - record.start_ns) / 1e9 if waited is None else waited)


def _finished(spans: list[Span], shift_ns: int, from_files: bool) -> list[Span]:
    """Returns an op's spans with a root that covers all its children, which it cannot always do live."""
    children = [span for span in spans if span.parent_id]
    if not children:
        return []
    root = next(span for span in spans if not span.parent_id)._replace(
        start_ns=min(child.start_ns for child in children), end_ns=max(child.end_ns for child in children)
    )
    found = [root, *sorted(children, key=lambda span: span.state is not State.ABSENT)]
    if from_files:
        found = [_undated(span) for span in found]
    if shift_ns:
        found = [s._replace(start_ns=s.start_ns + shift_ns, end_ns=s.end_ns + shift_ns) for s in found]
    return found


def _undated(span: Span) -> Span:
    """Rewords a span's message, since a dump does not say how long a wait had lasted."""
    if span.state is State.STUCK:
        return span._replace(message=f"unfinished {UNDATED}")
    return span._replace(message=f"{span.message} {UNDATED}") if span.state is State.ABSENT else span
