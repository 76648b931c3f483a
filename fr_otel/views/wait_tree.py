"""Folds the verdict's graph into boxes, as trees with the causes at their roots.

Ranks that wait for the same boxes in the same kind of op share a box, so the size follows the job's shape and
not its number of ranks.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fr_otel.messages import other_worlds, wording
from fr_otel.model.verdict import Outsider, Part, Stall, VerdictKind
from fr_otel.text import printable
from fr_otel.views.overview import Overview, Role
from fr_otel.views.tallies import shared_name

_MOST_ROOTS = 6
_MOST_BOXES = 80
_LONGEST_NAME = 26


@dataclass(eq=False)
class Box:
    # Empty for a process of another world, and for an op that no rank is seen to hold up.
    ranks: list[int]
    name: str
    lines: list[str]
    role: Role | None
    # Its children in the tree, and all the boxes that it waits for, of which its parent is one.
    behind: list["Box"] = field(default_factory=list)
    targets: list["Box"] = field(default_factory=list)
    is_inferred: bool = False


def _op_lines(view: Overview, ranks: list[int]) -> list[str]:
    records = [view.waits_in[rank] for rank in ranks]
    first, groups = records[0], {record.group for record in records}
    is_numbered = first.seq and not view.job.estimated and all(r.seq == first.seq for r in records)
    op = f"in {printable(first.name, 60) or 'an op'}" + (f" #{first.seq}" if is_numbered else "")
    several = f"{len(groups)} × " if len(groups) > 1 else ""
    return [op, f"on {several}{shared_name(view.indexed, first.group)}"] if first.group else [op]


def _distinct_targets(view: Overview, ranks: list[int]) -> set[tuple[int, ...]]:
    # Ranks of one op share one wait, so a long list of targets is hashed once.
    waits = {id(wait): wait for rank in ranks if (wait := view.waits.get(rank))}
    return {wait.targets for wait in waits.values()}


def _box_of_ranks(view: Overview, ranks: list[int]) -> Box:
    first, name = ranks[0], wording.ranks(ranks)
    role, snapshot = view.roles[first], view.indexed.ranks.get(first)
    if len(name) > _LONGEST_NAME:
        name = f"{len(ranks)} ranks: {wording.numbers(ranks)}"
    if first in view.waits_in:
        lines = _op_lines(view, ranks)
        lines[0] = lines[0] if role is Role.WAITING else f"{view.label(role)}, {lines[0]}"
    elif len(ranks) == 1 and snapshot:
        lines = [view.label(role) + (f", on {printable(snapshot.host, 80)}" if snapshot.host else "")]
        lines += [] if view.verdict.lags else [view.doing(first)]
    else:
        lines = [view.label(role)]
    if len(targets := _distinct_targets(view, ranks)) > 1:
        count = "one" if all(len(own) == 1 for own in targets) else "some"
        lines.append(f"each for {count} of {wording.ranks(set().union(*targets))}")
    else:
        lines.append(view.awaits(first))
    is_inferred = first in view.waits and view.waits[first].is_inferred
    return Box(ranks, name, list(filter(None, lines)), role, is_inferred=is_inferred)


def _box_of_op(view: Overview, stall: Stall) -> Box:
    name, _, group = wording.op(view.indexed, stall.record).partition(" on ")
    why = f"no data from {wording.ranks(stall.unseen)}" if stall.unseen else "no rank is seen to be absent"
    if view.verdict.mismatch:
        name, why = "one op", "the ranks disagree on it"
    elif view.verdict.links:
        why = "a dead link holds it up"
    return Box([], name, [*[f"on {group}"] * bool(group), why], None)


def _box_of_outsider(view: Overview, outsider: Outsider) -> Box:
    role = Role[outsider.part.name]
    lines = [f"{role.label}, in another world", *other_worlds.whereabouts(view.indexed, outsider)]
    return Box([], other_worlds.short_name(view.job, outsider), list(filter(None, lines)), role)


class _Forest:
    """Holds the boxes that are made so far, and the box of each rank that has one."""

    def __init__(self, view: Overview) -> None:
        self.view = view
        self.roots: list[Box] = []
        self.boxes: list[Box] = []
        self.box_of: dict[int, Box] = {}
        self.outsiders = {one: _box_of_outsider(view, one) for one in view.verdict.outsiders}
        self._followers = wording.grouped(
            (rank for rank, wait in view.waits.items() if wait.targets), lambda r: view.waits[r].targets[0]
        )

    def _alike(self, ranks: Iterable[int]) -> list[list[int]]:
        """Groups the ranks that have no box yet by role, op and the boxes that they wait for."""
        view = self.view
        target_boxes: dict[int, frozenset[Box | None]] = {}

        def key(rank: int) -> tuple[object, ...]:
            wait, record = view.waits.get(rank), view.waits_in.get(rank)
            if wait and id(wait) not in target_boxes:
                target_boxes[id(wait)] = frozenset(map(self.box_of.get, wait.targets))
            op = record and (record.name, shared_name(view.indexed, record.group))
            return view.roles[rank], op, wait and (wait.is_inferred, wait.outsiders, target_boxes[id(wait)])

        groups = wording.grouped(sorted(set(ranks) - self.box_of.keys()), key)
        return sorted(groups.values(), key=len, reverse=True)

    def _add(self, groups: list[list[int]]) -> list[Box]:
        boxes = [_box_of_ranks(self.view, ranks) for ranks in groups[: max(0, _MOST_BOXES - len(self.boxes))]]
        self.boxes += boxes
        self.box_of |= {rank: box for box in boxes for rank in box.ranks}
        return boxes

    def _grow(self, boxes: list[Box]) -> None:
        queue = deque(boxes)
        while queue:
            box = queue.popleft()
            box.behind = self._add(
                self._alike(r for rank in box.ranks for r in self._followers.get(rank, ()))
            )
            queue += box.behind

    def plant(self, ranks: Iterable[int], apart: bool = False) -> None:
        """Makes roots of these ranks, with all that waits behind them. With `apart`, a few get one each."""
        ranks = sorted(set(ranks) - self.box_of.keys())
        roots = self._add([[r] for r in ranks] if apart and len(ranks) <= _MOST_ROOTS else self._alike(ranks))
        self.roots += roots
        self._grow(roots)

    def plant_outsiders(self) -> None:
        """Places the processes of other worlds. Of those that wait, the verdict has only the chains' ends."""
        verdict, waits = self.view.verdict, self.view.waits
        is_cycle = verdict.kind is VerdictKind.DEADLOCK
        own = [self.box_of[r] for r in (*verdict.culprits, *verdict.awaited) if r in self.box_of]
        theirs = [box for box in self.outsiders.values() if box.role is not Role.WAITING]
        for outsider, box in self.outsiders.items():
            if outsider.part is Part.WAITING or is_cycle:
                box.targets, box.is_inferred = list(dict.fromkeys(own if is_cycle else theirs + own)), True
            (box.targets[0].behind if box.targets and outsider.part is Part.WAITING else self.roots).append(
                box
            )
            box.behind = self._add(
                self._alike(r for r, wait in waits.items() if wait.outsiders[:1] == (outsider,))
            )
            self._grow(box.behind)

    def plant_op(self, stall: Stall, ranks: list[int]) -> None:
        """Makes a root of an op that nobody is seen to hold up, with these ranks waiting in it."""
        if waiting := self._add(self._alike(ranks)):
            self.roots.append(root := _box_of_op(self.view, stall))
            root.behind = waiting
            for box in waiting:
                box.targets, box.is_inferred = [root], False
            self._grow(waiting)


