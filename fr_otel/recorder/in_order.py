"""Puts ended ops back into the order in which they began.

An async op ends after later ones, and gloo's sends and recvs are reported before the dump that has the
collective before them. The work between ops can only be told in order.
"""

from bisect import bisect_left
from collections.abc import Sequence

from fr_otel.model.record import Record
from fr_otel.recorder.groups import Group

# An op that stays open, such as a listener's recv, holds back no more than this.
_MOST_HELD, _LONGEST_NS = 2048, 30_000_000_000


def _start_ns(pair: tuple[Record, Group]) -> int:
    return pair[0].start_ns


class InOrder:
    """Holds the ops that an earlier one may yet come before."""

    def __init__(self) -> None:
        self._held: list[tuple[Record, Group]] = []

    def take(self, ended: Sequence[tuple[Record, Group]], until_ns: float) -> list[tuple[Record, Group]]:
        """Takes ended ops, and returns in order those that began before `until_ns`, when all are known."""
        held = self._held
        if ended:
            held += ended
            held.sort(key=_start_ns)
        if not held:
            return []
        until_ns = max(until_ns, _start_ns(held[-1]) - _LONGEST_NS)
        count = max(bisect_left(held, until_ns, key=_start_ns), len(held) - _MOST_HELD)
        self._held = held[count:]
        return held[:count]
