"""Values as channels hold them: themselves inside a process, and packed where they may leave it."""

import enum
import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided

from paceline.errors import ChannelClosed
from paceline.values import codec
from paceline.values.recycling import fresh

_IMMUTABLE = frozenset([type(None), bool, int, float, complex, str, bytes])
_CLONED_BYTES = 128 << 10  # Larger copies go into recycled memory.


class Closed(enum.Enum):
    CLOSED = "CLOSED"

    def __repr__(self) -> str:
        return "paceline.CLOSED"


CLOSED = Closed.CLOSED

# What a call has received: nothing yet, or the item and the core that it came from. It is filled in the same
# step that takes the item, so an interrupted call can put it back.
Hand = list[Any]


class Loan(list):
    """The hand of a call that borrows."""


class Packed:
    """An encoded value, and the tickets that were issued for the channels in it."""

    __slots__ = ("header", "parts", "tickets")

    def __init__(self, header: bytes, parts: Sequence[memoryview], tickets: Sequence[Any] = ()) -> None:
        self.header, self.parts, self.tickets = header, parts, tickets


class _Journey(threading.local):
    """What the codec's hooks for channels must know about this thread's value."""

    staying: list[Any] | None = None  # Its channels, if it stays in this process.
    tickets: list[Any] | None = None
    carrier: Any = None


journey = _Journey()


def refusal() -> ChannelClosed:
    return ChannelClosed("Cannot send on a closed channel. The value was not delivered.")


def pack(value: Any, carrier: Any = None) -> Packed:
    """Its parts may be the value's own memory."""
    if type(value) is Packed:
        return value
    if type(value) is Tensor or type(value) in _IMMUTABLE:
        header, parts = codec.encode(value)
        return Packed(header, parts)
    outer = journey.tickets, journey.carrier  # Sharing a channel packs what it holds.
    try:
        journey.tickets, journey.carrier = tickets, _ = list[Any](), carrier
        return Packed(*codec.encode(value), tickets)
    except BaseException:
        for void in tickets:
            void()
        raise
    finally:
        journey.tickets, journey.carrier = outer


def unpack(item: Any) -> Any:
    return codec.view(item.header, item.parts) if type(item) is Packed else item


def detach(item: Any) -> None:
    """For a value that was packed to be copied on its way, and now stays in this process."""
    if type(item) is Packed:
        item.parts = [_copied(part) for part in item.parts]


def duplicate(value: Any, move: bool) -> Any:
    """What another process would receive. With `move` it shares the value's memory where it can."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    # Not `is_plain`, which releases the GIL and so costs a switch of threads.
    if (
        kind is Tensor
        and value.layout is strided
        and value.is_cpu
        and not (value.requires_grad or value.is_nested or value.is_quantized)
        and value.is_contiguous()
    ):
        if move:
            return value
        if value.nbytes < _CLONED_BYTES:
            return value.clone()
    try:
        journey.staying = []
        header, parts = codec.encode(value)
        return codec.view(header, parts if move else [_copied(part) for part in parts])
    finally:
        journey.staying = None


def _copied(part: memoryview) -> memoryview:
    copy = fresh(len(part))
    copy[:] = part
    return copy
