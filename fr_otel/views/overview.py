"""What every view shows of a job: the verdict's rows, and each rank's part in it."""

from enum import Enum

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.indexed_job import DEAD, STARTING, IndexedJob, waited_s
from fr_otel.messages import culprits, wording
from fr_otel.messages.verdict_words import explain
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Job, RankState
from fr_otel.model.verdict import Confidence, Stall, VerdictKind
from fr_otel.text import duration, printable

_STATES = {
    RankState.NOT_STARTED: "has not reached init_process_group",
    RankState.INITIALIZING: "in init_process_group",
    RankState.SILENT: "holds the GIL",
    RankState.STOPPED: "stopped",
    RankState.ENDED: "ended",
    RankState.LOST: "stopped reporting",
}


class Role(Enum):
    """Each has a mark of its own, so that no view needs colour. The most telling come first."""

    CULPRIT = ("X", "at fault")
    SUSPECT = ("!", "suspect")
    MISSING = ("?", "no data")
    AWAITED = ("a", "awaited")
    WAITING = ("w", "waiting")
    EXCUSED = ("p", "paused")
    FAILED = ("f", "failed")
    HALTED = ("h", "not answering")
    STARTING = ("s", "starting")
    RUNNING = (".", "running")
    UNRECORDED = ("n", "recorded nothing")
    DUMPED = ("o", "not waiting")
    ENDED = ("-", "ended")

    def __init__(self, mark: str, label: str) -> None:
        self.mark = mark
        self.label = label


_ORDER = {role: index for index, role in enumerate(Role)}
_BY_STATE = {
    **dict.fromkeys(DEAD, Role.ENDED),
    **dict.fromkeys(STARTING, Role.STARTING),
    RankState.CRASHED: Role.FAILED,
    RankState.SILENT: Role.HALTED,
    RankState.STOPPED: Role.HALTED,
    RankState.RUNNING: Role.RUNNING,
    RankState.DUMPED: Role.DUMPED,
    RankState.LOST: Role.MISSING,
}


