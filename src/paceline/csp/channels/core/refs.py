"""This process's hold on a channel, and the tickets with which another process gets one."""

import secrets
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec

from paceline.csp.channels.core.element_types import Kinds
from paceline.csp.channels.core.states import RECEIVER
from paceline.csp.channels.messages import Hand
from paceline.errors import PeerError

Thing = TypeVar("Thing")

MAX_CAPACITY = (1 << 63) - 1
_TRAVEL_SECONDS = 30.0  # For so long, a ticket that is on its way counts as a holder.
_MAX_STRAYS = 256  # Older tickets that are kept although no channel carries them.


class Ticket(msgspec.Struct, array_like=True, frozen=True):
    """A channel on its way. `doors` may hand out its memory; from other hosts it is reached at `address`."""

    name: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    capacity: Annotated[int, msgspec.Meta(ge=0, le=MAX_CAPACITY)]
    kinds: tuple[str, ...]
    address: str
    doors: Annotated[tuple[int, ...], msgspec.Meta(max_length=64)]
    number: int = 0


class Hold:
    """`core` is a `LocalCore`, a `SharedCore` or a `RemoteCore`. `guests` hold it from other hosts."""

    __slots__ = ("__weakref__", "capacity", "core", "death", "guests", "home", "issued", "kinds", "name")

    def __init__(self, core: Any, capacity: int, kinds: Kinds, name: str | None = None) -> None:
        self.core, self.capacity, self.kinds, self.name = core, capacity, kinds, name or secrets.token_hex(16)
        self.guests: list[Any] = []
        self.issued: dict[int, tuple[Ticket, float]] = {}
        self.death: str | None = None
        self.home: Any = None
        known[self.name] = self

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(core := self.core, "retire"):
            carried = [(hold, n) for n, (hold, carrier) in list(pinned.items()) if carrier == id(core)]
            if carried and core.survey(at_once=True)[0]:  # Nobody can ever receive these.
                for hold, number in carried:
                    hold.unpin(number)
            core.retire()

    def pin(self, ticket: Ticket, carrier: object = None) -> None:
        """Keep the channel until `ticket` is redeemed, or is given up for lost."""
        self.issued[ticket.number] = ticket, time.monotonic()
        pinned[ticket.number] = self, id(carrier)
        if len(pinned) > _MAX_STRAYS:
            _give_up_strays()

    def unpin(self, number: int) -> None:
        self.issued.pop(number, None)
        pinned.pop(number, None)

    def ticket(self, address: str, doors: tuple[int, ...] = (), number: int = 0) -> Ticket:
        return Ticket(self.name, self.capacity, self.kinds.names, address, doors, number)

    def check_company(self) -> None:
        """Raises `PeerError` if every other holder is gone, and one of them died."""
        is_alone, dead = self.core.survey()
        death = self.death or (dead and f"{dead} died, or ended with an exception")
        if is_alone and death and not self.guests:
            since = time.monotonic() - _TRAVEL_SECONDS
            if not any(issued > since for _, issued in list(self.issued.values())):
                raise PeerError(f"Every other holder of this channel is gone: {death}.")


class Case:
    """One thing that a `select` may do. `item` is what it would send."""

    __slots__ = ("hold", "index", "item", "role")

    def __init__(self, hold: Hold, role: int, item: Any = None, index: int = 0) -> None:
        self.hold, self.role, self.item, self.index = hold, role, item, index

    def attempt(self, hand: Hand) -> bool:
        core = self.hold.core
        return core.take(hand) if self.role == RECEIVER else core.put(self.item)


known: "weakref.WeakValueDictionary[str, Hold]" = weakref.WeakValueDictionary()
pinned: dict[int, tuple[Hold, int]] = {}  # By ticket, with the identity of the core that carries it.
lock = threading.RLock()  # Around changes to where channels live. A fork waits for it.
_next_sweep = 0.0


def _give_up_strays() -> None:
    """Nothing tells that a pickle was thrown away, or that a message's receiver died before reading it."""
    global _next_sweep
    if (now := time.monotonic()) >= _next_sweep:
        _next_sweep = now + _TRAVEL_SECONDS / 10
        strays = [(hold, number) for number, (hold, carrier) in pinned.copy().items() if carrier == id(None)]
        for hold, number in strays[:-_MAX_STRAYS]:
            if now - hold.issued.get(number, (None, now))[1] >= _TRAVEL_SECONDS:
                hold.unpin(number)


def alive(things: "weakref.WeakValueDictionary[Any, Thing]") -> list[Thing]:
    """Its values, whatever other threads do to it."""
    return [thing for reference in things.valuerefs() if (thing := reference())]
