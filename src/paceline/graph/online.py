"""Schedules operations that arrive while earlier ones are still running, as the calls of a store do."""

from collections.abc import Callable

from paceline.graph.ready_queue import ReadyQueue
from paceline.graph.ssa import Node, Operation, Versions


def _do_nothing() -> None:
    pass


class OnlineScheduler:
    """Tracks the dependencies of an endless stream of operations, and keeps only those that have not ended.

    An operation is ready once every earlier one that writes what it touches, or reads what it writes, has
    been `finish`ed. That may be long after it was started. The scheduler's owner does any locking.
    """

    def __init__(self) -> None:
        self._versions = Versions()
        self._ready = ReadyQueue()

    def add(
        self,
        name: str,
        reads: tuple[str, ...] = (),
        writes: tuple[str, ...] = (),
        priority: int = 0,
        start: Callable[[], object] = _do_nothing,
    ) -> Node:
        """Add an operation after all earlier ones, and return its node. This does not start it."""
        node = self._versions.place(Operation(name, start, reads, writes, priority))
        self._ready.add(node)
        return node

    def take_ready(self) -> list[Node]:
        """Hand over the ready operations: the highest priority first, and among equals the oldest."""
        nodes = []
        while node := self._ready.take(inline=False):
            nodes.append(node)
        return nodes

    def start_ready(self) -> None:
        """Call `start` of each ready operation, in that order. It may add and finish operations."""
        while node := self._ready.take(inline=False):
            node.operation.run()

    def finish(self, node: Node) -> None:
        """Note that an operation has ended. Those that waited only for it become ready."""
        self._ready.finish(node)
        self._versions.retire(node)
        node.readers.clear()  # Or each node would keep all before it alive.
