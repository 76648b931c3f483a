"""Tests whether some ranks wait less than their peers so steadily that chance cannot be the cause."""

from collections.abc import Iterable, Mapping, Sequence
from math import sqrt
from operator import truediv
from statistics import median_low
from typing import NamedTuple

from fr_otel.performance.steps import medians

# (how many blocks are taken as one, how many of those). Short windows are quick, long ones see through
# noise, and merged blocks show a rank that is late in only some of its steps.
_WINDOWS = ((1, 16), (1, 28), (1, 48), (2, 16), (2, 24), (3, 16))
_ALL_ALIKE = 18
_MOST_BLOCKS = max(merged * count for merged, count in _WINDOWS)


class Late(NamedTuple):
    share: float
    # The block in which it began.
    since: int


def _trimmed(values: Sequence[float]) -> Sequence[float]:
    """Sorts the values, and drops the eighth at each end, where the hiccups are."""
    cut = (len(values) + 4) // 8
    return sorted(values)[cut : len(values) - cut]


def _trimmed_mean(values: Sequence[float]) -> float:
    return sum(kept := _trimmed(values)) / len(kept)


def beyond_chance(values: Sequence[float], sigmas: float = 4.75) -> bool:
    """Whether the values are above zero, by Yuen's test of a trimmed mean.

    By default chance passes it once in a million times, since a run is tested all day, rank by rank.
    """
    # As unlikely, and it holds however wide the noise is.
    if len(values) >= _ALL_ALIKE and min(values) > 0:
        return True
    kept = _trimmed(values)
    clipped = [min(max(value, kept[0]), kept[-1]) for value in values]
    centre = sum(clipped) / len(clipped)
    error = sqrt(sum((value - centre) ** 2 for value in clipped) / (len(kept) * (len(kept) - 1)))
    return sum(kept) / len(kept) > (sigmas + 0.41 * sigmas**3 / (len(kept) - 1)) * error


def _sums(values: Sequence[float], merged: int) -> Iterable[float]:
    return values if merged == 1 else map(sum, zip(*[iter(values)] * merged, strict=True))


def _shares(lost: Sequence[float], elapsed: Sequence[float], merged: int, count: int) -> list[float]:
    first = len(lost) - merged * count
    return list(map(truediv, _sums(lost[first:], merged), _sums(elapsed[first:], merged)))


def _differences(usual: Sequence[float], own: Sequence[float]) -> list[float]:
    return [others - mine for others, mine in zip(usual, own, strict=True)]


def late_ranks(
    waits: Mapping[int, Sequence[float]], elapsed: Sequence[float], least: float, fewest: int = 16
) -> dict[int, Late]:
    """Finds the ranks, half of them at most, whose peers wait longer by at least `least` of the time."""
    windows = [(merged, count) for merged, count in _WINDOWS if merged * count <= len(elapsed)]
    if len(elapsed) < fewest:
        return {}
    if len(elapsed) < _WINDOWS[1][1] and (1, len(elapsed)) not in windows:
        windows.append((1, len(elapsed)))
    recent = elapsed[-_MOST_BLOCKS:]
    usual = medians([row[-_MOST_BLOCKS:] for row in waits.values()])
    # A cheap look at the latest blocks settles it for nearly every rank of a large job.
    bars = _differences(usual[-16:], [least / 4 * time for time in recent[-16:]])
    suspects = {
        rank for rank, row in waits.items() if sum(map(float.__gt__, bars, map(float, row[-16:]))) >= 4
    }
    if not suspects:
        return {}
    judged = waits if len(waits) <= 16 else suspects
    lost = {rank: _differences(usual, waits[rank][-_MOST_BLOCKS:]) for rank in judged}
    found: dict[int, Late] = {}
    for window in windows:
        scores = {rank: _trimmed_mean(_shares(row, recent, *window)) for rank, row in lost.items()}
        middle = median_low([*scores.values(), *[0.0] * (len(waits) - len(scores))])
        candidates = {rank for rank, score in scores.items() if score - middle >= least}
        if candidates <= found.keys():
            continue
        on_time = medians([row for rank, row in waits.items() if rank not in candidates])
        for rank in candidates - found.keys():
            row = _differences(on_time, waits[rank])
            shares = _shares(row, elapsed, *window)
            share = _trimmed_mean(shares)
            if share >= least and beyond_chance(shares) and _trimmed_mean(shares[-6:]) >= least / 2:
                found[rank] = _extent(row, elapsed, share, window[0])
    return found


def _extent(lost: Sequence[float], elapsed: Sequence[float], share: float, merged: int) -> Late:
    """Finds since when the lateness has mostly been at least half of what it is now."""
    since, best, total = len(lost) - 1, 0.0, 0.0
    for index in reversed(range(len(lost))):
        half = share / 2 * elapsed[index]
        # Bounded, so that a hiccup neither ends the search nor lengthens it much.
        total += min(max(lost[index] - half, -half), (2 * merged - 1) * half)
        if total > best:
            since, best = index, total
    count = min(len(lost) - since, _MOST_BLOCKS) // merged
    return Late(
        min(1.0, _trimmed_mean(_shares(lost, elapsed, merged, count)) if count >= 8 else share), since
    )
