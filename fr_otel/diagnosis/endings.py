"""Tells the rank that failed on its own account from those that a failure, a hang or a cancel took."""

from dataclasses import dataclass, replace

from fr_otel.diagnosis import errors
from fr_otel.diagnosis.indexed_job import DEAD, IndexedJob, last_state, waited_s
from fr_otel.model.record import Record, Status
from fr_otel.model.snapshot import Ending, RankSnapshot, RankState

# The agent notices endings a little late, so those closer than this have no known order.
_SAME_MOMENT_NS = 200_000_000
# A launcher's SIGKILL, or an error in a clean-up, comes at least this long after the first ending.
_AFTERMATH_NS = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Endings:
    # On each host, the first rank to fail on its own account, and those that failed in the same way.
    first: tuple[int, ...] = ()
    # Died in an op, or of an op's error: the cause may be any peer.
    victims: frozenset[int] = frozenset()
    # Ranks were told to stop before anything near them had failed.
    cancelled: bool = False
    # Every rank got SIGKILL at one moment, which no rank does to the others.
    all_killed: bool = False
    # `first` are so many, and so alike, that the fault is the job's and not theirs.
    alike: bool = False
    # Their own error is not known, or the other ranks may yet raise the same or have done so unseen.
    doubtful: bool = False


def _at(rank: RankSnapshot) -> int:
    return rank.ending.at_ns if rank.ending else 0


def _signal(rank: RankSnapshot) -> str | None:
    return rank.ending.signal if rank.ending else None


def _exception(rank: RankSnapshot) -> str:
    return (rank.ending.exception or "") if rank.ending else ""


def failed_ops(rank: RankSnapshot) -> list[Record]:
    """The failed ops after which the rank did not carry on."""
    failed = []
    carried_on_ns = None
    for record in reversed(rank.records):
        if record.status is Status.DONE and carried_on_ns is None:
            carried_on_ns = record.start_ns
        elif record.status is Status.FAILED and (
            carried_on_ns is None or record.start_ns + (record.duration_ns or 0) > carried_on_ns
        ):
            failed.append(record)
    return failed[::-1]


def is_from_a_peer(ending: Ending) -> bool:
    return ending.from_op or errors.is_from_an_op(ending.exception or "", ending.traceback)


def raised_by_an_op(rank: RankSnapshot) -> bool:
    relayed = errors.is_another_ranks(_exception(rank), rank.rank)
    return rank.ending is not None and (relayed or is_from_a_peer(rank.ending))


def timed_out(rank: RankSnapshot, record: Record) -> bool:
    if errors.says_timeout(record.error or ""):
        return True
    if raised_by_an_op(rank) and errors.says_timeout(_exception(rank)):
        return True
    waited = waited_s(rank, record)
    ended = record.status is Status.FAILED or rank.state is RankState.CRASHED
    return ended and waited is not None and bool(record.timeout_s) and waited >= (record.timeout_s or 0.0)


def aborted_by_its_gpu(indexed: IndexedJob, rank: RankSnapshot) -> bool:
    """Whether a CUDA error made NCCL's watchdog abort the rank.

    It flags a timeout or a peer's error first.
    """
    unfinished = [record for record in rank.records if record.status is not Status.DONE]
    return (
        _signal(rank) == "SIGABRT"
        and last_state(rank) is RankState.RUNNING
        and bool(unfinished)
        and all(indexed.backend(record).startswith("nccl") for record in unfinished)
        and all(errors.is_from_its_gpu(record.error) for record in unfinished if record.error)
        and not any(timed_out(rank, record) for record in unfinished)
    )


def _is_victim(indexed: IndexedJob, rank: RankSnapshot) -> bool:
    if raised_by_an_op(rank):
        return True
    if errors.is_misuse(_exception(rank)):
        return False
    # An op that fails while the rank is already on its way out is an effect of its own error.
    if any(not _at(rank) or op.start_ns + (op.duration_ns or 0) <= _at(rank) for op in failed_ops(rank)):
        return True
    if _exception(rank) or last_state(rank) is RankState.STOPPED:
        return False
    waits = [
        waited_s(rank, r) or 0.0
        for r in rank.records
        if r.status is Status.OPEN and not indexed.idle(r.group)
    ]
    # gloo aborts the receiver of a wrong size, and NCCL's watchdog aborts whoever times out.
    if _signal(rank) == "SIGABRT":
        return bool(waits) and not aborted_by_its_gpu(indexed, rank)
    return last_state(rank) is not RankState.SILENT and max(waits, default=0.0) >= indexed.job.limits.stall_s


def _by_host(ranks: list[RankSnapshot]) -> dict[str | None, list[RankSnapshot]]:
    hosts: dict[str | None, list[RankSnapshot]] = {}
    for rank in sorted(ranks, key=_at):
        hosts.setdefault(rank.host or rank.node, []).append(rank)
    return hosts


