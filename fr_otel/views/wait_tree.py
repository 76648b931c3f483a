"""Who waits for whom, as trees with the causes at their roots.

Ranks that wait for the same box in the same kind of op share a box, so the size follows the job's shape and
not its number of ranks.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from fr_otel.messages import wording
from fr_otel.model.verdict import VerdictKind
from fr_otel.text import printable
from fr_otel.views.overview import Overview, Role
from fr_otel.views.tallies import group_name

_MOST_ROOTS = 6
_MOST_BOXES = 80
_LONGEST_NAME = 26


@dataclass(eq=False)
class Box:
    # Empty for an op that all its members have entered.
    ranks: list[int]
    lines: list[str]
    role: Role | None
    behind: list["Box"] = field(default_factory=list)


def _box(view: Overview, ranks: list[int]) -> Box:
    role = view.roles[ranks[0]]
    part = "kept waiting" if view.verdict.lags and role is not Role.CULPRIT else view.label(role)
    lines = [wording.ranks(ranks)]
    if len(lines[0]) > _LONGEST_NAME:
        lines = [f"{len(ranks)} ranks: {wording.numbers(ranks)}"]
    records = [view.waits_in[rank] for rank in ranks if rank in view.waits_in]
    if records and len(records) == len(ranks):
        first, groups = records[0], {record.group for record in records}
        numbered = first.seq and not view.job.estimated and all(r.seq == first.seq for r in records)
        lines.append(f"in {printable(first.name, 60) or 'an op'}" + (f" #{first.seq}" if numbered else ""))
        if first.group:
            several = f"{len(groups)} × " if len(groups) > 1 else ""
            lines.append(f"on {several}{group_name(view.indexed, first.group)}")
    elif len(ranks) == 1 and (rank := view.indexed.ranks.get(ranks[0])):
        lines += [part + (f", on {printable(rank.host, 80)}" if rank.host else "")]
        lines += [view.doing(rank.rank)] if view.verdict.stalls else []
    else:
        lines.append(part)
    return Box(ranks, lines, role)


def _by_op(view: Overview, ranks: list[int]) -> list[list[int]]:
    same: dict[tuple[str, str] | None, list[int]] = {}
    for rank in sorted(ranks):
        record = view.waits_in.get(rank)
        same.setdefault((record.name, group_name(view.indexed, record.group)) if record else None, []).append(
            rank
        )
    return sorted(same.values(), key=lambda found: -len(found))


def _followers(view: Overview) -> dict[int, list[int]]:
    """The ranks that wait for each rank."""
    verdict = view.verdict
    targets = dict(verdict.waits_for)
    culprits = set(verdict.culprits)
    # A culprit that left no data, or issued another op, is no link of a chain. Its peers still wait for it.
    for stall in verdict.stalls:
        if named := sorted(culprits.intersection(stall.members)):
            targets.update({r: named[0] for r in stall.waiting if r not in targets and r not in culprits})
    followers: dict[int, list[int]] = {}
    for rank, target in targets.items():
        followers.setdefault(target, []).append(rank)
    return followers


def wait_tree(view: Overview) -> tuple[list[Box], list[int]]:
    """The roots, and the waiting ranks that found no place."""
    verdict = view.verdict
    followers = _followers(view)
    culprits = list(verdict.awaited if verdict.kind is VerdictKind.DEADLOCK else verdict.culprits)
    apart = len(culprits) <= _MOST_ROOTS and verdict.kind is not VerdictKind.DEADLOCK
    roots = [_box(view, ranks) for ranks in ([[r] for r in culprits] if apart else _by_op(view, culprits))]
    placed = set(culprits)
    count = len(roots)

    def grow(box: Box, first: list[int]) -> None:
        nonlocal count
        queue = deque([(box, first)])
        while queue:
            box, waiting = queue.popleft()
            for ranks in _by_op(view, [rank for rank in waiting if rank not in placed]):
                if count < _MOST_BOXES:
                    count += 1
                    placed.update(ranks)
                    box.behind.append(_box(view, ranks))
                    queue.append((box.behind[-1], [r for rank in ranks for r in followers.get(rank, ())]))

    for root in roots:
        grow(root, [r for rank in root.ranks for r in followers.get(rank, ())])
    for stall in verdict.stalls:
        if count >= _MOST_BOXES or placed.issuperset(stall.waiting):
            continue
        if needed := [rank for rank in (*stall.absent, *stall.unseen) if rank not in placed]:
            placed.update(needed)
            roots.append(_box(view, needed))
        elif stall.absent or stall.unseen:
            continue
        else:
            what, _, where = wording.op(view.indexed, stall.record).partition(" on ")
            roots.append(
                Box([], [what, f"on {where}" if where else "", "no rank is seen to be absent"], None)
            )
        count += 1
        grow(roots[-1], list(stall.waiting))
    return roots, [rank for rank in verdict.waiting if rank not in placed]


def walk(boxes: list[Box], depth: int = 0) -> Iterator[tuple[Box, int]]:
    for box in boxes:
        yield box, depth
        yield from walk(box.behind, depth + 1)


def cycle(view: Overview, roots: list[Box]) -> list[tuple[Box, Box]]:
    """The roots that wait for another root, each with that one."""
    verdict = view.verdict
    ends = set(verdict.awaited if verdict.kind is VerdictKind.DEADLOCK else verdict.culprits)
    home = {rank: root for root in roots for rank in root.ranks if rank in ends}
    pairs = ((home[a], home[b]) for a, b in verdict.waits_for if a in home and b in home)
    return [(source, target) for source, target in dict.fromkeys(pairs) if source is not target]
