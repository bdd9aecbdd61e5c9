"""Which operations may start, given those that have ended. Nodes may be added while others run."""

import heapq
import itertools

from paceline.graph.ssa import Node, Value


class ReadyQueue:
    """Add nodes in their graph's order. Its owner does any locking."""

    def __init__(self) -> None:
        self._awaited: dict[Node | Value, list[Node]] = {}  # What is still to come, and who waits for it.
        self._missing: dict[Node, list[int]] = {}  # How much a node waits for, and its place in the order.
        self._ready: tuple[list[tuple[int, int, Node]], ...] = ([], [])  # For a pool, and inline.
        self._numbers = itertools.count()

    def add(self, node: Node) -> None:
        before: set[Node | Value] = {*node.inputs, *node.replaced, *node.readers}
        needs = self._awaited.keys() & before
        for need in needs:
            self._awaited[need].append(node)
        self._awaited[node] = []
        for value in node.outputs:
            self._awaited[value] = []
        self._missing[node] = [len(needs), next(self._numbers)]
        if not needs:
            self._offer(node)

    def ready(self, inline: bool) -> int:
        return len(self._ready[inline])

    def take(self, inline: bool) -> Node | None:
        """The ready node of highest priority, and among equals the first."""
        return heapq.heappop(self._ready[inline])[2] if self._ready[inline] else None

    def finish(self, node: Node) -> None:
        self.arrive(node)
        for value in node.outputs:
            self.arrive(value)

    def arrive(self, outcome: Node | Value) -> None:
        for node in self._awaited.pop(outcome, ()):
            missing = self._missing[node]
            missing[0] -= 1
            if not missing[0]:
                self._offer(node)

    def _offer(self, node: Node) -> None:
        operation = node.operation
        heapq.heappush(self._ready[operation.inline], (-operation.priority, self._missing.pop(node)[1], node))