def wait_tree(view: Overview) -> tuple[list[Box], list[int]]:
    """Returns the roots, and the waiting ranks for which there was no room."""
    verdict, waits, forest = view.verdict, view.waits, _Forest(view)
    if verdict.kind is VerdictKind.DEADLOCK:
        forest.plant((*verdict.culprits, *verdict.awaited))
    forest.plant(verdict.culprits, apart=not verdict.links)
    awaited = set[int]().union(*_distinct_targets(view, list(waits)))
    forest.plant(awaited - waits.keys(), apart=True)
    forest.plant_outsiders()
    without_target = (rank for rank, wait in waits.items() if not wait.targets)
    for ranks in wording.grouped(without_target, lambda rank: id(waits[rank].stall)).values():
        if stall := waits[ranks[0]].stall:
            forest.plant_op(stall, ranks)
        else:
            forest.plant(ranks)
    # What is left waits in a cycle, or behind one.
    forest.plant(awaited)
    for box in forest.boxes:
        targets = sorted(set[int]().union(*_distinct_targets(view, box.ranks)) & forest.box_of.keys())
        box.targets += dict.fromkeys(forest.box_of[rank] for rank in targets)
        if wait := waits.get(box.ranks[0]):
            box.targets += map(forest.outsiders.__getitem__, wait.outsiders)
    return forest.roots, [rank for rank in waits if rank not in forest.box_of]


def walk(boxes: list[Box], depth: int = 0) -> Iterator[tuple[Box, int]]:
    """Yields each box with its depth, and then those behind it."""
    for box in boxes:
        yield box, depth
        yield from walk(box.behind, depth + 1)
