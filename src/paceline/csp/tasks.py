"""`go`, `parallel_for` and `parallel_do`: calls that run on threads, and may wait for each other.

A task inherits its starter's context variables, grad mode, inference mode, autocast and CUDA stream. As in
Go, a program ends without waiting for its tasks.
"""

import contextlib
import contextvars
import functools
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from paceline.csp.thread_state import Modes
from paceline.errors import PacelineError
from paceline.util import thread_pool

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_NOTES = 8  # Further failures of a loop are listed without their tracebacks.
_THREADS_AT_A_TIME = 32
_POLL_SECONDS = 0.005
_STALL_SECONDS = 1.0

# macOS has no CPU clock for a thread.
_cpu_clock_of = getattr(time, "pthread_getcpuclockid", lambda _: time.CLOCK_PROCESS_CPUTIME_ID)

_failed_tasks: "weakref.WeakSet[TaskFuture]" = weakref.WeakSet()


def go(fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
    """Start `fn(*args, **kwargs)` on a thread at once, however many other tasks are blocked.

    Returns:
        The task's future, which cannot be cancelled. A failure that nobody asks it for is printed, once the
        future is dropped or the program ends.

    Raises:
        TypeError: `fn` is not callable.
        RuntimeError: The system allows no more threads.
    """
    future: TaskFuture[Result] = TaskFuture(_task_name(fn))
    call = partial(contextvars.copy_context().run, Modes.current().run, partial(fn, *args, **kwargs))
    thread_pool.start(partial(_run_task, [future], call))
    return future


def parallel_for(items: Iterable[Item], fn: Callable[[Item], Result]) -> list[Result]:
    """Call `fn` on each item, side by side, and wait until all calls have ended.

    The calls may wait for each other. After Ctrl-C no more start, and those under way run on.

    Args:
        items: The arguments. They are all read first.
        fn: A function of one item.

    Returns:
        The results, in the order of the items.

    Raises:
        BaseException: What the call of the first item that failed raised, with the others' errors as notes.
    """
    return _ParallelLoop(fn, items).run()


def parallel_do(*fns: Callable[[], Any]) -> list[Any]:
    """Call functions side by side, as `parallel_for` does, and with its errors.

    Args:
        fns: Functions that take no arguments.

    Returns:
        Their results, in order.
    """
    for fn in fns:
        _task_name(fn)  # So that nothing starts unless all are callable.
    return parallel_for(fns, lambda fn: fn())


class TaskFuture(Future[Result]):
    """The future that `go` returns. It prints a failure that nobody asked for."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._process = os.getpid()
        self._unseen_failure: BaseException | None = None
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the task, and return its result or raise its error. After a timeout it runs on."""
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the task, and return its error, if any. After a timeout it runs on."""
        if self._process != os.getpid() and not self.done():
            raise PacelineError(f"The task {self._name} was started before a fork, and runs in the parent.")
        try:
            failure = super().exception(timeout)
        except TimeoutError:
            raise TimeoutError(f"The task {self._name} did not end within {timeout:g} s.") from None
        self._unseen_failure = None
        return failure

    def _print_unseen_failure(self) -> None:
        failure = self._unseen_failure
        self._unseen_failure = None
        if failure is not None and self._process == os.getpid():
            _print_failure(self._name, failure)

    __del__ = _print_unseen_failure


def _run_task(box: list[TaskFuture], call: Callable[[], Any]) -> None:
    """Run `call`, and give its outcome to the one future in `box`.

    A failure's traceback keeps this frame alive. So no local variable may refer to the future, whose
    collection is what reports the failure.
    """
    try:
        result = call()
    except BaseException as failure:
        box[0]._unseen_failure = failure
        _failed_tasks.add(box[0])
        _register_exit_report(os.getpid())
        box.pop().set_exception(failure)
    else:
        box.pop().set_result(result)


class _ParallelLoop(Generic[Item, Result]):
    """One `parallel_for`. Threads take items from a queue; the caller adds more when all are blocked."""

    def __init__(self, fn: Callable[[Item], Result], items: Iterable[Item]) -> None:
        self._name = _task_name(fn)
        self._fn = fn
        self._context = contextvars.copy_context()
        self._modes = Modes.current()
        self._queue = deque(enumerate(items))
        self._results: list[Any] = [None] * len(self._queue)
        self._finished: list[int] = []  # A list, since appending needs no lock.
        self._all_finished = threading.Event()

        self._lock = threading.Lock()  # For these three.
        self._failures: dict[int, BaseException] = {}
        self._cpu_times: dict[int, float] = {}  # The last reading of each thread's CPU clock.
        self._is_interrupted = False

    def run(self) -> list[Result]:
        """Run the loop to its end."""
        try:
            self._add_threads(_THREADS_AT_A_TIME)
            self._add_threads_while_stalled()
            if self._results:
                self._all_finished.wait()
        except BaseException:
            with self._lock:
                self._queue.clear()
                self._is_interrupted = True
                for failure in self._failures.values():
                    _print_failure(self._name, failure)
            raise
        if self._failures:
            raise _first_with_notes(self._failures)
        return self._results

    def _add_threads(self, count: int) -> None:
        for _ in range(min(count, len(self._queue))):
            if self._queue:  # The first threads may have emptied it.
                thread_pool.start(self._work)

    def _add_threads_while_stalled(self) -> None:
        """Until every call has started, add threads whenever none has finished since the last poll.

        If the threads use no CPU they are blocked, and many are added. More threads would only slow calls
        that compute, but even such a call may be waiting for a later item: then one is added each second.
        """
        finished = 0
        progressed_at = time.monotonic()
        while self._queue and not self._all_finished.wait(_POLL_SECONDS):
            is_blocked = self._cpu_seconds_since_last_poll() < _POLL_SECONDS / 4
            if finished == len(self._finished):
                if not is_blocked and time.monotonic() < progressed_at + _STALL_SECONDS:
                    continue
                self._add_threads(_THREADS_AT_A_TIME if is_blocked else 1)
            finished = len(self._finished)
            progressed_at = time.monotonic()

    def _cpu_seconds_since_last_poll(self) -> float:
        with self._lock:
            before = sum(self._cpu_times.values())
            self._cpu_times = {clock: time.clock_gettime(clock) for clock in self._cpu_times}
            return sum(self._cpu_times.values()) - before

    def _work(self) -> None:
        clock = _cpu_clock_of(threading.get_ident())
        with self._lock:
            self._cpu_times[clock] = time.clock_gettime(clock)
        with contextlib.suppress(IndexError):  # The queue is empty.
            while True:
                self._call(*self._queue.popleft())
        with self._lock:
            self._cpu_times.pop(clock, None)

    def _call(self, index: int, item: Item) -> None:
        try:
            self._results[index] = self._context.copy().run(self._modes.run, self._fn, item)
        except BaseException as failure:
            with self._lock:
                self._failures[index] = failure
                if self._is_interrupted:
                    _print_failure(self._name, failure)
            if thread_pool.is_exiting():
                raise
        self._finished.append(index)
        if len(self._finished) == len(self._results):
            self._all_finished.set()


def _first_with_notes(failures: dict[int, BaseException]) -> BaseException:
    """The failure of the lowest index, with the others added to it as notes."""
    (_, first), *others = sorted(failures.items())
    for index, failure in others[:_MAX_NOTES]:
        if failure is not first:
            first.add_note(f"\nItem {index} failed too:\n{_format_failure(failure)}")
    if rest := others[_MAX_NOTES:]:
        first_indices: dict[str, int] = {}
        for index, failure in rest:
            first_indices.setdefault(f"{type(failure).__name__}: {failure}", index)
        lines = (f"  item {index}: {summary}" for summary, index in first_indices.items())
        first.add_note("\n".join([f"\n{len(rest)} more failed. Each different failure:", *lines]))
    return first


def _task_name(fn: Callable[..., Any]) -> str:
    """The name of a task in messages. Raises `TypeError` if `fn` is not callable."""
    if not callable(fn):
        raise TypeError(f"A task is a function, not {type(fn).__name__}. Pass it without calling it.")
    return getattr(fn, "__qualname__", type(fn).__name__)


def _format_failure(failure: BaseException) -> str:
    return "".join(traceback.format_exception(failure)).rstrip()


def _print_failure(name: str, failure: BaseException) -> None:
    if not isinstance(failure, SystemExit):
        heading = f"paceline: the task {name} failed, and nobody asked for its result."
        print(f"{heading}\n{_format_failure(failure)}", file=sys.stderr, flush=True)


@functools.cache
def _register_exit_report(process: int) -> None:
    """Once in each process. An `ExitHook` would run before the pool stops, and miss late failures."""
    multiprocessing.util.Finalize(None, _print_unseen_failures, exitpriority=0)


def _print_unseen_failures() -> None:
    for future in list(_failed_tasks):
        future._print_unseen_failure()
