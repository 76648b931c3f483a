"""Follows who waits for whom, from the stalled ops to wherever the waiting ends.

The graph's nodes are ranks and ops: a rank points to the ops that it waits in, and an op to the ranks that
hold it up. So a thousand ranks that wait for a thousand others cost two thousand edges, not a million.
"""

from collections.abc import Iterable

from fr_otel.diagnosis.ops import Op
from fr_otel.diagnosis.waits import Waits
from fr_otel.diagnosis.walks import closed_cycles, reach, reverse
from fr_otel.model.verdict import Stall

Node = int | Op


class Chains:
    def __init__(self, waits: Waits, origins: Iterable[Op]) -> None:
        self.waits = waits
        self.indexed = waits.indexed
        edges: dict[Node, list[Node]] = {}
        for rank, found in waits.of.items():
            edges[rank] = [wait.op for wait in found]
            for wait in found:
                if wait.op not in edges:
                    edges[wait.op] = [*(waits.holders(wait.op) or waits.queued(wait.op))]
        self._cut_skew(edges)
        self._all_edges = edges
        self.edges = {node: edges.get(node, []) for node in reach(edges, origins)}
        self.ops = [node for node in self.edges if isinstance(node, Op)]
        # The ranks that others wait for and that wait for nobody.
        self.ends = sorted(
            node for node, targets in self.edges.items() if isinstance(node, int) and not targets
        )

    def _cut_skew(self, edges: dict[Node, list[Node]]) -> None:
        """A young op is a link only if it leads to a rank that stands still. Otherwise it is progress."""
        young = [
            rank for rank, found in self.waits.of.items() if rank in edges and any(w.young for w in found)
        ]
        if not young:
            return
        backwards = reverse(edges)
        still: list[Node] = [
            node
            for node in {*edges, *backwards}
            if isinstance(node, int)
            and (not self.indexed.moving(node) or any(not wait.young for wait in self.waits.of.get(node, ())))
        ]
        leads_there = reach(backwards, still)
        for rank in young:
            # A rank that an op's error has killed never got beyond that op, however soon the error came.
            edges[rank] = [
                w.op for w in self.waits.of[rank] if not w.young or w.broken or w.op in leads_there
            ]

    def dead_ends(self) -> list[Op]:
        """The ops in which the waiting ends: no rank is seen to hold them up."""
        return [op for op in self.ops if not self.edges[op] and not op.under_way]

    def unseen(self) -> list[int]:
        """The ranks without data that could be holding up an op which nobody else is seen to."""
        ops = [op for op in self.ops if not self.waits.holders(op) and not op.under_way]
        return sorted({rank for op in [op for op in ops if not self.edges[op]] or ops for rank in op.unseen})

    def cycles(self) -> list[list[Node]]:
        # Only what each rank is blocked in now: the ops queued behind that would pull bystanders in.
        edges: dict[Node, list[Node]] = {}
        for node, targets in self.edges.items():
            if isinstance(node, int) and targets:
                first = {wait.op for wait in self.waits.first(node)}
                blocked: list[Node] = [op for op in targets if op in first] or targets[:1]
                edges[node] = [op for op in blocked if self.edges[op]] or blocked
            else:
                edges[node] = targets
        return closed_cycles(edges)

    def towards(self, causes: Iterable[Node]) -> tuple[tuple[Stall, ...], tuple[tuple[int, int], ...]]:
        """The stalls, nearest to the causes first, and each waiting rank's next rank on the way there."""
        causes = list(causes)
        backwards = reverse(self._all_edges)
        for sources in backwards.values():
            # Of the ops that a rank holds up, the one with the most ranks in it tells the story best.
            sources.sort(key=lambda node: -len(node.waiting) if isinstance(node, Op) else 0)
        following = reach(backwards, causes)
        # In a cycle a cause has a next rank too.
        for cause in causes:
            for op in self._all_edges.get(cause, ()) if isinstance(cause, int) else ():
                if following.get(op) not in (None, cause):
                    following[cause] = op
                    break
        waits_for = [
            (rank, target)
            for rank, op in following.items()
            if isinstance(rank, int) and op is not None and isinstance(target := following[op], int)
        ]
        order = [op for op in following if isinstance(op, Op) and op in self.edges]
        order += [op for op in self.ops if op not in following]
        return tuple(_stall(op, self.edges[op]) for op in order if op.waiting), tuple(sorted(waits_for))

    def waiting(self) -> set[int]:
        behind = reach(reverse(self._all_edges), self.ops)
        return {rank for op in behind if isinstance(op, Op) for rank in op.waiting}


def _stall(op: Op, holders: list[Node]) -> Stall:
    waiting, absent, unseen = tuple(op.waiting), tuple(sorted(op.absent)), tuple(sorted(op.unseen))
    behind = sorted({rank for rank in holders if isinstance(rank, int)}.difference(absent))
    return Stall(op.waiting[waiting[0]], waiting, absent, op.members, unseen, tuple(behind))
