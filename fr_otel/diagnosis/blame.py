"""From the ends of the chains to a verdict. The firmest kind of evidence wins."""

from collections.abc import Iterable
from dataclasses import replace

from fr_otel.diagnosis.elimination import Guess, by_elimination, in_different_ops
from fr_otel.diagnosis.graph import Chains, Node
from fr_otel.diagnosis.indexed_job import DEAD, last_state
from fr_otel.diagnosis.ops import Op
from fr_otel.diagnosis.stacks import seen_blocked
from fr_otel.model.record import UNKNOWN_OP, Kind, Stage, Status
from fr_otel.model.snapshot import BLOCKED, RankSnapshot, RankState
from fr_otel.model.verdict import Confidence, Verdict, VerdictKind

_UNRESPONSIVE = (RankState.SILENT, RankState.STOPPED)


def verdict_on(
    chains: Chains,
    kind: VerdictKind,
    culprits: Iterable[int] = (),
    *,
    sure: bool = True,
    causes: Iterable[Node] | None = None,
    suspects: Iterable[int] = (),
    reason: str = "",
    awaited: Iterable[int] | None = None,
) -> Verdict:
    indexed = chains.indexed
    culprits, suspects = tuple(sorted(culprits)), tuple(sorted(suspects))
    stalls, waits_for = chains.towards(culprits if causes is None else causes)
    waiting = chains.waiting() - (set() if kind is VerdictKind.DEADLOCK else set(culprits))
    sure = sure and not indexed.remembered and not indexed.job.estimated
    sure = sure and (indexed.on_record or kind is VerdictKind.CRASHED)
    return Verdict(
        kind,
        Confidence.CERTAIN if sure else Confidence.INFERRED,
        culprits,
        tuple(sorted(waiting)),
        indexed.missing,
        stalls,
        suspects=suspects,
        waits_for=waits_for,
        reason=reason,
        awaited=tuple(sorted({*(culprits or suspects), *chains.ends} if awaited is None else awaited)),
    )


def blame(chains: Chains) -> Verdict | None:
    """Returns the verdict on the stalls, or None where the awaited ranks are on their way again."""
    if chains.ends:
        return _ranks_that_wait_for_nobody(chains, chains.ends)
    if parted := in_different_ops(chains.indexed):
        return _as_guessed(chains, parted, chains.ops)
    dead_ends = [op for op in chains.dead_ends() if not _just_filled(chains, op)]
    unseen = chains.unseen()
    cycles = chains.cycles()
    # A recv may be posted long before it is needed, so a cycle through one proves less than other ends do.
    firm = [cycle for cycle in cycles if _proves_disorder(chains, cycle)]
    if firm or (cycles and not (dead_ends or unseen)):
        return _deadlock(chains, firm or cycles)
    if full := [op for op in dead_ends if not op.unseen and not op.open_ended]:
        return _all_waiting(chains, full)
    if not dead_ends and not unseen:
        return None
    if unseen and chains.indexed.on_record:
        return _out_of_sight(chains, unseen, dead_ends)
    return _as_guessed(chains, by_elimination(chains), dead_ends or chains.ops)


def _just_filled(chains: Chains, op: Op) -> bool:
    """Whether the last member came only now, so that the op has had no time to run."""
    if op.unseen or op.open_ended:
        return False
    return any(wait.young and wait.op is op for rank in op.waiting for wait in chains.waits.of[rank]) or any(
        chains.indexed.moving(rank) for rank in op.inside if rank not in op.waiting
    )


