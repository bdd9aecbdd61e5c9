"""Runs a graph: each operation as soon as its edges allow, by priority, on a pool of threads or inline."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from paceline.graph.ready_queue import ReadyQueue
from paceline.graph.ssa import Graph, Node
from paceline.graph.trace import Timeline


class Scheduler:
    """Runs one graph, any number of times, one run at a time. With `start`, its threads are borrowed."""

    def __init__(
        self,
        graph: Graph,
        threads: int = 1,
        timeline: Timeline | None = None,
        start: Callable[[Callable[[], None]], object] | None = None,
    ) -> None:
        self.graph, self._threads, self._timeline = graph, threads, timeline
        self._is_serial = all(node.operation.inline and not node.operation.priority for node in graph.nodes)
        self._pool = ThreadPoolExecutor(threads, "paceline-graph")
        self._start = start or self._pool.submit
        self._changed = threading.Condition()
        self._own = threading.local()

    def run(self, *arguments: object) -> None:
        """Run every operation, and give each the `arguments`.

        After a failure none starts; the first is raised once the rest have ended.
        """
        self._arguments = arguments
        if self._is_serial:
            for node in self.graph.nodes:
                self._perform(node)
            return
        with self._changed:
            self._agenda, self._busy = ReadyQueue(), 0
            self._failure: BaseException | None = None
            for node in self.graph.nodes:
                self._agenda.add(node)
            self._hand_out()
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
                self._agenda.arrive(next(v for v in self._own.node.outputs if v.variable == variable))
                self._hand_out()

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _next_inline(self) -> Node | None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy or (self._agenda.ready(True) and not self._failure))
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
        return self._agenda.take(inline) if self._failure is None else None

    def _attempt(self, node: Node) -> None:
        self._own.node = node
        try:
            self._perform(node)
        except BaseException as failure:
            with self._changed:
                self._failure = self._failure or failure
        else:
            with self._changed:
                self._agenda.finish(node)
                self._hand_out(kept=not node.operation.inline)

    def _perform(self, node: Node) -> None:
        start = time.perf_counter()
        node.operation.run(*self._arguments)
        if self._timeline:
            self._timeline.record(node.operation.name, start, time.perf_counter())

    def _hand_out(self, kept: int = 0) -> None:
        """A thread of the pool that has just ended an operation keeps the next for itself."""
        if self._agenda.ready(True):
            self._changed.notify()
        for _ in range(min(self._agenda.ready(False) - kept, self._threads - self._busy)):
            self._busy += 1
            self._start(self._serve)
