"""Sorts the ranks of a hang into sides, by the call that each made first after they parted."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from fr_otel.diagnosis.forks import fork_of
from fr_otel.diagnosis.histories import Detail, History, Issued, Path, likeness, owner_of
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.stacks import call_path, is_leaving
from fr_otel.model.record import Status
from fr_otel.model.snapshot import RankState
from fr_otel.model.verdict import Turn, Verdict, VerdictKind

# Ranks with the same history are looked at once. Beyond this many different ones, none is.
_MOST_HISTORIES = 64
_LATEST = 200
_Likeness = tuple[int, RankState]
_Pairs = dict[tuple[_Likeness, _Likeness], tuple[list[int], list[int]]]
_Ranks = Sequence[int]


@dataclass(slots=True)
class Party:
    """Ranks that went the same way, as the history of one of them shows it."""

    ranks: set[int]
    history: History
    # The position of its first op on that way. It is past its last op if it has issued none since.
    at: int
    is_shared_code: bool

    @property
    def op(self) -> Issued | None:
        return self.history.ops[self.at] if self.at < len(self.history.ops) else None

    @property
    def turn(self) -> Turn:
        if self.op:
            return self.history.turn(self.at)
        return Turn.ENDED if _has_ended(self.history) else Turn.NONE_YET

    @property
    def is_committed(self) -> bool:
        """Whether it waits in an op or has ended, and so will make no other call."""
        return any(op.is_open for op in self.history.ops) or _has_ended(self.history)

    @property
    def path(self) -> Path:
        """Where it went. The stack of a rank that has ended is from some moment before."""
        if self.op:
            return self.history.path_at(self.at)
        return () if _has_ended(self.history) else call_path(self.history.rank.stack)

    @property
    def latest_paths(self) -> list[Path]:
        """The paths of its last ops before the ranks parted."""
        return [op.path for op in self.history.ops[: self.at][-_LATEST:]]


def _has_ended(history: History) -> bool:
    return history.rank.state is RankState.ENDED or is_leaving(history.rank)


def _opposed(verdict: Verdict) -> Iterator[tuple[_Ranks, _Ranks]]:
    """The sets of ranks that the hang sets against each other."""
    if verdict.mismatch:
        *few, most = verdict.mismatch.sides
        yield from ((side.ranks, most.ranks) for side in few)
        return
    ends = set(verdict.awaited or verdict.culprits)
    for stall in verdict.stalls:
        if verdict.kind is not VerdictKind.DEADLOCK:
            yield stall.waiting, [rank for rank in stall.absent if rank in ends]
        elif ends.intersection(stall.waiting):
            # On a GPU a rank can be in several ops of the cycle, and absent from none.
            yield stall.waiting, [rank for rank in (*stall.absent, *stall.waiting) if rank in ends]


class _Histories:
    """Holds each rank's likeness, and the histories of the ranks that stand for others."""

    def __init__(self, indexed: IndexedJob) -> None:
        self._indexed = indexed
        self._numbers: dict[Hashable, int] = {}
        self._likeness: dict[int, int] = {}
        self.read: dict[int, History] = {}

    def likeness(self, number: int) -> _Likeness:
        rank = self._indexed.ranks[number]
        owner = owner_of(self._indexed, rank)
        if owner.rank not in self._likeness:
            self._likeness[owner.rank] = self._numbers.setdefault(likeness(owner), len(self._numbers))
        return self._likeness[owner.rank], rank.state

    def alike(self, ranks: _Ranks) -> list[list[int]]:
        """The ranks whose records are current, in sets with one history each, the largest first."""
        found: dict[_Likeness, list[int]] = {}
        for rank in ranks:
            if self._indexed.seen(rank):
                snapshot = self._indexed.ranks[rank]
                if snapshot.records_current or any(r.status is not Status.DONE for r in snapshot.records):
                    found.setdefault(self.likeness(rank), []).append(rank)
        return sorted(found.values(), key=len, reverse=True)

    def of(self, ranks: _Ranks) -> History:
        if ranks[0] not in self.read:
            self.read[ranks[0]] = History(self._indexed, self._indexed.ranks[ranks[0]])
        return self.read[ranks[0]]


