"""Runs a fixed graph: each operation as soon as its edges allow, inline or on a pool of threads."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch.profiler import record_function

from paceline._torch import profiler
from paceline.graph.ready_queue import ReadyQueue
from paceline.graph.ssa import Graph, Node, Operation
from paceline.graph.trace import Timeline

# The latest value of each variable. One for each is enough, since a write waits for all earlier readers.
Values = dict[str, Any]
Start = Callable[[Callable[[], None]], object]


class Scheduler:
    """Runs one graph any number of times, one run at a time.

    Args:
        threads: How many operations that are not inline may run at once.
        timeline: Records each operation's span. While PyTorch's profiler runs, that shows them too.
        start: Starts a function that runs such operations. By default it goes to a pool of this scheduler's
            own. If `start` just calls it, each operation runs in the thread that made it ready.
    """

    def __init__(
        self, graph: Graph, threads: int = 1, timeline: Timeline | None = None, start: Start | None = None
    ) -> None:
        self.graph = graph
        self._threads = threads
        self._timeline = timeline
        self._operations = graph.operations
        self._is_serial = all(operation.inline and not operation.priority for operation in self._operations)
        self._pool = ThreadPoolExecutor(threads, "paceline-graph")
        self._start = start or self._pool.submit
        self._is_profiled = False  # Whether this run's operations are shown to PyTorch's profiler.
        self._changed = threading.Condition()
        # The state of a run that is not serial. `_changed` guards it.
        self._values: Values = {}
        self._queue = ReadyQueue()
        self._running: dict[Node, set[str]] = {}  # With the results that each has released.
        self._busy_threads = 0
        self._failure: BaseException | None = None

    def run(self, values: Values) -> None:
        """Run every operation. Each takes its arguments from `values`, and leaves its results there.

        After a failure no operation starts, and the first failure is raised once the others have ended.
        But the readers of what a failed inline operation has released still run on the pool, so that ranks
        that fail at the same point have made the same collectives, however far behind their pools were.
        """
        self._is_profiled = self._timeline is not None and profiler.may_be_running()
        if self._is_serial:
            for operation in self._operations:
                self._perform(operation, values, values)
            return
        with self._changed:
            self._values = values
            self._queue = ReadyQueue()
            self._busy_threads = 0
            self._failure = None
            for node in self.graph.nodes:
                self._queue.add(node)
            self._dispatch()
        try:
            while ready := self._next_inline():
                self._attempt(ready)
        except BaseException as interruption:
            self._failure = interruption
            raise
        if self._failure is not None:
            raise self._failure

    def release(self, variable: str, value: object) -> None:
        """Give a result of a running operation early, so that its readers may start before that ends."""
        with self._changed:
            for node, released in self._running.items():
                for output in node.outputs:
                    if output.variable == variable:
                        released.add(variable)
                        self._values[variable] = value
                        self._queue.arrive(output)
            self._dispatch()

    def close(self) -> None:
        """Let the pool's threads end."""
        self._pool.shutdown(wait=False)

    def _perform(self, operation: Operation, values: Values, results: Values) -> None:
        """Run an operation on its arguments in `values`, and put what it returns in `results`."""
        arguments = map(values.__getitem__, operation.arguments)
        start = time.perf_counter()
        if self._is_profiled:
            with record_function(f"paceline::{operation.name}"):
                returned: Any = operation.run(*arguments)
        else:
            returned = operation.run(*arguments)
        if self._timeline is not None:
            self._timeline.record(operation.name, start, time.perf_counter())
        names = operation.results
        if len(names) == 1:
            results[names[0]] = returned
        elif names:
            results.update(zip(names, returned, strict=True))

    def _next_inline(self) -> Node | None:
        """Wait for an inline operation to be ready. None once nothing is running or can start."""
        with self._changed:
            self._changed.wait_for(
                lambda: not self._busy_threads or (self._queue.ready(inline=True) and not self._failure)
            )
            return self._take(inline=True)

    def _work(self) -> None:
        """Run operations that are not inline, until none is ready."""
        while True:
            with self._changed:
                node = self._take(inline=False)
                if node is None:
                    self._busy_threads -= 1
                    self._changed.notify()
                    return
            self._attempt(node)

    def _take(self, inline: bool) -> Node | None:
        node = self._queue.take(inline) if self._failure is None else None
        if node:
            self._running[node] = set()
        return node

    def _attempt(self, node: Node) -> None:
        results: Values = {}
        try:
            self._perform(node.operation, self._values, results)
        except BaseException as failure:
            self._fail(node, failure)
            return
        with self._changed:
            for variable in self._running.pop(node):  # A reader may have replaced it since.
                results.pop(variable, None)
            self._values.update(results)
            self._queue.finish(node)
            self._dispatch(reserved=not node.operation.inline)

    def _fail(self, node: Node, failure: BaseException) -> None:
        with self._changed:
            has_released = self._running.pop(node)
            if has_released and node.operation.inline and isinstance(failure, Exception):
                self._changed.wait_for(lambda: not self._busy_threads)
            self._failure = self._failure or failure

    def _dispatch(self, reserved: int = 0) -> None:
        """Wake or start a thread for each ready operation, but for those `reserved` for the calling one."""
        if self._queue.ready(inline=True):
            self._changed.notify()
        for _ in range(min(self._queue.ready(inline=False) - reserved, self._threads - self._busy_threads)):
            self._busy_threads += 1
            self._start(self._work)
