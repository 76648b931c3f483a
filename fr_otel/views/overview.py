"""Arranges a job's verdict and its graph by rank. Every view is drawn from this, and judges nothing."""

from collections import Counter
from enum import Enum

from fr_otel.diagnosis.diagnose import diagnose
from fr_otel.diagnosis.indexed_job import DEAD, STARTING, IndexedJob, waited_s
from fr_otel.diagnosis.wait_graph import missed_ops, wait_graph
from fr_otel.messages import culprits, others, wording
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


class Tone(Enum):
    """How the job is, in the few colours that a view has for it. Only `GOOD` is green."""

    GOOD = "good"
    PAUSED = "paused"
    SLOW = "slow"
    UNSURE = "unsure"
    BAD = "bad"


class Role(Enum):
    """A rank's part in the verdict, the most telling first. Each has a mark, so that no view needs colour."""

    CULPRIT = ("X", "at fault")
    SUSPECT = ("!", "suspect")
    COSTLY = ("+", "loses time")
    AWAITED = ("a", "awaited")
    MISSING = ("?", "no data")
    WAITING = ("w", "waiting")
    EXCUSED = ("p", "paused")
    FAILED = ("f", "failed")
    HALTED = ("h", "not answering")
    STARTING = ("s", "starting")
    RUNNING = (".", "running")
    UNRECORDED = ("n", "recorded nothing")
    NOT_WAITING = ("o", "not waiting")
    ENDED = ("-", "ended")

    def __init__(self, mark: str, label: str) -> None:
        self.mark = mark
        self.label = label


ROLE_ORDER = {role: index for index, role in enumerate(Role)}
_BY_STATE = {
    **dict.fromkeys(DEAD, Role.ENDED),
    **dict.fromkeys(STARTING, Role.STARTING),
    RankState.CRASHED: Role.FAILED,
    RankState.SILENT: Role.HALTED,
    RankState.STOPPED: Role.HALTED,
    RankState.RUNNING: Role.RUNNING,
    RankState.DUMPED: Role.NOT_WAITING,
    RankState.LOST: Role.MISSING,
}


