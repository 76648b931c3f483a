"""The two sets of ranks that a hang sets against each other, and what their histories and sources show."""

import os
from dataclasses import dataclass
from itertools import pairwise

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.diagnosis.mismatch import comparable_size
from fr_otel.diagnosis.stacks import is_leaving, users_frames
from fr_otel.model.record import Frame, Kind, Record, Status
from fr_otel.model.snapshot import MOST_SITES, Block, BlockKind, RankSnapshot, RankState
from fr_otel.model.verdict import Verdict, VerdictKind

# The cost of comparing sides grows with the square of their number.
_MOST_SIDES = 32


def _line(block: Block) -> str:
    return f"{os.path.basename(block.frame.file)}:{block.first_line}"


def _alike(one: Record, other: Record) -> bool:
    """A killed rank's last op has no line. An open op of DTensor has the line that uses its result."""
    a, b = one.site, other.site
    same_line = a is None or b is None or a == b or a.phase == b.phase == "forward"
    return same_line and len({(r.group, r.op, comparable_size(r)) for r in (one, other)}) == 1


def _left_out(rank: RankSnapshot, issued: Record, due: Record) -> bool:
    """`due` has always come next after its previous op, and `issued` only at other times."""
    ops = [record for record in rank.records if record.kind is Kind.COLLECTIVE]
    # Each group keeps only its latest ops. Use only the stretch in which no group has lost any.
    firsts = {record.group: n for n, record in reversed(list(enumerate(ops)))}
    ops = ops[max((n for n in firsts.values() if ops[n].seq > 1), default=0) :]
    at = next((n for n, r in enumerate(ops) if (r.group, r.seq) == (issued.group, issued.seq)), 0)
    usual = [after for before, after in pairwise(ops[:at]) if _alike(before, ops[at - 1])]
    known = any(_alike(record, issued) for record in ops[1:at])
    return known and bool(usual) and all(_alike(record, due) for record in usual)


@dataclass(frozen=True, slots=True)
class Party:
    snapshots: tuple[RankSnapshot, ...]
    # The op that they wait in, as the first of them recorded it; None if they are in none.
    record: Record | None

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted(rank.rank for rank in self.snapshots))

    @property
    def stack(self) -> tuple[Frame, ...]:
        first = self.snapshots[0]
        return first.stack or (first.ending.traceback if first.ending else ())

    @property
    def place(self) -> str:
        site = (self.record and self.record.site) or next(iter(users_frames(self.stack)), None)
        return "an unknown line" if site is None else site.short

    @property
    def in_backward(self) -> bool:
        record = self.record
        return bool(
            record and (record.backward is not None or (record.site and record.site.phase == "backward"))
        )

    @property
    def has_ended(self) -> bool:
        return all(rank.state is RankState.ENDED or is_leaving(rank) for rank in self.snapshots)

    @property
    def works_on(self) -> bool:
        """Each works, has ended, or has gone on to other ops."""
        return all(r.working or r.state is RankState.ENDED or r.idle_s is None for r in self.snapshots)

    def has_called(self, other: "Party") -> bool | None:
        """Whether any of these has ever issued an op from the other's line. None where that is not known.

        The stages of a pipeline run different lines, so a message to or from the other counts too.
        """
        if other.record is None or (site := other.record.site) is None:
            return None
        partners = set(() if other.record.kind is Kind.COLLECTIVE else other.ranks)
        for rank in self.snapshots:
            if any(record.peer in partners and record.status is Status.DONE for record in rank.records):
                return True
            if site in (rank.sites or ()) or any(record.site == site for record in rank.records):
                return True
        known = all(rank.sites is not None and len(rank.sites) < MOST_SITES for rank in self.snapshots)
        return False if known else None

    def that_left_out(self, other: "Party") -> "Party":
        """Those of these that, by their own history, were due to issue the others' op and did not."""
        mine, theirs = self.record, other.record
        ranks = (rank for rank in self.snapshots if mine and theirs and _left_out(rank, mine, theirs))
        return Party(tuple(ranks), mine)

    def _blocks(self, kind: BlockKind) -> list[Block]:
        return [block for block in self.snapshots[0].blocks if block.kind is kind]

    def rank_test(self, other: "Party") -> str | None:
        """Where these are under a test of their rank, and the others are not."""
        theirs = set(map(_line, other._blocks(BlockKind.RANK_TEST)))
        return next(
            (line for line in map(_line, self._blocks(BlockKind.RANK_TEST)) if line not in theirs), None
        )

    def _lines_in(self, loop: Block) -> list[int]:
        return [frame.line for frame in self.stack if frame[:2] == loop.frame[:2]]

    def left_loop_of(self, other: "Party") -> str | None:
        """A loop that the others are in, and that these are past or have returned from."""
        for loop in other._blocks(BlockKind.LOOP):
            lines = self._lines_in(loop)
            if lines and all(line > loop.last_line for line in lines):
                return _line(loop)
        return None

    def stays_in_loop_of(self, other: "Party") -> bool:
        """Whether these are in the others' innermost loop too."""
        loops = other._blocks(BlockKind.LOOP)
        inner = max(
            (loop for loop in loops if loop.frame == loops[0].frame), key=lambda b: b.first_line, default=None
        )
        return inner is not None and any(
            inner.first_line <= n <= inner.last_line for n in self._lines_in(inner)
        )


def _leaver_and_rest(parties: list[Party]) -> tuple[Party, Party] | None:
    """In a pipeline or a mesh, the ranks that keep to the common path wait in several ops."""
    found = []
    for one in parties:
        rest = [other for other in parties if other is not one]
        if all(map(one.left_loop_of, rest)):
            found.append((one, next((other for other in rest if one.has_called(other)), rest[0])))
        elif missed := next((other for other in rest if one.that_left_out(other).ranks), None):
            found.append((one, missed))
    if len(found) != 1:
        return None
    ((one, nearest),) = found
    ranks = {rank.rank: rank for other in (nearest, *parties) if other is not one for rank in other.snapshots}
    return one, Party(tuple(ranks.values()), nearest.record)


def parties_of(indexed: IndexedJob, verdict: Verdict) -> tuple[Party, Party] | None:
    """None unless they fall into two, and all their ranks are seen."""
    sides: list[tuple[tuple[int, ...], Record | None]] = []
    if verdict.mismatch:
        sides = [(side.ranks, side.record) for side in verdict.mismatch.sides]
    elif verdict.kind is VerdictKind.DEADLOCK:
        cycle = set(verdict.culprits)
        sides = [
            (stall.waiting, stall.record) for stall in verdict.stalls if cycle.intersection(stall.waiting)
        ]
    elif verdict.kind is VerdictKind.ABSENT:
        stall = verdict.stalls[0]
        # The others may wait behind the ranks that it waits for.
        if set(verdict.culprits) <= set(stall.absent) and not stall.unseen:
            sides = [(stall.waiting, stall.record), (stall.absent, None)]
    if not 2 <= len(sides) <= _MOST_SIDES or not all(
        ranks and all(map(indexed.seen, ranks)) for ranks, _ in sides
    ):
        return None
    if sides[1][1] is None and (
        set(sides[1][0]) != set(verdict.culprits) or any(map(indexed.computing, sides[1][0]))
    ):
        return None
    parties = [Party(tuple(indexed.ranks[rank] for rank in ranks), record) for ranks, record in sides]
    return (parties[0], parties[1]) if len(parties) == 2 else _leaver_and_rest(parties)
