"""`go`, `parallel_for` and `parallel_do`.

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
_MAX_NOTES = 8
_CREW = 32  # Threads that a loop starts at a time.
_LOOK_SECONDS, _STALL_SECONDS = 0.005, 1.0

_clock_of = getattr(time, "pthread_getcpuclockid", lambda _: time.CLOCK_PROCESS_CPUTIME_ID)  # Not on macOS.

_failed: "weakref.WeakSet[Task]" = weakref.WeakSet()


class Task(Future[Result]):
    """A failure that nobody asks for is printed, once the task is forgotten or the program ends."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._process = name, os.getpid()
        self._unseen: BaseException | None = None
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._process != os.getpid() and not self.done():
            raise PacelineError(f"The task {self._name} was started before a fork, and runs in the parent.")
        try:
            failure = super().exception(timeout)
        except TimeoutError:
            raise TimeoutError(f"The task {self._name} did not end within {timeout:g} s.") from None
        self._unseen = None
        return failure

    def __del__(self) -> None:
        failure, self._unseen = self._unseen, None
        if failure is not None and self._process == os.getpid():
            _print_failure(self._name, failure)


def go(fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
    """Start `fn(*args, **kwargs)` at once, however many other tasks are blocked."""
    task: Task[Result] = Task(_name_of(fn))
    call = partial(contextvars.copy_context().run, Modes.current().run, partial(fn, *args, **kwargs))
    thread_pool.start(partial(_settle, [task], call))
    return task


def parallel_for(items: Iterable[Item], fn: Callable[[Item], Result]) -> list[Result]:
    """`fn` of each item, side by side; the calls may wait for each other. Returns once all have ended.

    The failure of the first item that failed is raised, with the others' as its notes. After Ctrl-C no more
    calls start.
    """
    return _Loop(fn, items).run()


def parallel_do(*fns: Callable[[], Any]) -> list[Any]:
    """`parallel_for` over functions that take no arguments."""
    for fn in fns:
        _name_of(fn)
    return parallel_for(fns, lambda fn: fn())


def _settle(holder: list[Task], call: Callable[[], Any]) -> None:
    """A traceback keeps this frame, which must not keep the task: its end is what reports the failure."""
    try:
        result = call()
    except BaseException as failure:
        holder[0]._unseen = failure
        _failed.add(holder[0])
        _report_at_exit(os.getpid())
        holder.pop().set_exception(failure)
    else:
        holder.pop().set_result(result)


class _Loop(Generic[Item, Result]):
    """Threads take the items in turn. The caller adds a crew of them whenever all that it has are blocked."""

    def __init__(self, fn: Callable[[Item], Result], items: Iterable[Item]) -> None:
        self._name, self._fn, self._left = _name_of(fn), fn, deque(enumerate(items))
        self._results: list[Any] = [None] * len(self._left)
        self._failures: dict[int, BaseException] = {}
        self._context, self._modes = contextvars.copy_context(), Modes.current()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._clocks: dict[int, float] = {}  # Each thread's CPU clock, and its last reading.
        self._finished: list[int] = []
        self._is_abandoned = False

    def run(self) -> list[Result]:
        try:
            self._hire(_CREW)
            self._oversee()
            if self._results:
                self._ended.wait()
        except BaseException:
            with self._lock:
                self._left.clear()
                self._is_abandoned = True
                for failure in self._failures.values():
                    _print_failure(self._name, failure)
            raise
        if self._failures:
            raise _with_notes(self._failures)
        return self._results

    def _hire(self, count: int) -> None:
        for _ in range(min(count, len(self._left))):
            if self._left:
                thread_pool.start(self._work)

    def _oversee(self) -> None:
        """More threads would only slow calls that compute. Even so one may be waiting for a later item."""
        finished, moved_at = 0, time.monotonic()
        while self._left and not self._ended.wait(_LOOK_SECONDS):
            is_blocked = self._cpu_seconds() < _LOOK_SECONDS / 4
            if finished == len(self._finished):
                if not is_blocked and time.monotonic() < moved_at + _STALL_SECONDS:
                    continue
                self._hire(_CREW if is_blocked else 1)
            finished, moved_at = len(self._finished), time.monotonic()

    def _cpu_seconds(self) -> float:
        """Since the last look."""
        with self._lock:
            before, self._clocks = self._clocks, {clock: time.clock_gettime(clock) for clock in self._clocks}
            return sum(self._clocks.values()) - sum(before.values())

    def _work(self) -> None:
        clock = _clock_of(threading.get_ident())
        with self._lock:
            self._clocks[clock] = time.clock_gettime(clock)
        with contextlib.suppress(IndexError):
            while True:
                self._do(*self._left.popleft())
        with self._lock:
            self._clocks.pop(clock, None)

    def _do(self, index: int, item: Item) -> None:
        try:
            self._results[index] = self._context.copy().run(self._modes.run, self._fn, item)
        except BaseException as failure:
            with self._lock:
                self._failures[index] = failure
                if self._is_abandoned:
                    _print_failure(self._name, failure)
            if thread_pool.is_exiting():
                raise
        self._finished.append(index)
        if len(self._finished) == len(self._results):
            self._ended.set()


def _with_notes(failures: dict[int, BaseException]) -> BaseException:
    (_, first), *others = sorted(failures.items())
    for index, failure in others[:_MAX_NOTES]:
        if failure is not first:
            first.add_note(f"\nItem {index} failed too:\n{_described(failure)}")
    if rest := others[_MAX_NOTES:]:
        lines: dict[str, int] = {}
        for index, failure in rest:
            lines.setdefault(f"{type(failure).__name__}: {failure}", index)
        listed = (f"  item {index}: {line}" for line, index in lines.items())
        first.add_note("\n".join([f"\n{len(rest)} more failed. Each different failure:", *listed]))
    return first


def _name_of(fn: Callable[..., Any]) -> str:
    if not callable(fn):
        raise TypeError(f"A task is a function, not {type(fn).__name__}. Pass it without calling it.")
    return getattr(fn, "__qualname__", type(fn).__name__)


def _described(failure: BaseException) -> str:
    return "".join(traceback.format_exception(failure)).rstrip()


def _print_failure(name: str, failure: BaseException) -> None:
    if not isinstance(failure, SystemExit):
        text = f"paceline: the task {name} failed, and nobody asked for its result.\n{_described(failure)}"
        print(text, file=sys.stderr, flush=True)


@functools.cache
def _report_at_exit(process: int) -> None:
    """Unlike `atexit`, this also runs in a child of `multiprocessing`."""
    multiprocessing.util.Finalize(None, _report_unseen, exitpriority=0)


def _report_unseen() -> None:
    for task in list(_failed):
        task.__del__()