class Overview:
    """Holds a job's verdict, message and graph, and each rank's role. Nothing changes once it is made."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.indexed = IndexedJob(job)
        self.verdict = verdict = diagnose(job)
        self.message = explain(job, verdict)
        self.waits = wait_graph(verdict)
        # Each waiting rank's own record of the op that it waits in.
        self.waits_in = {r: self.own_record(r, wait.stall) for r, wait in self.waits.items() if wait.stall}
        holders = {rank for stall in verdict.stalls for rank in stall.holders}
        if verdict.kind in (VerdictKind.ABSENT, VerdictKind.UNRESPONSIVE):
            holders.update(verdict.culprits)
        # The op that each rank holds up, for the ranks that wait in none themselves.
        self.missed = {r: op for r, op in missed_ops(verdict).items() if r in holders and r not in self.waits}
        # The loss that the headline names, in a job that has no culprit.
        lost = verdict.lost_time if verdict.kind is VerdictKind.HEALTHY and not verdict.out_of_step else None
        self.loss = lost.parts[0] if lost and lost.is_notable else None
        self.tone = self._tone()
        self.roles = self._roles()

    def own_record(self, rank: int, stall: Stall) -> Record:
        """Finds the rank's own record of a stalled op. The stall has only that of its first rank."""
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

    def _tone(self) -> Tone:
        kind = self.verdict.kind
        if kind is VerdictKind.HEALTHY:
            return Tone.BAD if self.verdict.out_of_step else Tone.SLOW if self.loss else Tone.GOOD
        if kind is VerdictKind.UNKNOWN and not self.verdict.hangs:
            return Tone.UNSURE
        return {VerdictKind.PAUSED: Tone.PAUSED, VerdictKind.STRAGGLER: Tone.SLOW}.get(kind, Tone.BAD)

    def _roles(self) -> list[Role]:
        """Gives each rank the part that the verdict names it for, or else the one that its state shows."""
        verdict, roles = self.verdict, [Role.MISSING] * self.indexed.world_size
        for rank in self.job.ranks:
            role = _BY_STATE[rank.state]
            if rank.excuse and role in (Role.RUNNING, Role.HALTED):
                role = Role.EXCUSED
            elif role is Role.RUNNING and self.tone not in (Tone.GOOD, Tone.SLOW):
                role = Role.NOT_WAITING
            # Without records, nothing shows whether a rank waits.
            is_blind = not (rank.records or any(view.entered for view in rank.groups))
            roles[rank.rank] = Role.UNRECORDED if role is Role.NOT_WAITING and is_blind else role
        out_of_step = verdict.out_of_step if verdict.kind is VerdictKind.HEALTHY else None
        for role, named in (
            (Role.AWAITED, [rank for rank in verdict.awaited if self.indexed.seen(rank)]),
            (Role.WAITING, self.waits),
            (Role.COSTLY, self.loss.ranks if self.loss else ()),
            (Role.SUSPECT, verdict.suspects),
            (Role.CULPRIT, out_of_step.ranks if out_of_step else verdict.culprits),
        ):
            for number in named:
                roles[number] = role
        return roles

    def label(self, role: Role) -> str:
        """Names a role in the words that fit this verdict."""
        kind = self.verdict.kind
        if self.verdict.links and role in (Role.CULPRIT, Role.SUSPECT):
            return "cut off" if role is Role.CULPRIT else "at a dead link"
        if role is Role.CULPRIT:
            word = {VerdictKind.STRAGGLER: "slow", VerdictKind.HEALTHY: "out of step"}.get(kind, role.label)
            return word if self.verdict.confidence is Confidence.CERTAIN else f"likely {word}"
        if role is Role.COSTLY and self.loss:
            return self.loss.cause.value.replace("_", " ")
        if role is Role.WAITING and kind is VerdictKind.STRAGGLER:
            return "kept waiting"
        if role is Role.NOT_WAITING and self.tone is Tone.SLOW:
            return "in no op"
        return "out of sight" if role is Role.MISSING and self.job.partial else role.label

    def counts(self) -> list[tuple[Role, int]]:
        return sorted(Counter(self.roles).items(), key=lambda item: ROLE_ORDER[item[0]])

    def by_interest(self) -> list[int]:
        """Orders all ranks by role. Among the waiting, one rank of each op comes first, the nearest first."""
        place = {
            rank: (wait.stall is not None and rank != wait.stall.waiting[0], index)
            for index, (rank, wait) in enumerate(self.waits.items())
        }
        return sorted(range(len(self.roles)), key=lambda r: (ROLE_ORDER[self.roles[r]], place.get(r, ())))

    def awaits(self, rank: int) -> str:
        """Says whom the rank waits for, such as `for rank 3`. Empty where the graph has nobody."""
        if not ((wait := self.waits.get(rank)) and (awaited := others.awaited_in(self.job, wait))):
            return ""
        return f"for {awaited}" + " (inferred)" * wait.is_inferred

    def current_op(self, rank: int) -> Record | None:
        """Returns the op that the rank waits in or, in a job without a stall, the one that it has open."""
        if self.verdict.stalls or rank not in self.indexed.ranks:
            return self.waits_in.get(rank)
        return next((r for r in self.indexed.ranks[rank].records if r.status is Status.OPEN), None)

    def in_op(self, rank: int, record: Record) -> str:
        """Says that the rank is in this op, and since when."""
        waited = waited_s(self.indexed.ranks[rank], record) or 0.0
        return f"in {wording.op(self.indexed, record)}" + f" for {duration(waited)}" * (waited >= 1)

    def omission(self, rank: int) -> str:
        """Says what a rank of `missed` has not done. In a pause it may still do it."""
        missed = self.missed[rank]
        if self.verdict.kind is VerdictKind.PAUSED:
            op = wording.op(self.indexed, missed.stall.record._replace(peer=None))
            return f"has yet to do its part in {op}"
        return culprits.omission(self.indexed, rank, missed)

    def doing(self, rank: int) -> str:
        """Says in a few phrases where the rank is. Empty for one that is between two ops."""
        snapshot = self.indexed.ranks.get(rank)
        if snapshot is None:
            return ""
        parts = [_STATES.get(snapshot.state, "")]
        if snapshot.state is RankState.CRASHED:
            parts.append(culprits.how_it_ended(snapshot.ending))
        if snapshot.excuse:
            parts.append(printable(snapshot.excuse.reason, 60))
        was = "was " * (snapshot.state in (*DEAD, RankState.LOST))
        if (record := self.current_op(rank)) and snapshot.state is not RankState.INITIALIZING:
            parts.append(was + self.in_op(rank, record))
        elif snapshot.stack and snapshot.state not in (RankState.ENDED, RankState.CRASHED):
            parts.append(f"{was}in {wording.stack(snapshot.stack, callers=0)}")
        elif rank in self.missed and self.indexed.seen(rank):
            parts.append(self.omission(rank))
        if self.roles[rank] in (Role.CULPRIT, Role.AWAITED) and not snapshot.ending:
            parts.append(printable(snapshot.work, 100))
        # Being cancelled says the least: it befalls all ranks alike.
        parts.append("cancelled" * (snapshot.state is RankState.CANCELLED))
        return "; ".join(filter(None, parts))
