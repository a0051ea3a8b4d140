"""Search in a directed graph."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import TypeVar

Node = TypeVar("Node")


def find_paths(graph: Mapping[Node, Iterable[Node]], start: Node) -> dict[Node, list[Node]]:
    """Return a shortest path to each reachable node. `start` is included if it is on a cycle."""
    paths: dict[Node, list[Node]] = {}
    queue = deque([[start]])
    while queue:
        path = queue.popleft()
        for node in graph.get(path[-1], ()):
            if node not in paths:
                paths[node] = [*path, node]
                queue.append(paths[node])
    return paths