def _ranks_that_wait_for_nobody(chains: Chains, ends: list[int]) -> Verdict:
    indexed = chains.indexed
    frozen = chains.waits.frozen
    # Whether there is another rank that one of these could be waiting for without its showing.
    others = len(ends) > 1 or bool(indexed.missing) or len(indexed.ranks) - len(chains.waits.of) > 1

    def may_wait_unseen(rank: int) -> bool:
        snapshot = indexed.ranks[rank]
        running = last_state(snapshot) in (RankState.RUNNING, RankState.DUMPED) and snapshot.state not in DEAD
        return (others or snapshot.hides_p2p) and running and not snapshot.sees_p2p and rank not in frozen

    unproven = _unproven(chains, ends, others)
    culprits = [rank for rank in ends if rank not in unproven]
    if not culprits:
        reason = unproven[ends[0]]
        suspects = {*ends, *(peer for rank in ends for peer in _idle_peers(chains, rank))}
        return verdict_on(
            chains, VerdictKind.UNKNOWN, sure=False, causes=ends, suspects=suspects, reason=reason
        )

    absent = {rank for op in chains.ops for rank in op.absent}
    placed = {
        rank
        for op in chains.ops
        for record in list(op.waiting.values())[:1]
        for rank in op.absent
        if not indexed.view_of(rank, record.group).inferred
    }

    reached = {
        rank
        for op in chains.ops
        if any(record.stage is Stage.STARTED for record in op.waiting.values())
        for rank in op.absent
    }
    computing = [rank for rank in chains.edges if isinstance(rank, int) and indexed.computing(rank)]

    def gpu_doubted(rank: int) -> bool:
        """A GPU is known to be late only if another has arrived. One that is late may be the true cause."""
        return rank not in reached if rank in computing else bool(computing)

    def doubtful(rank: int) -> bool:
        snapshot = indexed.ranks[rank]
        state = last_state(snapshot)
        if state is RankState.NOT_STARTED:
            # Its process was not found, so only its silence speaks against it.
            return snapshot.pid is None
        # It may have gone on into an op, and wait there for another of the culprits.
        unread = others and state is RankState.SILENT and not snapshot.records_current
        unread |= state is RankState.DUMPED and not snapshot.records_current
        guessed = any(view.inferred for view in snapshot.groups) and rank not in placed
        return unread or guessed or rank in frozen or may_wait_unseen(rank) or gpu_doubted(rank)

    def unresponsive(rank: int) -> bool:
        snapshot = indexed.ranks[rank]
        state = last_state(snapshot)
        entered = rank not in absent and snapshot.state is not RankState.ENDED
        return state in _UNRESPONSIVE or rank in frozen or entered

    kind = VerdictKind.UNRESPONSIVE if any(map(unresponsive, culprits)) else VerdictKind.ABSENT
    without_data = _awaited_without_data(chains)
    return verdict_on(
        chains,
        kind,
        [*culprits, *without_data],
        sure=not without_data and not any(map(doubtful, culprits)),
        causes=[
            *culprits,
            *(op for op in chains.ops if set(op.unseen) & without_data and not chains.edges[op]),
        ],
        suspects={*unproven, *computing} - set(culprits),
    )


def _awaited_without_data(chains: Chains) -> set[int]:
    """Returns the ranks that left no data, though all other members of an op wait for them.

    A member whose view has frozen is blamed for such an op, but the one without data may never have come.
    Where a member is seen to be absent, that explains the op, and the one without data may only wait too.
    """
    waits = chains.waits
    return {
        op.unseen[0]
        for op in chains.ops
        if len(op.unseen) == 1 and not (op.absent or chains.indexed.job.partial or waits.queued(op))
        if waits.frozen.intersection(op.inside) and not chains.indexed.seen(op.unseen[0])
    }


def _unproven(chains: Chains, ends: list[int], others: bool) -> dict[int, str]:
    """The ends of chains that may only seem to be, each with the reason."""
    firm = {rank for op in chains.ops if not op.maybe_done for rank in chains.waits.holders(op)}
    unread = {rank for rank in ends if _may_wait_for_its_gpu(chains.indexed.ranks[rank])}
    computing = {rank for rank in ends if rank in chains.waits.gpu_stuck or rank in unread}
    found = {}
    for rank in ends:
        snapshot = chains.indexed.ranks[rank]
        running = snapshot.state in (RankState.RUNNING, RankState.DUMPED) and rank not in chains.waits.frozen
        # A device's ops return at once, so there a stack does not show a wait.
        placed = snapshot.stack and all(view.backend in ("gloo", "") for view in snapshot.groups)
        if others and running and snapshot.hides_p2p and not snapshot.sees_p2p and not placed:
            found[rank] = (
                "these records lack sends and recvs, so a rank that seems idle may be waiting in one"
            )
        elif snapshot.state is RankState.DUMPED and snapshot.sees_p2p and not snapshot.records_current:
            found[rank] = "the dumps are from different moments, and the job made progress between them"
        elif rank in unread and (len(ends) > len(unread) or _idle_peers(chains, rank)):
            found[rank] = "it holds the GIL, perhaps while it waits for its GPU"
        elif len(ends) > len(computing) and rank in computing:
            found[rank] = "its GPU is in a kernel that may be waiting for another rank"
        elif rank not in firm and len(ends) > 1:
            found[rank] = "a batch of sends and recvs is stuck, and the records do not say on which peer"
    return found


def _idle_peers(chains: Chains, rank: int) -> set[int]:
    """The ranks that it exchanges messages with, and that stand still in their own code."""
    indexed = chains.indexed
    peers = {record.peer for record in indexed.ranks[rank].records} & (
        indexed.ranks.keys() - chains.waits.of.keys()
    )
    return {
        peer.rank
        for peer in (indexed.ranks[number] for number in peers if number is not None)
        if peer.state is RankState.RUNNING and (peer.quiet_s or 0.0) >= indexed.job.limits.stall_s
    }


def _may_wait_for_its_gpu(rank: RankSnapshot) -> bool:
    """A call that blocks in CUDA can keep the GIL, and then the rank's latest ops go unread."""
    on_gpu = any(view.backend not in ("gloo", "") for view in rank.groups)
    return on_gpu and last_state(rank) is RankState.SILENT and not rank.records_current


