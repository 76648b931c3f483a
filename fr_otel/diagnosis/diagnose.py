"""The one diagnosis: from what is known of a job to a verdict. Pure, and linear in the records."""

from dataclasses import replace
from functools import partial

from fr_otel.diagnosis.blame import blame, verdict_on
from fr_otel.diagnosis.dead_links import with_dead_links
from fr_otel.diagnosis.divergence import with_divergence
from fr_otel.diagnosis.endings import Endings, aborted_by_its_gpu, read_endings
from fr_otel.diagnosis.explain import with_cause
from fr_otel.diagnosis.graph import Chains
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.judge import judge
from fr_otel.diagnosis.link_cause import with_link_cause
from fr_otel.diagnosis.mismatch import Disagreement, Mismatches, in_pair
from fr_otel.diagnosis.no_stall import without_a_stall
from fr_otel.diagnosis.ops import Op
from fr_otel.diagnosis.other_worlds import diagnose_among_worlds, is_one_of_several
from fr_otel.diagnosis.out_of_step import with_out_of_step
from fr_otel.diagnosis.recurrence import with_saved_recurrence
from fr_otel.diagnosis.reported import as_reported
from fr_otel.diagnosis.roles import is_a_server
from fr_otel.diagnosis.told import prefer_told
from fr_otel.diagnosis.waits import Waits
from fr_otel.diagnosis.without_records import nothing_waits, with_unplaced
from fr_otel.model.record import Kind, Record, Status
from fr_otel.model.snapshot import Job, RankSnapshot, RankState
from fr_otel.model.verdict import Verdict, VerdictKind
from fr_otel.performance.stragglers import with_stragglers

_NO_CULPRIT = (VerdictKind.ALL_WAITING, VerdictKind.UNKNOWN)


def diagnose(job: Job, stragglers: bool = True) -> Verdict:
    if job.reported:
        return as_reported(job, job.reported)
    stragglers = stragglers and not is_a_server(job)
    if is_one_of_several(job):
        return diagnose_among_worlds(job, partial(_of_one_world, stragglers=stragglers), _by_waits)
    return _of_one_world(job, stragglers)


def _by_waits(job: Job) -> Verdict:
    indexed = IndexedJob(job)
    return with_cause(indexed, judge(indexed, _who_is_awaited(indexed, stragglers=False)))


def _of_one_world(job: Job, stragglers: bool) -> Verdict:
    indexed = IndexedJob(job)
    finding = with_dead_links(indexed, _who_is_awaited(indexed, stragglers))
    verdict = with_divergence(indexed, judge(indexed, finding))
    if not verdict.is_hang_or_crash:
        verdict = with_out_of_step(indexed, verdict)
    verdict = with_cause(indexed, with_unplaced(verdict, job.failure))
    return prefer_told(job, with_saved_recurrence(job, with_link_cause(indexed, verdict)))


def _who_is_awaited(indexed: IndexedJob, stragglers: bool) -> Verdict:
    endings = read_endings(indexed)
    waits = Waits(indexed, endings)
    origins = [wait.op for found in waits.of.values() for wait in found if wait.stalled]
    broken = [wait.op for found in waits.of.values() for wait in found if wait.broken]

    if endings.first:
        return _crash(Chains(waits, [wait.op for found in waits.of.values() for wait in found]), endings)
    if origins:
        chains = Chains(waits, origins + broken)
        verdict = blame(Chains(waits, origins) if broken else chains)
        if verdict := _mismatch(chains, verdict, endings) or verdict:
            return verdict
    if endings.victims:
        chains = Chains(waits, broken)
        if verdict := _mismatch(chains, None, endings) or _broken(chains, endings):
            return verdict
    if not (indexed.on_record or endings.all_killed):
        return nothing_waits(indexed)
    verdict = without_a_stall(waits, endings)
    return (
        with_stragglers(indexed, verdict) if stragglers and verdict.kind is VerdictKind.HEALTHY else verdict
    )


def _crash(chains: Chains, endings: Endings) -> Verdict:
    indexed = chains.indexed
    if endings.alike:
        return replace(verdict_on(chains, VerdictKind.CRASHED), failed_alike=endings.first)
    # Its last ops went unread, so it may have been aborted inside one, by what a peer sent.
    aborted = [
        rank
        for rank in map(indexed.ranks.__getitem__, endings.first)
        if rank.ending and rank.ending.signal == "SIGABRT"
        if not rank.records_current and rank.in_distributed is not False
    ]
    doubted = [rank.rank for rank in aborted if _peer_may_have_aborted(chains, rank)]
    if culprits := [rank for rank in endings.first if rank not in doubted]:
        by_gpu = any(aborted_by_its_gpu(indexed, indexed.ranks[rank]) for rank in culprits)
        reason = "neither a timeout nor NCCL ended it, which points to a CUDA error on its GPU; see its log"
        sure = len(aborted) == len(doubted) and not (by_gpu or endings.doubtful)
        verdict = verdict_on(
            chains,
            VerdictKind.CRASHED,
            culprits,
            sure=sure,
            reason=reason if by_gpu else "",
            awaited=culprits,
        )
    else:
        pairs = [op.members for op in chains.ops if len(op.members) == 2 and set(op.members) & set(doubted)]
        suspects = {*doubted, *(rank for pair in pairs for rank in pair)}
        reason = "it may have died inside an op, and gloo aborts a rank whose peer sends a wrong size"
        verdict = verdict_on(
            chains, VerdictKind.CRASHED, sure=False, causes=doubted, suspects=suspects, reason=reason
        )
    return _mismatch(chains, verdict, endings) or verdict


