"""The two graph walks that the diagnosis needs. Both are linear, and neither recurses."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reach(edges: Mapping[Node, Sequence[Node]], starts: Iterable[Node]) -> dict[Node, Node | None]:
    """Returns every node that can be reached, nearest first, with the node that it was reached from."""
    found: dict[Node, Node | None] = dict.fromkeys(starts)
    queue = deque(found)
    while queue:
        node = queue.popleft()
        for target in edges.get(node, ()):
            if target not in found:
                found[target] = node
                queue.append(target)
    return found


def reverse(edges: Mapping[Node, Sequence[Node]]) -> dict[Node, list[Node]]:
    result: dict[Node, list[Node]] = {}
    for node, targets in edges.items():
        for target in targets:
            result.setdefault(target, []).append(node)
    return result


def closed_cycles(edges: Mapping[Node, Sequence[Node]]) -> list[list[Node]]:
    """The strongly connected components of more than one node from which no edge leads out (Kosaraju)."""
    finished = []
    visited = set()
    for start in edges:
        if start in visited:
            continue
        visited.add(start)
        path = [(start, iter(edges[start]))]
        while path:
            for target in path[-1][1]:
                if target not in visited:
                    visited.add(target)
                    path.append((target, iter(edges.get(target, ()))))
                    break
            else:
                finished.append(path.pop()[0])

    backwards = reverse(edges)
    cycles = []
    leader: dict[Node, Node] = {}
    for start in reversed(finished):
        if start in leader:
            continue
        leader[start] = start
        component = [start]
        for node in component:
            for source in backwards.get(node, ()):
                if source not in leader:
                    leader[source] = start
                    component.append(source)
        closed = all(leader.get(target) == start for node in component for target in edges.get(node, ()))
        if closed and len(component) > 1:
            cycles.append(component)
    return cycles
