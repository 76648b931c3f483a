"""Finds which ranks may be compared with which, and lays their blocks side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.pace import Basis, Lane, Pace
from fr_otel.model.snapshot import RankSnapshot

# Less than this part of the job's time names nobody.
LEAST_SHARE = 0.05
# Nor does less than this in a step: a scheduler's habits can make that much.
LEAST_DELAY_S = 0.0015


@dataclass(frozen=True)
class Peers:
    """Members of one group that do like work, with their lanes cut at the marks that all of them have."""

    group: str
    basis: Basis
    paces: dict[int, Pace]
    lanes: dict[int, Lane]
    # The ends of the common blocks, after the mark at which the first begins.
    seqs: tuple[int, ...]
    # Every member of the group is here.
    whole: bool

    @cached_property
    def elapsed_us(self) -> Sequence[int]:
        rank, lane = next(iter(self.lanes.items()))
        return self.sums(rank, lane.elapsed_us)

    def sums(self, rank: int, column: Sequence[int]) -> Sequence[int]:
        """Adds up one of a rank's columns for each common block."""
        lane = self.lanes[rank]
        if lane.first_seq == self.seqs[0] and lane.seqs == self.seqs[1:]:
            return column
        totals = dict(zip((lane.first_seq, *lane.seqs), (0, *accumulate(column)), strict=True))
        return [totals[new] - totals[old] for old, new in pairwise(self.seqs)]

    def at_ends(self, rank: int, column: Sequence[int]) -> list[int]:
        values = dict(zip(self.lanes[rank].seqs, column, strict=True))
        return [values[seq] for seq in self.seqs[1:]]


def _is_sound(pace: Pace, lane: Lane) -> bool:
    """Whether the lane's columns fit together. They may come from a damaged file."""
    rows = len(lane.seqs)
    needed = lane.elapsed_us, lane.here_us, lane.arrived_us if pace.basis is Basis.ARRIVAL else lane.waited_us
    return (
        rows > 0
        and all(len(column) == rows for column in needed)
        and len(lane.steps) in (0, rows)
        and min(lane.elapsed_us) > 0
        and (pace.step_s is None or pace.step_s > 0)
    )


def comparable_lanes(indexed: IndexedJob, rank: RankSnapshot) -> list[Lane]:
    """Returns the lanes in which the rank's waits mean what its peers' do, as far as it can tell."""
    pace = rank.pace
    if pace is None or (rank.hides_p2p and not rank.sees_p2p):
        return []
    lanes = [lane for lane in pace.lanes if _is_sound(pace, lane) and not indexed.idle(lane.group)]
    if pace.basis is Basis.GPU and any(lane.exchanges for lane in lanes):
        # The device's work is not timed, so a group of experts with more tokens would seem late to the rest.
        lanes = [lane for lane in lanes if lane.exchanges]
    if pace.basis is Basis.ARRIVAL and stage_of(rank.rank, pace) not in ("", "first"):
        # A later stage begins its step in the bubble, where being late costs nothing.
        return []
    if pace.partners:
        # Pipeline stages differ by design. A group holds several if its members send to each other.
        partners = set(pace.partners)
        lanes = [
            lane
            for lane in lanes
            if len(members := indexed.members(lane.group)) < indexed.world_size
            and partners.isdisjoint(members)
        ]
    return lanes


def stage_of(rank: int, pace: Pace) -> str:
    """Says whether a rank is in the first, a middle or the last stage of a pipeline.

    The first and the last may share a group for their tied weights, without sending to each other.
    """
    onward = {partner > rank for partner in pace.partners if partner >= 0}
    return "" if not onward else "middle" if len(onward) > 1 else "first" if True in onward else "last"


def find_peers(indexed: IndexedJob) -> Iterator[Peers]:
    found: dict[tuple[str, Basis, str], dict[int, tuple[Pace, Lane]]] = {}
    for rank in indexed.ranks.values():
        if rank.pace and indexed.seen(rank.rank):
            for lane in comparable_lanes(indexed, rank):
                key = (lane.group, rank.pace.basis, stage_of(rank.rank, rank.pace))
                found.setdefault(key, {})[rank.rank] = rank.pace, lane
    for (group, basis, _), members in found.items():
        # A rank whose records were lost, or are far behind, must not blind us to the rest.
        lengths = sorted(len(lane.seqs) for _, lane in members.values())
        ends = sorted(lane.seqs[-1] for _, lane in members.values())
        usual_length, usual_end = lengths[len(lengths) // 2], ends[len(ends) // 2]
        lanes = {
            rank: lane
            for rank, (_, lane) in members.items()
            if 3 * len(lane.seqs) >= usual_length and lane.first_seq < usual_end
        }
        if len(lanes) < 2:
            continue
        marks = {(lane.first_seq, *lane.seqs) for lane in lanes.values()}
        seqs = tuple(sorted(set(marks.pop()).intersection(*marks)))
        if len(seqs) > 1:
            whole = len(lanes) >= len(indexed.members(group))
            yield Peers(group, basis, {rank: members[rank][0] for rank in lanes}, lanes, seqs, whole)


def least_share(pace: Pace) -> float | None:
    """Returns the least difference in waiting that counts. None where the durations say nothing."""
    if pace.basis is not Basis.ARRIVAL:
        return max(LEAST_SHARE, LEAST_DELAY_S / pace.step_s) if pace.step_s else LEAST_SHARE
    # Where a step is a whole number of ticks, one rank may notice every end almost a tick later than another.
    return max(LEAST_SHARE, pace.tick_s / pace.step_s) if pace.tick_s and pace.step_s else None
