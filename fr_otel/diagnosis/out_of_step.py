"""Finds ranks that used to pair the same calls, and now steadily pair different ones, while nothing hangs.

That follows when one rank leaves out an op and the next has the same size. Ranks that use different lines by
design never agreed on those lines, or go on agreeing on them at other times.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from fr_otel.diagnosis.histories import place
from fr_otel.diagnosis.indexed_job import IndexedJob
from fr_otel.model.history import LineSamples
from fr_otel.model.record import Frame
from fr_otel.model.verdict import OutOfStep, Turn, Verdict, Way

# How often all must have agreed on a line, and how often they must then have differed.
_AGREED = 3
_DIFFERED = 4
_Line = tuple[str, str, int]
# For one op, by line: the ranks that issued it from there.
_Row = dict[_Line, frozenset[int]]


class _Seen(NamedTuple):
    """One group's samples, as some of its members have them."""

    samples: LineSamples
    ranks: frozenset[int]


def with_out_of_step(indexed: IndexedJob, verdict: Verdict) -> Verdict:
    groups: dict[str, dict[LineSamples, list[int]]] = {}
    for rank in indexed.ranks.values():
        for samples in rank.samples:
            groups.setdefault(samples.group, {}).setdefault(samples, []).append(rank.rank)
    for key, members in groups.items():
        seen = [_Seen(samples, frozenset(ranks)) for samples, ranks in members.items()]
        if len(seen) > 1 and (found := _in_group(key, seen)):
            return replace(verdict, out_of_step=found)
    return verdict


def _rows(seen: list[_Seen]) -> dict[int, _Row]:
    """The ops that at least two members have sampled, in their order."""
    found: dict[int, dict[_Line, list[frozenset[int]]]] = {}
    for samples, ranks in seen:
        lines = dict(enumerate(map(place, samples.lines)))
        for seq, line in samples.ops:
            if line in lines:
                found.setdefault(seq, {}).setdefault(lines[line], []).append(ranks)
    rows = {seq: {line: _union(sets) for line, sets in found[seq].items()} for seq in sorted(found)}
    return {seq: row for seq, row in rows.items() if sum(map(len, row.values())) > 1}


def _union(sets: Iterable[frozenset[int]]) -> frozenset[int]:
    return frozenset().union(*sets)


def _two_sides(rows: list[_Row]) -> tuple[set[int], set[int]] | None:
    """The two sets of ranks that differ in each of these ops. Not every rank has sampled every op."""
    if any(len(row) != 2 for row in rows):
        return None
    one, other = map(set, max(rows, key=lambda row: sum(map(len, row.values()))).values())
    for a, b in (row.values() for row in rows):
        a, b = (b, a) if a & other or b & one else (a, b)
        one, other = one | a, other | b
    return None if one & other else (one, other) if len(one) <= len(other) else (other, one)


def _in_group(key: str, seen: list[_Seen]) -> OutOfStep | None:
    rows = _rows(seen)
    agreed: dict[_Line, list[int]] = {}
    differed: dict[int, _Row] = {}
    by_design: set[_Line] = set()
    for seq, row in rows.items():
        if len(row) == 1:
            agreed.setdefault(next(iter(row)), []).append(seq)
        elif all(len(agreed.get(line, ())) >= _AGREED and line not in by_design for line in row):
            differed[seq] = row
        else:
            by_design.update(row)
    if len(differed) < _DIFFERED or (sides := _two_sides(list(differed.values()))) is None:
        return None
    first = min(differed)
    lines = [{line for row in differed.values() for line in row if row[line] & side} for side in sides]
    # Each side goes through all the step's lines, only at other times than the other side.
    if len(lines[0] & lines[1]) < 2:
        return None
    # Nodes sample different ops at the edge of their windows, so only both sides' word counts as agreement.
    together = {
        line: max((seq for seq in agreed[line] if all(rows[seq][line] & side for side in sides)), default=0)
        for line in lines[0] | lines[1]
    }
    if min(together.values()) > first:
        return None
    turns = [_shortcuts(seen, side, min(together.values()), first) for side in sides]
    own = turns[0] - turns[1], turns[1] - turns[0]
    odd = 0 if len(sides[0]) < len(sides[1]) else None
    if odd is None and bool(own[0]) != bool(own[1]):
        odd = int(bool(own[1]))
    frames = {place(frame): frame for one in seen for frame in one.samples.lines}
    ways = [_way(key, max(differed), differed, side, frames) for side in (sides[::-1] if odd else sides)]
    if odd is None:
        return OutOfStep((), key, len(differed), tuple(ways))
    return OutOfStep(ways[0].ranks, key, len(differed), tuple(ways), min(own[odd], default=None))


def _shortcuts(seen: list[_Seen], side: set[int], after: int, until: int) -> set[int]:
    return {seq for one in seen if one.ranks & side for seq in one.samples.shortcuts if after < seq <= until}


def _way(key: str, seq: int, differed: dict[int, _Row], side: set[int], frames: dict[_Line, Frame]) -> Way:
    line = next((line for line, ranks in differed[seq].items() if ranks & side), None)
    return Way(tuple(sorted(side)), Turn.UNUSUAL, site=line and frames[line], group=key, seq=seq)