class Overview:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.indexed = IndexedJob(job)
        self.verdict = diagnose(job)
        self.message = explain(job, self.verdict)
        # The stalled op that each rank waits in, and the one that it has not entered, nearest to the cause.
        self.waits_in: dict[int, Record] = {}
        self.absent_from: dict[int, Record] = {}
        for stall in reversed(self.verdict.stalls):
            self.waits_in.update((rank, self.own_record(rank, stall)) for rank in stall.waiting)
            self.absent_from.update(dict.fromkeys(stall.absent, stall.record))
        self.unrecorded = [r.rank for r in job.ranks if not (r.records or any(g.entered for g in r.groups))]
        self.roles = self._roles()

    def own_record(self, rank: int, stall: Stall) -> Record:
        """The rank's own record of a stalled op. For a message, that may be the other end's."""
        theirs, first = stall.record, stall.waiting[0]
        wanted = theirs.kind, theirs.peer
        if rank != first and theirs.kind is not Kind.COLLECTIVE:
            wanted = Kind.SEND if theirs.kind is Kind.RECV else Kind.RECV, first
        for record in self.indexed.ranks[rank].records:
            alike = record.group == theirs.group and (record.kind, record.peer) == wanted
            numbered = record.seq == theirs.seq or (record.peer is not None and 0 in (record.seq, theirs.seq))
            if alike and numbered and record.status is not Status.DONE:
                return record
        return theirs

    def _roles(self) -> list[Role]:
        roles = [Role.MISSING] * self.indexed.world_size
        for rank in self.job.ranks:
            role = _BY_STATE[rank.state]
            roles[rank.rank] = Role.EXCUSED if rank.excuse and role in (Role.RUNNING, Role.HALTED) else role
        verdict = self.verdict
        # Without records, nothing shows whether a rank waits.
        blind = (Role.DUMPED, Role.RUNNING) if verdict.kind is VerdictKind.UNKNOWN else (Role.DUMPED,)
        for number in self.unrecorded:
            roles[number] = Role.UNRECORDED if roles[number] in blind else roles[number]
        # A straggler's peers do run, and a rank that is no longer heard is not known to wait.
        waiting = () if verdict.kind is VerdictKind.STRAGGLER else verdict.waiting
        for number in waiting:
            if roles[number] not in (Role.MISSING, Role.EXCUSED):
                roles[number] = Role.WAITING
        for number in verdict.awaited if verdict.kind is VerdictKind.PAUSED else ():
            if roles[number] not in (Role.MISSING, Role.EXCUSED, Role.WAITING):
                roles[number] = Role.AWAITED
        for role, named in ((Role.SUSPECT, verdict.suspects), (Role.CULPRIT, verdict.culprits)):
            for number in named:
                roles[number] = role
        return roles

    def label(self, role: Role) -> str:
        if role is Role.CULPRIT:
            word = "slow" if self.verdict.kind is VerdictKind.STRAGGLER else role.label
            return word if self.verdict.confidence is Confidence.CERTAIN else f"likely {word}"
        return "out of sight" if role is Role.MISSING and self.job.partial else role.label

    def counts(self) -> list[tuple[Role, int]]:
        return [(role, count) for role in Role if (count := self.roles.count(role))]

    def by_interest(self) -> list[int]:
        """All ranks: the culprits, then one from each stalled op, nearest to the cause first, and so on."""
        place: dict[int, tuple[int, int]] = {}
        for index, stall in enumerate(self.verdict.stalls):
            for position, rank in enumerate(stall.waiting):
                place.setdefault(rank, (min(position, 1), index))
        return sorted(range(len(self.roles)), key=lambda r: (_ORDER[self.roles[r]], place.get(r, (0, 0))))

    def current_op(self, rank: int) -> Record | None:
        snapshot = self.indexed.ranks.get(rank)
        if snapshot is None or rank in self.waits_in:
            return self.waits_in.get(rank)
        return next((r for r in snapshot.records if r.status is Status.OPEN), None)

    def doing(self, rank: int) -> str:
        """One phrase on where the rank is."""
        snapshot = self.indexed.ranks.get(rank)
        if snapshot is None:
            return ""
        parts = [_STATES[snapshot.state]] if snapshot.state in _STATES else []
        if snapshot.state is RankState.CRASHED:
            parts.append(culprits.how_it_ended(snapshot.ending))
        if snapshot.excuse:
            parts.append(printable(snapshot.excuse.reason, 60))
        verb = "was in" if snapshot.state in (*DEAD, RankState.LOST) else "in"
        if (record := self.current_op(rank)) and snapshot.state is not RankState.INITIALIZING:
            waited = waited_s(snapshot, record)
            parts.append(f"{verb} {wording.op(self.indexed, record)}")
            parts[-1] += f" for {duration(waited)}" if waited and waited >= 1 else ""
        elif snapshot.stack and snapshot.state not in (RankState.ENDED, RankState.CRASHED):
            parts.append(f"{verb} {wording.stack(snapshot.stack, callers=0)}")
        elif rank in self.absent_from:
            parts.append(self.absence(rank))
        elif snapshot.records:
            parts.append(f"after {wording.op(self.indexed, snapshot.records[-1])}")
        if rank in self.verdict.awaited and snapshot.work and not snapshot.ending:
            parts.append(printable(snapshot.work, 100))
        # Being cancelled says the least: it befalls all ranks alike.
        return "; ".join([*parts, "cancelled"] if snapshot.state is RankState.CANCELLED else parts)

    def absence(self, rank: int) -> str:
        """What a rank of `absent_from` has not done."""
        missed = self.absent_from[rank]
        op = wording.op(self.indexed, missed)
        if not self.indexed.ranks[rank].records_current:
            return f"not seen to enter {op}"
        return (
            f"never entered {op}" if missed.kind is Kind.COLLECTIVE else f"never issued the other end of {op}"
        )
