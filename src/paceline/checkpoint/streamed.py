"""Objects whose state is too large to hold, such as stores and tables: it is saved and loaded in pieces.

A tree is any value that a checkpoint can hold.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeGuard, runtime_checkable

_is_streaming = ContextVar("is_streaming", default=False)


class Streamed(Protocol):
    """What `save` and `load` call, on all ranks and in one order, in place of the object's `state_dict`."""

    @property
    def is_replicated(self) -> bool:
        """Whether every rank holds it all. Then rank 0 alone gives pieces, and every rank gets them all."""

    def state_outline(self) -> Any:
        """A small tree. Rank 0's is stored."""

    def state_pieces(self, rank: int, size: int) -> Iterator[Any]:
        """This rank's share, as trees of a few MiB at most, each valid until the next is asked for."""

    def own_state(self) -> Any:
        """A tree of what belongs to this rank alone."""

    def check_outline(self, outline: Any) -> None:
        """Raise `ValueError`, `TypeError` or `KeyError` if it does not fit. Change nothing."""

    def load_outline(self, outline: Any) -> None:
        """Clear the object for the pieces. Every file is verified by now, and nothing else can refuse."""

    def load_pieces(self, pieces: Iterable[Any]) -> None:
        """Once all ranks have loaded the outline: take this rank's deal of the pieces, in any order.

        Their tensors are borrowed, each until the next piece is asked for.
        """

    def load_own_state(self, state: Any) -> None:
        """Comes last. The state is None where another number of ranks saved."""


@runtime_checkable
class SupportsValidation(Protocol):
    """What a streamed object may add, to refuse malformed contents before anything changes."""

    def check_pieces(self, outline: Any, pieces: Iterable[Any]) -> None:
        """On one rank: raise unless these are all the pieces of that outline. Their floats are not read."""

    def check_own_state(self, outline: Any, state: Any) -> None:
        """Raise unless `load_own_state` can take it."""


def is_streamed(value: Any) -> TypeGuard[Streamed]:
    return hasattr(type(value), "state_pieces")  # A compiled module's wrapper forwards attributes.


def is_streaming() -> bool:
    """Whether `save` or `load` is the caller. A streamed module then leaves its rows out of state dicts."""
    return _is_streaming.get()


@contextlib.contextmanager
def streaming(is_on: bool = True) -> Iterator[None]:
    token = _is_streaming.set(is_on)
    try:
        yield
    finally:
        _is_streaming.reset(token)
