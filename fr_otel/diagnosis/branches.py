"""Which branch or loop of the source sent two ranks different ways. It reads line numbers, never names."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fr_otel.diagnosis.histories import Path, place
from fr_otel.diagnosis.stacks import users_frames
from fr_otel.model.history import Branch, BranchKind
from fr_otel.model.record import Frame

_MOST_SHOWN = 3
_Order = tuple[tuple[float, ...], tuple[float, ...]]


class Guard(NamedTuple):
    branch: Branch
    # The position in the path of the frame that it holds.
    depth: int


def holds(branch: Branch, frame: Frame) -> bool:
    return place(branch.frame)[:2] == place(frame)[:2] and branch.first_line <= frame.line <= branch.last_line


def shared_depth(one: Path, other: Path) -> int:
    """How many frames, from the outermost, are the same."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((depth for depth, (a, b) in pairs if place(a) != place(b)), min(len(one), len(other)))


def is_under(path: Path, guard: Guard, like: Path) -> bool:
    """Whether `path` runs through a guard of `like`, and comes there by the same callers."""
    depth = guard.depth
    return depth < len(path) and shared_depth(path, like) >= depth and holds(guard.branch, path[depth])


def _in_one_function(one: Path, other: Path) -> bool:
    """Whether two paths that differ do so first in two lines of one function."""
    depth = shared_depth(one, other)
    return place(one[depth])[:2] == place(other[depth])[:2]


def _lines(path: Path) -> tuple[float, ...]:
    return tuple(frame.line for frame in path)


class SourceOrder:
    """Holds the branches that two ranks know of, and the paths of the latest ops that both have issued."""

    def __init__(
        self, branches: Sequence[Branch], latest: Sequence[Path] = (), after_a_step: Sequence[Path] = ()
    ) -> None:
        """`after_a_step` are the paths that a rank has come to by way of an optimizer's step."""
        self._after_a_step = after_a_step
        self._branches = sorted(
            {(place(b.frame), b.kind): b for b in branches}.values(), key=lambda b: b.frame.line
        )
        self._latest = set(latest)
        self._last = latest[-1] if latest else ()
        # Where the code went from the last op's line on earlier occasions.
        self.sequels = {after for before, after in pairwise(latest) if before == self._last}

    def guards(self, path: Path) -> list[Guard]:
        """Returns the branches and loops around a path, in the order in which the code comes to them."""
        return [
            Guard(b, depth) for depth, frame in enumerate(path) for b in self._branches if holds(b, frame)
        ]

    def _goes_back(self, path: Path) -> bool:
        """Whether only a loop of the source can lead from the last op to this path."""
        last, depth = self._last, shared_depth(path, self._last)
        if depth < min(len(path), len(last)):
            return _in_one_function(path, last) and path[depth].line < last[depth].line
        if last and path in self._after_a_step:
            return True
        # torch can issue several ops from one line. A new pass would have begun with the loop's first op.
        loops = [guard for guard in self.guards(last) if guard.branch.kind is BranchKind.LOOP]
        earlier = (one for one in self._latest if _lines(one) < _lines(last))
        return bool(last) and not (
            last in self.sequels and loops and any(is_under(one, loops[-1], last) for one in earlier)
        )

    def _loops_back(self, path: Path) -> list[Guard]:
        """The loops that can have led from the last op back to this path, outermost first."""
        loops = (guard for guard in self.guards(path) if guard.branch.kind is BranchKind.LOOP)
        return [loop for loop in loops if self._goes_back(path) and is_under(self._last, loop, path)]

    def leads_back_through(self, path: Path, other: Path) -> bool:
        """Whether one of the loops that can have led back to `path` holds `other` too."""
        return any(is_under(other, loop, path) for loop in self._loops_back(path))

    def _order(self, path: Path) -> _Order:
        """Sorts paths by how soon after the last op the code comes to them. The empty path is the end."""
        if path and not self._goes_back(path):
            return _lines(path), ()
        if loops := self._loops_back(path):
            return (*_lines(path[: loops[-1].depth]), loops[-1].branch.last_line + 0.5), _lines(path)
        return (math.inf,), _lines(path) or (math.inf,)

    def comes_before(self, path: Path, other: Path) -> bool:
        """Whether a rank at `other` has passed by `path`."""
        depth = shared_depth(path, other)
        if not path or depth == len(path) or (other and depth == len(other)):
            return False
        if other and not _in_one_function(path, other):
            # One line has called two functions. The first is the one that the last op came from.
            is_there = shared_depth(self._last, other) >= depth and shared_depth(self._last, path) >= depth
            is_there = (
                is_there and len(self._last) > depth and self._last[depth].function == path[depth].function
            )
            inner = any(loop.depth >= depth for loop in self._loops_back(path))
            return is_there and (inner or not self._goes_back(path))
        return self._order(path) < self._order(other)

    def deciders(self, path: Path, other: Path) -> list[Guard]:
        """What can have kept a rank at `other` from `path`, which comes before it. The likeliest is first."""
        own = set(users_frames(path))
        apart = [guard for guard in self.guards(path) if not is_under(other, guard, path)]
        if loops := [loop for loop in self._loops_back(path) if loop in apart]:
            loops.sort(key=lambda loop: (loop.depth, -loop.branch.frame.line))
            exits = (BranchKind.BREAK, BranchKind.CONTINUE, BranchKind.RETURN)
            inside = [g for g in apart if g.branch.kind in exits and is_within(g, loops[0])]
            return [loops[0], *inside, *loops[1:]][:_MOST_SHOWN]
        if not self._goes_back(path):
            apart = [guard for guard in apart if not is_under(self._last, guard, path)]
        # A library has many conditions, and the ranks seldom differ in them.
        apart = [guard for guard in apart if path[guard.depth] in own] or apart
        conditions = [guard for guard in apart if guard.branch.kind is not BranchKind.LOOP]
        return (conditions or apart[:1])[:_MOST_SHOWN]


def is_within(guard: Guard, loop: Guard) -> bool:
    return guard.depth == loop.depth and holds(loop.branch, guard.branch.frame)


def singles_out(branch: Branch, ranks: Sequence[int]) -> bool:
    """Whether the condition compares something with the number of the only rank that got past it."""
    return branch.kind is not BranchKind.LOOP and list(ranks) == [branch.number]
