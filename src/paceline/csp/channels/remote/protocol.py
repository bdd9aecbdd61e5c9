"""What a channel's guests on other hosts and its home say to each other, in `wire`'s frames."""

import enum
from collections.abc import Iterator, Sequence

from msgspec import Struct

from paceline.csp.channels.core.refs import Ticket
from paceline.csp.channels.messages import Packed
from paceline.values import codec
from paceline.wire.connection import BadFrame

SERVICE = "channels"


class Verb(enum.IntEnum):
    JOIN = 0  # Redeem the ticket, and hold the channel.
    LEAVE = 1
    PIN = 2  # Keep the channel for a ticket that the guest has issued.
    CLOSE = 3
    PUT_BACK = 4  # The value of a receive that was interrupted.
    CANCEL = 5  # The choice of the same number.
    FAREWELL = 6  # The end of this connection will be no death.


class Order(Struct, array_like=True, tag="Order"):
    """With number 0 it gets no answer."""

    number: int
    verb: Verb
    ticket: Ticket | None = None
    header: bytes | None = None


class Choose(Struct, array_like=True, tag="Choose"):
    """Each case is a channel and, to send, a header and how many of the frame's parts are its."""

    number: int
    cases: list[tuple[Ticket, bytes | None, int]]
    timeout: float


class Outcome(enum.IntEnum):
    NOTHING = 0
    DONE = 1
    DRAINED = 2
    REFUSED = 3
    FAILED = 4
    MOVED = 5  # Never sent: the home has said goodbye, and did nothing.


class Answer(Struct, array_like=True, tag="Answer"):
    number: int
    outcome: Outcome
    index: int = 0
    header: bytes | None = None
    failure: str = ""


class Legacy(Struct, array_like=True, tag="Legacy"):
    """A value that was still in a channel when its home's process ended."""

    name: str
    header: bytes


class Goodbye(Struct, array_like=True, tag="Goodbye"):
    closed: list[str]


def room_for(header: bytes | None, lengths: Sequence[int]) -> Packed | None:
    """A value whose parts are yet to be filled."""
    if header is None:
        if lengths:
            raise BadFrame("it sent parts where none belong")
        return None
    try:
        return Packed(header, codec.prepare(header, lengths)[0])
    except codec.CodecError as error:
        raise BadFrame(str(error)) from None


def parts_of(*values: Packed | None) -> Iterator[memoryview]:
    return (part for value in values if value for part in value.parts)
