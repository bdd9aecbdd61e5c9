"""The messages between a channel's server and its clients on other hosts.

A value travels as its codec header in the message, and its parts as the frame's parts. The tags and the
numbers of the enums are sent, and must not change.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from paceline.csp.channels.core.refs import ChannelHandle
from paceline.csp.channels.messages import EncodedValue
from paceline.values import codec
from paceline.wire.connection import BadFrame

SERVICE = "channels"
NO_REPLY = 0  # The number of a command that wants none.


class ChannelOp(enum.IntEnum):
    """What a `ChannelCommand` asks for."""

    JOIN = 0  # Redeem the handle, and count the client as a holder.
    LEAVE = 1
    PIN = 2  # Keep the channel for a handle that the client has issued.
    CLOSE = 3
    PUT_BACK = 4  # The value of a receive that was interrupted.
    CANCEL = 5  # The `SelectRequest` of the same number, which is then answered.
    CLEAN_EXIT = 6  # The end of this connection will be no death.


class ChannelCommand(Struct, array_like=True, tag="Order"):
    """A request that never blocks."""

    number: int
    op: ChannelOp
    handle: ChannelHandle | None = None
    header: bytes | None = None


class RemoteCase(NamedTuple):
    """One case of a `SelectRequest`. A send has a header, and the next `part_count` of the frame's parts."""

    handle: ChannelHandle
    header: bytes | None
    part_count: int


class SelectRequest(Struct, array_like=True, tag="Choose"):
    """A request to do one of `cases` within `timeout` seconds. A `send` or a `recv` has one case."""

    number: int
    cases: list[RemoteCase]
    timeout: float


class ReplyStatus(enum.IntEnum):
    """How a request ended."""

    NOT_DONE = 0  # It timed out, or was cancelled.
    DONE = 1
    DRAINED = 2  # A receive from a closed, empty channel.
    REFUSED = 3  # A send on a closed channel.
    FAILED = 4
    MOVED = 5  # Never sent: the client's own reply once the server has exited without doing the request.


class ChannelReply(Struct, array_like=True, tag="Answer"):
    """The reply to the request `number`. `index` is the case that was done, and `header` what it received."""

    number: int
    status: ReplyStatus
    index: int = 0
    header: bytes | None = None
    failure: str = ""


class Leftover(Struct, array_like=True, tag="Legacy"):
    """A value that was still in the channel `name` when its server exited."""

    name: str
    header: bytes


class ServerExit(Struct, array_like=True, tag="Goodbye"):
    """The server's last message, after any leftovers. It names the channels that were closed."""

    closed: list[str]


def allocate_value(header: bytes | None, lengths: Sequence[int]) -> EncodedValue | None:
    """Memory for an incoming value, whose parts are yet to be filled. None if there is no header."""
    if header is None:
        if lengths:
            raise BadFrame("it sent parts where none belong")
        return None
    try:
        parts, _ = codec.prepare(header, lengths)
    except codec.CodecError as error:
        raise BadFrame(str(error)) from None
    return EncodedValue(header, parts)


def parts_of(*values: EncodedValue | None) -> Iterator[memoryview]:
    """The parts of the frame that carries these values."""
    return (part for value in values if value for part in value.parts)
