"""Values as channels hold them: as copies inside a process, and encoded where they may leave it."""

import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, strided

from paceline.errors import ChannelClosed
from paceline.values import codec
from paceline.values.recycling import copy_of

_IMMUTABLE = frozenset([type(None), bool, int, float, complex, str, bytes])
_MAX_CLONED_BYTES = 128 << 10  # Larger copies go into recycled memory.


class Closed(enum.Enum):
    """The type of `CLOSED`, the value that `select` gives for a closed and drained channel."""

    CLOSED = "CLOSED"

    def __repr__(self) -> str:
        return "paceline.CLOSED"


CLOSED = Closed.CLOSED


class EncodedValue:
    """A value as the codec's header and parts.

    Attributes:
        unpins: For each channel in the value, a function that unpins the handle that was issued for it.
    """

    __slots__ = ("header", "parts", "unpins")

    def __init__(
        self, header: bytes, parts: Sequence[memoryview], unpins: Sequence[Callable[[], object]] = ()
    ) -> None:
        self.header = header
        self.parts = parts
        self.unpins = unpins


class EncodeContext(threading.local):
    """What the codec's hooks for channels must know about the value that this thread is encoding.

    Attributes:
        local_channels: If the value stays in this process, its channels, which are encoded as indices.
        unpins: Otherwise, where to note how to unpin each handle that is issued.
        container: The backend of the shared channel that the value is sent on, if any.
    """

    local_channels: list[Any] | None = None
    unpins: list[Callable[[], object]] | None = None
    container: Any = None


encode_context = EncodeContext()


def send_refused() -> ChannelClosed:
    """The error of a send on a closed channel."""
    return ChannelClosed("Cannot send on a closed channel. The value was not delivered.")


def encode(value: Any, container: object = None) -> EncodedValue:
    """Encode a value, unless it already is. The parts may be the value's own memory."""
    if type(value) is EncodedValue:
        return value
    if type(value) is Tensor or type(value) in _IMMUTABLE:
        header, parts = codec.encode(value)
        return EncodedValue(header, parts)
    # This can nest: issuing a handle moves a channel into shared memory, which encodes what it buffers.
    outer = encode_context.unpins, encode_context.container
    unpins: list[Callable[[], object]] = []
    try:
        encode_context.unpins = unpins
        encode_context.container = container
        return EncodedValue(*codec.encode(value), unpins)
    except BaseException:
        for unpin in unpins:
            unpin()
        raise
    finally:
        encode_context.unpins, encode_context.container = outer


def decode(item: Any) -> Any:
    """The value that an item stands for."""
    return codec.view(item.header, item.parts) if type(item) is EncodedValue else item


def discard(item: Any) -> None:
    """Unpin the channels in an item that was not sent, or they would be kept for ever."""
    if type(item) is EncodedValue:
        for unpin in item.unpins:
            unpin()


def detach(item: Any) -> None:
    """Copy an item out of its sender's memory, if it was encoded for a transport and now stays here."""
    if type(item) is EncodedValue:
        item.parts = [copy_of(part) for part in item.parts]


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
        if value.nbytes < _MAX_CLONED_BYTES:
            return value.clone()
    try:
        encode_context.local_channels = []
        header, parts = codec.encode(value)
        return codec.view(header, parts if move else [copy_of(part) for part in parts])
    finally:
        encode_context.local_channels = None
