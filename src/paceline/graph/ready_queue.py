"""Tracks which operations of a graph may start, given those that have ended."""

import heapq
import itertools
from dataclasses import dataclass

from paceline.graph.ssa import Node, Value


@dataclass(slots=True)
class _Blocked:
    """A node that cannot start yet."""

    node: Node
    position: int  # In the graph's order.
    missing: int  # How many nodes and values it still waits for.


class ReadyQueue:
    """A priority queue of the nodes whose predecessors have all ended.

    Add nodes in their graph's order, also while others run. The owner does any locking.
    """

    def __init__(self) -> None:
        self._pending: dict[Node | Value, list[_Blocked]] = {}  # What is still to come, and who waits for it.
        self._heaps: tuple[list[tuple[int, int, Node]], ...] = ([], [])  # Indexed by `inline`.
        self._positions = itertools.count()

    def add(self, node: Node) -> None:
        """Queue a node. It is ready once all that it depends on, and that was added before it, has ended."""
        predecessors: set[Node | Value] = {*node.inputs, *node.replaced, *node.readers}
        needs = self._pending.keys() & predecessors
        blocked = _Blocked(node, next(self._positions), len(needs))
        for need in needs:
            self._pending[need].append(blocked)
        self._pending[node] = []
        for value in node.outputs:
            self._pending[value] = []
        if not needs:
            self._push(blocked)

    def ready(self, inline: bool) -> int:
        """How many inline nodes are ready, or how many others."""
        return len(self._heaps[inline])

    def take(self, inline: bool) -> Node | None:
        """Remove the ready node of highest priority, and among equals the first. None if there is none."""
        if not self._heaps[inline]:
            return None
        _, _, node = heapq.heappop(self._heaps[inline])
        return node

    def finish(self, node: Node) -> None:
        """Note that a node has ended, and so that all its outputs exist."""
        self.arrive(node)
        for value in node.outputs:
            self.arrive(value)

    def arrive(self, outcome: Node | Value) -> None:
        """Note that a value exists, or that a node has done with its inputs."""
        for blocked in self._pending.pop(outcome, ()):
            blocked.missing -= 1
            if not blocked.missing:
                self._push(blocked)

    def _push(self, blocked: _Blocked) -> None:
        operation = blocked.node.operation
        heapq.heappush(self._heaps[operation.inline], (-operation.priority, blocked.position, blocked.node))