def _proves_disorder(chains: Chains, cycle: list[Node]) -> bool:
    """Whether ranks are seen to have issued ops in orders that cannot both be served."""
    ops = [node for node in cycle if isinstance(node, Op)]
    records = [record for op in ops for record in op.waiting.values()]
    if any(record.op == UNKNOWN_OP and not record.payload.input_shapes for record in records):
        return False
    if all(record.kind is Kind.COLLECTIVE for record in records):
        return True
    if any(op.unseen and not op.absent for op in ops):
        return False
    return all(len(chains.waits.of[node]) == 1 for node in cycle if isinstance(node, int))


def _deadlock(chains: Chains, cycles: list[list[Node]]) -> Verdict:
    indexed = chains.indexed
    ranks = [node for cycle in cycles for node in cycle if isinstance(node, int)]
    ops = [node for cycle in cycles for node in cycle if isinstance(node, Op)]
    records = [record for op in ops for record in op.waiting.values()]
    by_p2p = any(record.kind is not Kind.COLLECTIVE for record in records)
    blocked = {rank for rank in ranks if seen_blocked(indexed.ranks[rank])}
    # A rank that has issued an op and gone on to something else does not wait in it yet.
    if free := [rank for rank in ranks if indexed.ranks[rank].thread_state not in (None, *BLOCKED)]:
        return verdict_on(chains, VerdictKind.ABSENT, free, sure=False)
    if by_p2p and all(indexed.backend(record) == "gloo" for record in records):
        # A rank that posted a recv and then hung in its own code closes a cycle too. Its stack gives it away.
        elsewhere = [
            rank
            for rank in ranks
            if rank not in blocked
            and (
                seen_blocked(indexed.ranks[rank]) is False
                or last_state(indexed.ranks[rank]) is RankState.SILENT
            )
        ]
        silent = [rank for rank in elsewhere if last_state(indexed.ranks[rank]) is RankState.SILENT]
        if silent:
            return verdict_on(chains, VerdictKind.UNRESPONSIVE, silent, sure=False)
        if elsewhere and blocked:
            return verdict_on(chains, VerdictKind.ABSENT, elsewhere, sure=False)
    # Where few stand against many, the many are in the cycle but have probably done nothing wrong.
    in_cycle = set(ranks)
    even = len({len(in_cycle.intersection(op.waiting)) for op in ops}) == 1
    sure = even and all(op.absent for op in ops) and (not by_p2p or len(blocked) == len(ranks))
    return verdict_on(chains, VerdictKind.DEADLOCK, ranks, sure=sure)


def _all_waiting(chains: Chains, ops: list[Op]) -> Verdict:
    stuck = {rank for op in ops if op.finished for rank in op.waiting}
    return verdict_on(
        chains,
        VerdictKind.ALL_WAITING,
        sure=not stuck,
        causes=ops,
        suspects=stuck,
        awaited={rank for op in ops for rank in op.waiting},
    )


def _out_of_sight(chains: Chains, unseen: list[int], dead_ends: list[Op]) -> Verdict:
    indexed = chains.indexed
    causes = [op for op in chains.ops if op.unseen and not op.absent] or dead_ends
    lost = [rank for rank in unseen if rank in indexed.ranks and not indexed.seen(rank)]
    silent = [rank for rank in unseen if not indexed.seen(rank)]
    # If just half of the files are missing, most often nobody has fetched the second node's.
    most = max(1, (indexed.world_size - 1 if indexed.from_files else indexed.world_size) // 2)
    if lost or (silent and not indexed.job.partial and len(indexed.missing) <= most):
        # A node has no agent until one of its ranks is known to be one.
        begun = any(
            r.status is Status.DONE and r.seq for rank in indexed.ranks.values() for r in rank.records
        )
        kind = VerdictKind.UNRESPONSIVE if lost or begun or indexed.from_files else VerdictKind.ABSENT
        return verdict_on(chains, kind, lost or silent, sure=False, causes=causes)
    if not silent:
        reason = "the ranks that could be holding it up keep no record of it"
    elif indexed.job.partial and indexed.from_files:
        reason = "the ranks that could be the cause are not in the files that were read"
    elif indexed.job.partial:
        reason = "the ranks that could be the cause have not started, or are on a node that is out of sight"
    else:
        reason = "half of the ranks or more left no data, and any of them could be the cause"
    return verdict_on(chains, VerdictKind.UNKNOWN, sure=False, causes=causes, suspects=unseen, reason=reason)


def _as_guessed(chains: Chains, guess: Guess, ops: list[Op]) -> Verdict:
    named = guess.kind is not VerdictKind.UNKNOWN
    verdict = verdict_on(
        chains,
        guess.kind,
        guess.ranks if named else (),
        sure=False,
        causes=ops,
        suspects=() if named else guess.ranks,
        reason=guess.reason,
        awaited=guess.awaited or None,
    )
    if guess.kind in (VerdictKind.ABSENT, VerdictKind.UNRESPONSIVE) and not guess.awaited:
        # The way there is not known, so each rank is shown to wait for the end of it.
        links = tuple((rank, verdict.culprits[0]) for rank in verdict.waiting)
        verdict = replace(verdict, waits_for=links if len(verdict.culprits) == 1 else ())
    return replace(verdict, cause=guess.cause)
