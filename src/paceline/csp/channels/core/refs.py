"""This process's reference to a channel, and the handle with which another process gets one.

A handle is *issued* when a channel is pickled or sent, and *redeemed* when it arrives. In between it is
*pinned*: it keeps the channel alive in its issuer, even if nothing else there refers to the channel.
"""

import secrets
import sys
import time
import weakref
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import msgspec

from paceline.csp.channels.core import element_types
from paceline.csp.channels.core.backend import ChannelBackend, HostBackend, RecvSlot, SharesMemory
from paceline.csp.channels.core.element_types import ElementTypes
from paceline.csp.channels.core.leases import Lease, Resource
from paceline.csp.channels.core.states import RECEIVER
from paceline.csp.channels.messages import EncodedValue
from paceline.errors import PeerError

Value = TypeVar("Value")

MAX_CAPACITY = (1 << 63) - 1
_IN_FLIGHT_SECONDS = 30.0  # For this long, a pinned handle counts as a holder.
_MAX_STALE_HANDLES = 256  # How many older ones are kept, of those that are not inside a channel.
_NO_CONTAINER = id(None)


class ChannelHandle(msgspec.Struct, array_like=True, frozen=True):
    """A channel as it is pickled or sent.

    Attributes:
        name: Identifies the channel in every process.
        type_names: Those of its `ElementTypes`.
        address: Its server, for processes on other hosts.
        fd_servers: The servers that may have its shared memory, for processes on this host.
        serial: Identifies the pin that redeeming this handle removes. 0 if there is none.
    """

    name: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]
    capacity: Annotated[int, msgspec.Meta(ge=0, le=MAX_CAPACITY)]
    type_names: tuple[str, ...]
    address: str
    fd_servers: Annotated[tuple[int, ...], msgspec.Meta(max_length=64)]
    serial: int = 0


class Pin(NamedTuple):
    """A handle that has been issued, and not yet redeemed."""

    handle: ChannelHandle
    issued_at: float
    container: int  # The `id` of the shared channel's backend that the handle was sent on, or of None.


class RemoteHolder(Protocol):
    """A process on another host that holds a channel of this one: the server's `ClientSession`."""

    def send_leftover(self, name: str, value: EncodedValue) -> None:
        """Give it a value that was still in the channel `name` when this process exited."""


class ServesChannels(Resource, Protocol):
    """This process's `ChannelServer`."""

    address: str

    def hand_over(self) -> None:
        """As this process exits, leave its channels to their remote holders."""


class ChannelRef:
    """This process's one reference to a channel, which all its `Channel` objects for it share.

    Attributes:
        backend: It is replaced when the channel moves.
        pins: The handles that keep this reference alive, by serial.
        server: Serves the channel to other hosts, once it has been passed on.
        remote_holders: Those that use the server. The last to have received is first.
        remote_death: How a remote holder, or the channel's own server, ended badly.
    """

    __slots__ = (
        "__weakref__",
        "backend",
        "capacity",
        "name",
        "pins",
        "remote_death",
        "remote_holders",
        "server",
        "types",
    )

    def __init__(
        self, backend: ChannelBackend, capacity: int, types: ElementTypes, name: str | None = None
    ) -> None:
        self.backend = backend
        self.capacity = capacity
        self.types = types
        self.name = name or secrets.token_hex(16)
        self.pins: dict[int, Pin] = {}
        self.server: Lease[ServesChannels] | None = None
        self.remote_holders: list[RemoteHolder] = []
        self.remote_death: str | None = None
        by_name[self.name] = self

    @classmethod
    def from_handle(cls, handle: ChannelHandle, backend: ChannelBackend) -> "ChannelRef":
        """The reference to a channel that has arrived from another process."""
        return cls(backend, handle.capacity, element_types.from_names(handle.type_names), handle.name)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or not isinstance(backend := self.backend, SharesMemory):
            return
        contained = _pins_inside(id(backend))
        if contained and backend.check_holders(force=True).is_alone:  # Nobody can ever receive these.
            for ref, pin in contained:
                ref.unpin(pin.handle.serial)
        backend.release()

    @property
    def host_backend(self) -> HostBackend:
        """`backend`, for a caller that knows it to have no `address`."""
        return self.backend  # type: ignore[return-value]

    def handle(self, address: str, fd_servers: tuple[int, ...] = (), serial: int = 0) -> ChannelHandle:
        """A handle to this channel. It is not pinned."""
        return ChannelHandle(self.name, self.capacity, self.types.names, address, fd_servers, serial)

    def pin(self, handle: ChannelHandle, container: ChannelBackend | None = None) -> None:
        """Keep the channel until `handle` is redeemed, or is given up for lost.

        Args:
            container: The shared channel that the handle is sent on, if any.
        """
        self.pins[handle.serial] = Pin(handle, time.monotonic(), id(container))
        pinned[handle.serial] = self
        if len(pinned) > _MAX_STALE_HANDLES:
            _unpin_stale_handles()

    def unpin(self, serial: int) -> None:
        """Stop keeping the channel for one handle."""
        self.pins.pop(serial, None)
        pinned.pop(serial, None)

    def check_abandoned(self) -> None:
        """Raise `PeerError` if every other holder is gone, and one of them died."""
        is_alone, dead = self.host_backend.check_holders()
        death = self.remote_death or (dead and f"{dead} died, or ended with an exception")
        if is_alone and death and not self.remote_holders:
            since = time.monotonic() - _IN_FLIGHT_SECONDS
            if not any(pin.issued_at > since for pin in list(self.pins.values())):
                raise PeerError(f"Every other holder of this channel is gone: {death}.")


class SelectCase:
    """One thing that a `select` may do: a receive from a channel, or a send of `item` on it.

    `index` is its position among the select's arguments.
    """

    __slots__ = ("index", "item", "ref", "role")

    def __init__(self, ref: ChannelRef, role: int, item: Any = None, index: int = 0) -> None:
        self.ref = ref
        self.role = role
        self.item = item
        self.index = index

    def attempt(self, slot: RecvSlot) -> bool:
        """Do it if it can be done at once."""
        backend = self.ref.backend
        return backend.try_recv(slot) if self.role == RECEIVER else backend.try_send(self.item)


by_name: "weakref.WeakValueDictionary[str, ChannelRef]" = weakref.WeakValueDictionary()
pinned: dict[int, ChannelRef] = {}  # By serial, oldest first. These are the references that pins hold.
_next_sweep = 0.0


def live_values(mapping: "weakref.WeakValueDictionary[Any, Value]") -> list[Value]:
    """The values of a weak dictionary, safely while other threads change it."""
    return [value for reference in mapping.valuerefs() if (value := reference())]


def _pins_inside(container: int) -> list[tuple[ChannelRef, Pin]]:
    """The pins of the handles that were sent on one backend, oldest first."""
    return [
        (ref, pin)
        for serial, ref in pinned.copy().items()
        if (pin := ref.pins.get(serial)) and pin.container == container
    ]


def _unpin_stale_handles() -> None:
    """Bound the leak from pickles that were thrown away, and from messages whose receivers died."""
    global _next_sweep
    now = time.monotonic()
    if now < _next_sweep:
        return
    _next_sweep = now + _IN_FLIGHT_SECONDS / 10
    for ref, pin in _pins_inside(_NO_CONTAINER)[:-_MAX_STALE_HANDLES]:
        if now - pin.issued_at >= _IN_FLIGHT_SECONDS:
            ref.unpin(pin.handle.serial)
