"""What endpoints say to each other. A connection carries values one way, from the end that dialled.

Each end starts with `Hello` and ends with `Goodbye`. A `Value` costs its bytes plus `OVERHEAD`, and may be
sent while its key has less than `WINDOW` outstanding: so one value of any size passes, and the receiver
never has to stop reading. The receiver returns the cost as `Credit` once its user has taken the value.
"""

import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

Key = int | str
SERVICE = "endpoint"
WINDOW = 16 << 20
OVERHEAD = 16 << 10
MAX_KEY_BYTES = 4096


class Hello(Struct, array_like=True, tag=0):
    address: str


class Value(Struct, array_like=True, tag=1):
    """The frame's parts are the codec's."""

    key: Key
    header: bytes


class Credit(Struct, array_like=True, tag=2):
    costs: list[tuple[Key, int]]


class Goodbye(Struct, array_like=True, tag=3):
    """`failure` names the error that is ending the endpoint's owner."""

    failure: str | None


def cost_of(header: bytes, lengths: Iterable[int]) -> int:
    return OVERHEAD + len(header) + sum(lengths)


def repay(outstanding: dict[Key, int], key: Key, cost: int) -> None:
    """A key with nothing outstanding leaves no state."""
    if (left := outstanding.pop(key, 0) - cost) > 0:
        outstanding[key] = left


class Peers:
    """Who could still send to an endpoint, and who died. A peer is known by the address in its `Hello`."""

    def __init__(self) -> None:
        self.inlets: set[object] = set()
        self.outlets: set[object] = set()
        self._dead: dict[str, str] = {}
        self._reported: deque[str] = deque(maxlen=1024)  # A peer has up to two connections to lose.
        self._lost_a_sender = False

    def greeted(self, address: str) -> None:
        self._dead.pop(address, None)
        if address in self._reported:
            self._reported.remove(address)

    def left(self, link: object, address: str, failure: str | None) -> None:
        if failure and address not in self._reported and (link in self.inlets or link in self.outlets):
            self._dead.setdefault(address, failure)
            self._lost_a_sender |= link in self.inlets
        self.inlets.discard(link)
        self.outlets.discard(link)

    def obituary(self) -> str | None:
        """Once: who died, if that leaves no peer to hear from."""
        if not self._dead or self.inlets or (self.outlets and not self._lost_a_sender):
            return None
        dead, self._dead, self._lost_a_sender = self._dead, {}, False
        self._reported.extend(dead)
        return "; ".join(f"{address} was lost ({failure})" for address, failure in list(dead.items())[-8:])


def checked_key(key: Any) -> Key:
    if isinstance(key, str):
        if (length := len(encoded := key.encode())) > MAX_KEY_BYTES:
            raise ValueError(f"A key has at most {MAX_KEY_BYTES} bytes, not {length}.")
        return encoded.decode()  # Of no subclass.
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise TypeError(f"A key is an int or a string, not {type(key).__name__}.")
    if not -(1 << 63) <= (number := operator.index(key)) < 1 << 63:
        raise ValueError(f"An int key must fit in 64 bits, and {number} does not.")
    return number
