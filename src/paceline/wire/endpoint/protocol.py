"""The messages between endpoints. A connection carries values one way, from the end that connected.

Each end starts with `EndpointHello` and ends with `Goodbye`. Flow control is by credit, for each key. A
`KeyedValue` costs its bytes plus `OVERHEAD`, and may be sent while its key has less than `WINDOW`
outstanding: so one value of any size passes, and the receiver never has to stop reading. The receiver returns
the cost as `Credit` once its user has taken the value.
"""

from collections.abc import Iterable

from msgspec import Struct

from paceline.wire.keys import Key

SERVICE = "endpoint"
WINDOW = 16 << 20
OVERHEAD = 16 << 10


class EndpointHello(Struct, array_like=True, tag=0):
    """Each end's first message: the address at which it listens, which names it in errors."""

    address: str


class KeyedValue(Struct, array_like=True, tag=1):
    """A value for a key. `header` and the frame's parts are those of `values.codec`."""

    key: Key
    header: bytes


class Credit(Struct, array_like=True, tag=2):
    """The keys and costs of values that the receiver's user has taken."""

    costs: list[tuple[Key, int]]


class Goodbye(Struct, array_like=True, tag=3):
    """Each end's last message. `failure` describes the error that is ending its process, if one is."""

    failure: str | None


def cost_of(header: bytes, lengths: Iterable[int]) -> int:
    """The credit that a value takes, given its header and the lengths of its parts."""
    return OVERHEAD + len(header) + sum(lengths)


def repay(outstanding: dict[Key, int], key: Key, cost: int) -> None:
    """Take `cost` off what is outstanding under `key`. A key with nothing outstanding leaves no entry."""
    left = outstanding.pop(key, 0) - cost
    if left > 0:
        outstanding[key] = left