def _pairs(histories: _Histories, verdict: Verdict) -> _Pairs:
    """Returns the ranks to compare, by their likenesses.

    The first of each list were opposed to each other.
    """
    pairs: _Pairs = {}
    for one, other in _opposed(verdict):
        ones, others = histories.alike(one if other else ()), histories.alike(other)
        for a, b in [(a, b) for a in ones for b in others[:1]] + [
            (a, b) for a in ones[:1] for b in others[1:]
        ]:
            known = pairs.setdefault((histories.likeness(a[0]), histories.likeness(b[0])), ([], []))
            known[0].extend(a)
            known[1].extend(b)
    return pairs


def _merged(parties: list[Party]) -> list[Party]:
    """Joins the parties that went the same way. All that kept to their usual order are one side."""

    def way(party: Party, by_group: bool) -> Hashable:
        """Returns a key for its way. `by_group` is for a second look, where the first found only one side."""
        if party.op is None or (party.turn is Turn.USUAL and not (by_group and party.is_shared_code)):
            return party.turn
        return party.history.calls[party.at], by_group and party.op.channel

    sides: dict[Hashable, Party] = {}
    for by_group in (False, True):
        sides = {}
        for party in parties:
            side = sides.setdefault(way(party, by_group), Party(set(), party.history, party.at, True))
            side.ranks |= party.ranks
            side.is_shared_code &= party.is_shared_code
        if len(sides) > 1:
            break
    return sorted(sides.values(), key=lambda side: (len(side.ranks), min(side.ranks)))


def parties_of(indexed: IndexedJob, verdict: Verdict) -> list[Party]:
    """The smallest first. Empty where the ranks are not seen to have gone different ways."""
    histories = _Histories(indexed)
    pairs = _pairs(histories, verdict)
    if not 0 < len(pairs) <= _MOST_HISTORIES:
        return []
    compared = [(a, histories.of(a), b, histories.of(b)) for a, b in pairs.values()]
    best = max(histories.read.values(), key=lambda history: (history.detail, not history.has_gap))
    for history in histories.read.values():
        history.mend(best)
    detail = best.detail
    with_tensors = detail is Detail.OPS and all(history.has_tensors for history in histories.read.values())
    for history in histories.read.values():
        history.spell(detail, with_tensors)

    found: list[Party] = []
    for a, one, b, other in compared:
        if fork := fork_of(one, other):
            both = (
                Party(set(a), one, fork.one, fork.is_shared_code),
                Party(set(b), other, fork.other, fork.is_shared_code),
            )
            # A rank that waits in an earlier op is only behind.
            if not any(p.op is None and any(op.is_open for op in p.history.ops) for p in both):
                found += both
        elif verdict.mismatch:
            return []  # Ranks on one path disagree, so their paths do not explain it.
    # Where a rank has parted from several others, the first time counts.
    taken: set[int] = set()
    found.sort(key=lambda party: party.at - len(party.history.ops))
    for party in found:
        party.ranks -= taken
        taken |= party.ranks
    by_likeness: dict[_Likeness, list[Party]] = {}
    for party in (found := [party for party in found if party.ranks]):
        by_likeness.setdefault(histories.likeness(party.history.rank.rank), []).append(party)
    # Ranks elsewhere in the job that have kept to the usual order in just the same way count too.
    usual = {
        key: same[0] for key, same in by_likeness.items() if len(same) == 1 and same[0].turn is Turn.USUAL
    }
    for rank in filter(indexed.seen, indexed.ranks.keys() - taken if usual else ()):
        if like := usual.get(histories.likeness(rank)):
            like.ranks.add(rank)
    sides = _merged(found)
    return sides if len(sides) > 1 else []
