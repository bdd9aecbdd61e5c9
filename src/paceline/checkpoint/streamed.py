"""The protocol of objects whose state is too large to hold, such as stores and tables.

Such an object is saved and loaded as three kinds of tree, where a tree is any value that a checkpoint can
hold: one small *outline*, any number of *pieces*, and each rank's *own state*.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeGuard, runtime_checkable

_is_streaming = ContextVar("is_streaming", default=False)


class Streamed(Protocol):
    """An object that `save` and `load` stream in pieces, in place of using its `state_dict`.

    All ranks call these methods, on all streamed objects in the same order. `save` calls `state_outline`,
    `own_state` and `state_pieces`. `load` calls `check_outline`, `load_outline`, `load_pieces` and
    `load_own_state`.
    """

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds it all. Then rank 0 alone gives pieces, and every rank gets them all."""

    def state_outline(self) -> Any:
        """A small tree that describes the object, such as its shapes and settings. Rank 0's is stored."""

    def state_pieces(self, rank: int, size: int) -> Iterator[Any]:
        """The pieces that `rank` saves, if `size` ranks divide the work.

        Each is a tree of a few MiB at most, and need be valid only until the next is asked for.
        """

    def own_state(self) -> Any:
        """A tree of what belongs to this rank alone."""

    def check_outline(self, outline: Any) -> None:
        """Raise `ValueError`, `TypeError` or `KeyError` if a saved outline does not fit. Change nothing."""

    def load_outline(self, outline: Any) -> None:
        """Clear the object for the pieces. Every file is verified by now, and nothing else can refuse."""

    def load_pieces(self, pieces: Iterable[Any]) -> None:
        """Take the pieces that fall to this rank, in any order. All ranks have loaded the outline by now.

        Their tensors are borrowed, each until the next piece is asked for.
        """

    def load_own_state(self, state: Any) -> None:
        """Take what `own_state` gave on this rank, or None if another number of ranks saved."""


@runtime_checkable
class Wary(Protocol):
    """Optional validation methods of a `Streamed` object, which let it refuse a malformed checkpoint.

    If the object has both, `load` calls them after `check_outline` and before any `load_outline`. If one
    raises, so does `load`, and nothing has changed. Neither may change the object.
    """

    def check_pieces(self, outline: Any, pieces: Iterable[Any]) -> None:
        """Raise unless these are all the pieces of that outline.

        One rank calls it. The pieces' floating-point tensors are uninitialised.
        """

    def check_own_state(self, outline: Any, state: Any) -> None:
        """Raise unless `load_own_state` can take `state`."""


def is_streamed(value: Any) -> TypeGuard[Streamed]:
    """Whether `value` implements `Streamed`."""
    return hasattr(type(value), "state_pieces")  # Not of the instance: `torch.compile` forwards attributes.


def is_streaming() -> bool:
    """Whether `save` or `load` is the caller. A streamed module then leaves its rows out of state dicts."""
    return _is_streaming.get()


@contextlib.contextmanager
def streaming(enabled: bool = True) -> Iterator[None]:
    """Set what `is_streaming` returns inside the block."""
    token = _is_streaming.set(enabled)
    try:
        yield
    finally:
        _is_streaming.reset(token)
