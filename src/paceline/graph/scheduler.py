"""Runs a graph: each operation as soon as its edges allow, by priority, on a pool of threads or inline."""

import heapq
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from paceline.graph.ssa import Graph, Node, Value
from paceline.graph.timeline import Timeline


class Scheduler:
    """Runs one graph, any number of times, one run at a time."""

    def __init__(self, graph: Graph, threads: int = 1, timeline: Timeline | None = None) -> None:
        self.graph, self._threads, self._timeline = graph, threads, timeline
        self._is_serial = all(node.operation.inline and not node.operation.priority for node in graph.nodes)
        self._pool = ThreadPoolExecutor(threads, "paceline-graph")
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        self._needs: dict[Node, int] = {}
        self._awaited_by: dict[Node | Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            needs: set[Node | Value] = {value for value in node.inputs + node.replaced if value.version}
            needs.update(node.readers)
            self._needs[node] = len(needs)
            for need in needs:
                self._awaited_by[need].append(node)
        self._changed = threading.Condition()
        self._own = threading.local()

    def run(self) -> None:
        """Run every operation. After a failure none starts; the first is raised once the rest have ended."""
        if self._is_serial:
            for node in self.graph.nodes:
                self._perform(node)
            return
        with self._changed:
            self._missing, self._busy = dict(self._needs), 0
            self._arrived: set[Node | Value] = set()
            self._ready: tuple[list[tuple[int, int]], ...] = ([], [])  # For the pool, and inline.
            self._failure: BaseException | None = None
            for node, needs in self._needs.items():
                if not needs:
                    self._offer(node)
        try:
            while ready := self._next_inline():
                self._attempt(ready)
        except BaseException as interruption:
            self._failure = interruption
            raise
        if self._failure is not None:
            raise self._failure

    def release(self, variable: str) -> None:
        """From a running operation: it is done with `variable`, whose readers may start before it ends."""
        if not self._is_serial:
            with self._changed:
                self._arrive(next(value for value in self._own.node.outputs if value.variable == variable))

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _next_inline(self) -> Node | None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy or (self._ready[True] and self._failure is None))
            return self._take(inline=True)

    def _serve(self) -> None:
        while True:
            with self._changed:
                node = self._take(inline=False)
                if node is None:
                    self._busy -= 1
                    self._changed.notify()
                    return
            self._attempt(node)

    def _take(self, inline: bool) -> Node | None:
        if self._failure is None and self._ready[inline]:
            return self.graph.nodes[heapq.heappop(self._ready[inline])[1]]
        return None

    def _attempt(self, node: Node) -> None:
        self._own.node = node
        try:
            self._perform(node)
        except BaseException as failure:
            with self._changed:
                self._failure = self._failure or failure
        else:
            with self._changed:
                self._arrive(node)
                for value in node.outputs:
                    self._arrive(value)

    def _perform(self, node: Node) -> None:
        start = time.perf_counter()
        node.operation.run()
        if self._timeline:
            self._timeline.record(node.operation.name, start, time.perf_counter())

    def _arrive(self, outcome: Node | Value) -> None:
        if outcome not in self._arrived:
            self._arrived.add(outcome)
            for node in self._awaited_by.get(outcome, ()):
                self._missing[node] -= 1
                if not self._missing[node]:
                    self._offer(node)

    def _offer(self, node: Node) -> None:
        operation = node.operation
        heapq.heappush(self._ready[operation.inline], (-operation.priority, self._order[node]))
        if operation.inline:
            self._changed.notify()
        elif self._busy < self._threads:
            self._busy += 1
            self._pool.submit(self._serve)