def _peer_may_have_aborted(chains: Chains, rank: RankSnapshot) -> bool:
    """Whether a peer's wrong tensor size could have made gloo abort this rank.

    It could not if all its peers are seen, and they agree on the op that they are in or are in none.
    """
    indexed = chains.indexed
    if any(view.backend not in ("gloo", "") for view in rank.groups):
        return False
    ops = [op for op in chains.ops if rank.rank in op.members]
    entered = {member for op in ops for member in op.inside}

    def accounted_for(peer: int) -> bool:
        other = indexed.ranks.get(peer)
        return other is not None and (
            other.records_current or other.in_distributed is False or peer in entered
        )

    peers = (peer for peer in range(indexed.world_size) if peer != rank.rank)
    return any(len(op.members) == 2 for op in ops) or not all(map(accounted_for, peers))


def _broken(chains: Chains, endings: Endings) -> Verdict | None:
    """Gives the verdict on ops that failed without a long wait, because a peer went away.

    Being a step behind proves nothing here.
    """
    indexed = chains.indexed
    needed = {rank for op in chains.ops for rank in (*op.absent, *op.inside)}
    if any(op.open_ended for op in chains.ops):
        needed = set(indexed.ranks)
    left = [
        r for r in sorted(needed) if indexed.ranks[r].state is RankState.ENDED and r not in chains.waits.of
    ]
    if endings.cancelled:
        return None
    if left:
        return verdict_on(chains, VerdictKind.ABSENT, left, sure=all(rank in chains.ends for rank in left))
    lost = [
        rank for op in chains.ops for rank in op.unseen if rank in indexed.ranks and not indexed.seen(rank)
    ]
    if lost:
        return verdict_on(chains, VerdictKind.UNRESPONSIVE, set(lost), sure=False, causes=chains.ops)
    reason = "ranks died inside an op, where a peer or the network may be the cause"
    if indexed.job.partial and indexed.on_record:
        reason += "; only this node is seen"
    return verdict_on(
        chains,
        VerdictKind.CRASHED,
        sure=False,
        causes=chains.ops,
        suspects=_first_victims(indexed, endings),
        reason=reason,
    )


def _first_victims(indexed: IndexedJob, endings: Endings) -> list[int]:
    """Returns the ranks that were aborted, if any. The others only lost their connection to these."""
    aborted = [rank for rank in endings.victims if (ending := indexed.ranks[rank].ending) and ending.signal]
    return aborted or list(indexed.missing if not indexed.job.partial else ())


def _disagreements(chains: Chains, endings: Endings) -> list[Disagreement]:
    indexed = chains.indexed
    stuck_at: dict[str, list[int]] = {}
    pairs: list[Op] = []
    for op in chains.ops:
        for record in list(op.waiting.values())[:1]:
            if record.kind is not Kind.COLLECTIVE:
                pairs.append(op)
            elif record.seq:
                stuck_at.setdefault(record.group, []).append(record.seq)
    stopped_in: list[Record] = []
    for rank in (*endings.first, *chains.waits.frozen):
        records = indexed.ranks[rank].records
        stopped_in += [r for r in records if r.status is not Status.DONE][:1] or records[-1:]
    # A rank's last op is read when it dies, and older ones may look open only because no dump followed.
    for rank in endings.victims:
        stopped_in += [r for r in indexed.ranks[rank].records if r.status is Status.OPEN][-1:]
    for record in stopped_in:
        if record.kind is Kind.COLLECTIVE and record.seq:
            stuck_at.setdefault(record.group, []).append(record.seq + (record.status is Status.DONE))
    mismatches = Mismatches(indexed)
    found = [mismatches.in_group(group, seqs) for group, seqs in stuck_at.items()]
    found += [in_pair(indexed, chains.waits.ops, op) for op in pairs]
    return [disagreement for disagreement in found if disagreement]


def _mismatch(chains: Chains, other: Verdict | None, endings: Endings) -> Verdict | None:
    """Returns a mismatch, where it explains the trouble better than the `other` verdict does."""

    def explains(found: Disagreement) -> bool:
        if found.since is None:
            # An error of the rank's own stands, unless the rank had a part in the op.
            took_part = any(set(side.ranks) & set(endings.first) for side in found.mismatch.sides)
            return (
                not endings.first
                or took_part
                or not (other and other.culprits)
                or _died_unread(chains, endings)
            )
        # It went through on every member, and may have been harmless.
        if other is None or other.kind in _NO_CULPRIT:
            return other is not None or bool(endings.victims)
        return found.since == 0 and (bool(endings.first) or bool(set(found.odd) & set(other.culprits)))

    indexed = chains.indexed
    if indexed.job.estimated:
        return None
    found = sorted(filter(explains, _disagreements(chains, endings)), key=lambda d: (not d.sure, not d.odd))
    if not found:
        return None
    best = found[0]
    culprits = {rank for d in found if d.sure == best.sure for rank in d.odd}
    # A few lines of a large job's log make no majority.
    if (
        not indexed.on_record
        and indexed.missing
        and 2 * len(best.mismatch.sides[-1].ranks) < indexed.world_size
    ):
        culprits = set()
    sides = {rank for side in best.mismatch.sides for rank in side.ranks}
    at = best.mismatch.sides[0].record
    causes = [op for op in chains.ops if any(r.group == at.group for r in list(op.waiting.values())[:1])]
    verdict = verdict_on(
        chains,
        VerdictKind.MISMATCH,
        culprits,
        sure=(best.sure or not culprits) and best.since is None,
        causes=sorted(causes, key=lambda op: next(iter(op.waiting.values())).seq),
        suspects=() if culprits else sides,
        awaited=other.awaited if other and other.awaited else sides,
    )
    return replace(verdict, mismatch=best.mismatch)


def _died_unread(chains: Chains, endings: Endings) -> bool:
    return not all(chains.indexed.ranks[rank].records_current for rank in endings.first)
