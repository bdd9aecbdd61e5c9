"""`go`, `parallel_for` and `parallel_do`.

A task inherits its starter's context variables, grad mode, inference mode, autocast and CUDA stream. As in
Go, a program ends without waiting for its tasks.
"""

import atexit
import contextvars
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, TypeVar

from paceline.csp import threads
from paceline.csp.inheritance import Modes
from paceline.errors import PacelineError

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_NOTES = 8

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
    threads.start(partial(_settle, [task], call))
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
        holder.pop().set_exception(failure)
    else:
        holder.pop().set_result(result)


class _Loop(Generic[Item, Result]):
    """While items are left, one more thread is on its way: blocked calls get one each, quick ones share."""

    def __init__(self, fn: Callable[[Item], Result], items: Iterable[Item]) -> None:
        self._name, self._fn, self._left = _name_of(fn), fn, deque(enumerate(items))
        self._results: list[Any] = [None] * len(self._left)
        self._failures: dict[int, BaseException] = {}
        self._context, self._modes = contextvars.copy_context(), Modes.current()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._unfinished, self._is_helper_coming, self._is_abandoned = len(self._left), True, False

    def run(self) -> list[Result]:
        if not self._unfinished:
            return []
        try:
            threads.start(self._help)
            self._ended.wait()
        except BaseException:
            with self._lock:
                self._left.clear()
                self._is_abandoned = True
                for failure in self._failures.values():
                    _print_failure(self._name, failure)
            raise
        if not self._failures:
            return self._results
        (_, first), *others = sorted(self._failures.items())
        for index, failure in others[:_MOST_NOTES]:
            if failure is not first:
                first.add_note(f"\nItem {index} failed too:\n{_described(failure)}")
        if rest := others[_MOST_NOTES:]:
            lines = {f"{type(failure).__name__}: {failure}": index for index, failure in reversed(rest)}
            listed = (f"  item {index}: {line}" for line, index in reversed(lines.items()))
            first.add_note("\n".join([f"\n{len(rest)} more failed. Each different failure:", *listed]))
        raise first

    def _help(self) -> None:
        self._is_helper_coming = False
        while True:
            with self._lock:
                if not self._left:
                    return
                index, item = self._left.popleft()
                needs_helper = bool(self._left) and not self._is_helper_coming
                if needs_helper:
                    self._is_helper_coming = True
            failure = None
            try:
                if needs_helper:
                    self._call_helper()
                self._results[index] = self._context.copy().run(self._modes.run, self._fn, item)
            except BaseException as error:
                failure = error
            self._end(index, failure)

    def _call_helper(self) -> None:
        try:
            threads.start(self._help)
        except RuntimeError:  # This item fails with it: had it blocked, the rest would never start.
            self._is_helper_coming = False
            raise

    def _end(self, index: int, failure: BaseException | None) -> None:
        with self._lock:
            if failure is not None:
                self._failures[index] = failure
                if self._is_abandoned:
                    _print_failure(self._name, failure)
            self._unfinished -= 1
            if not self._unfinished:
                self._ended.set()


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


@atexit.register
def _report_unseen() -> None:
    for task in list(_failed):
        task.__del__()
