"""Tells an observer when a loop over `batches` runs the program's code, and when its own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Protocol

from paceline.executor.data.loop import UseObserver
from paceline.executor.data.share import Share


class LoopObserver(UseObserver, Protocol):
    """What follows the iterations of loops. `loop` stands for one pass."""

    def before_loading(self) -> None:
        """A loop is about to load a batch, or to end."""

    def begin_iteration(self, loop: object, shares: Sequence[Share], is_first: bool) -> None:
        """A loop is about to give these shares to the program: one, or those of zipped loaders."""

    def end_loop(self, loop: object) -> None:
        """A loop has ended."""


class Iterations:
    """The iterations of one pass, as an observer sees them."""

    def __init__(self, observer: LoopObserver | None) -> None:
        self._observer = observer
        self._is_first = True

    def begin(self, shares: Sequence[Share]) -> None:
        """The program gets these shares next."""
        if self._observer:
            self._observer.begin_iteration(self, shares, self._is_first)
            self._is_first = False

    def end(self) -> None:
        """The loop's own code runs next."""
        if self._observer:
            self._observer.before_loading()


@contextlib.contextmanager
def observed(observer: LoopObserver | None) -> Iterator[Iterations]:
    """Around one pass."""
    iterations = Iterations(observer)
    iterations.end()
    try:
        yield iterations
    finally:
        if observer:
            observer.end_loop(iterations)