def read_endings(indexed: IndexedJob) -> Endings:
    ended = [r for r in indexed.ranks.values() if r.state in (RankState.CRASHED, RankState.CANCELLED)]
    victims = frozenset(r.rank for r in ended if r.state is RankState.CRASHED and _is_victim(indexed, r))
    hung = any(
        timed_out(rank, record) or (waited_s(rank, record) or 0.0) >= indexed.job.limits.stall_s
        for rank in ended
        if rank.rank in victims
        for record in rank.records
        if record.status is not Status.DONE
    )
    first: list[RankSnapshot] = []
    failed: list[RankSnapshot] = []
    cancelled = False
    # A cancel aborts nobody at once. But when one rank is aborted, a launcher cancels the others on any host.
    aborted_ns = min((_at(r) for r in ended if _signal(r) == "SIGABRT"), default=None)
    hosts = _by_host(ended)
    for ranks in hosts.values():
        cancel_ns = next((_at(r) for r in ranks if r.state is RankState.CANCELLED), None)
        if cancel_ns is not None and cancel_ns <= _at(ranks[0]) + _SAME_MOMENT_NS:
            cancelled |= aborted_ns is None or aborted_ns > cancel_ns + _SAME_MOMENT_NS
        own = []
        for rank in ranks:
            if rank.state is not RankState.CRASHED or rank.rank in victims:
                continue
            if errors.is_cancel(_exception(rank)):
                cancelled = True
            elif not _in_the_aftermath(rank, _at(ranks[0]), cancel_ns, hung):
                own.append(rank)
        first += [r for r in own if r is own[0] or _killed_together(own[0], r)]
        failed += own
    if len(first) == len(indexed.ranks) > 1 and all(_signal(r) == "SIGKILL" for r in ended):
        return Endings((), victims, cancelled, all_killed=True)
    return _with_the_same(indexed, Endings((), victims, cancelled), first, failed)


def _how(rank: RankSnapshot) -> object:
    """Returns a key that is equal for ranks that failed in the same way.

    A kill or an abort says nothing of why.
    """
    if _exception(rank):
        return errors.kind_of(_exception(rank))
    if rank.ending is None or _signal(rank) in ("SIGKILL", "SIGABRT"):
        return ("only", rank.rank)
    return _signal(rank) or rank.ending.exit_code


def _with_the_same(
    indexed: IndexedJob, endings: Endings, first: list[RankSnapshot], failed: list[RankSnapshot]
) -> Endings:
    """Which of two ranks with the same error came first is chance, so they are named together or not at all.

    They are not named if they are most of the job, or if no rank is seen to have got past that error.
    """
    if not first:
        return endings
    groups: dict[object, set[int]] = {}
    for rank in failed:
        groups.setdefault(_how(rank), set()).add(rank.rank)
    leading = [groups[how] for how in dict.fromkeys(map(_how, first))]
    same = max(leading, key=len)
    unread = {rank.rank for rank in failed if rank.ending and rank.ending.text_missing}
    if any(_exception(indexed.ranks[rank]) for rank in same) and 2 * len(same | unread) > indexed.world_size:
        same = same | unread
    others = [rank for rank in indexed.ranks.values() if rank.rank not in same]
    got_past = any(
        rank.rank in endings.victims
        or rank.state is RankState.ENDED
        or any(r.status is Status.OPEN and not indexed.idle(r.group) for r in rank.records)
        for rank in others
    )
    if len(same) > 1 and (2 * len(same) > indexed.world_size or not got_past):
        began_ns = min(_at(indexed.ranks[rank]) for rank in same)
        # Another error that came before theirs may be what brought it about.
        earlier = [rank.rank for rank in first if rank.rank not in same and _at(rank) < began_ns]
        # So may a GPU that reports a fault.
        faulty = {rank for rank in same if any(signal.kind == "gpu" for signal in indexed.ranks[rank].health)}
        origin = earlier or (faulty if faulty < same else ())
        return replace(endings, first=tuple(sorted(origin or same)), alike=not origin)
    named = {rank for group in leading for rank in group}
    unsettled = bool(indexed.missing) or any(rank.state not in DEAD for rank in others)
    may_follow = unsettled and not got_past and any(map(_exception, first))
    return replace(
        endings, first=tuple(sorted(named - unread or named)), doubtful=may_follow or named <= unread
    )


def _in_the_aftermath(rank: RankSnapshot, first_ns: int, cancel_ns: int | None, hung: bool) -> bool:
    if _signal(rank) == "SIGKILL":
        # What a launcher does to a rank that outlasts SIGTERM, as a stopped one must.
        return hung or _at(rank) > first_ns + _AFTERMATH_NS
    return cancel_ns is not None and _at(rank) > cancel_ns + _AFTERMATH_NS


def _killed_together(one: RankSnapshot, other: RankSnapshot) -> bool:
    return _signal(one) == _signal(other) == "SIGKILL" and _at(other) - _at(one) <= _SAME_MOMENT_NS
