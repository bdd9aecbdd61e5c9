"""The interface between a channel and its backend: `LocalBackend`, `ShmBackend` or `RemoteBackend`."""

from typing import Any, NamedTuple, Protocol

from paceline.csp.channels.core.waiter import WaitQueues

# Where a receive puts its result: empty, or the item and the backend that it came from. The caller owns it,
# and it is filled in the same step that takes the item, so a call that Ctrl-C interrupts can put that back.
RecvSlot = list[Any]
ITEM = 0
SOURCE = 1


class BorrowSlot(list):
    """The `RecvSlot` of `Channel.borrow`, whose item may stay in the channel's memory."""


class HolderStatus(NamedTuple):
    """What a backend knows of the other processes that share its memory."""

    is_alone: bool
    dead: str | None  # One that died, as an error message names it.


class ChannelBackend(Protocol):
    """Where a channel's values are kept. No method waits for another call: `selection` does that.

    An *item* is a value as a backend holds it: the value itself, or an `EncodedValue`.
    """

    @property
    def address(self) -> str | None:
        """The address of the channel's server if the channel is on another host, and otherwise None."""

    def to_item(self, value: Any, move: bool, /) -> Any:
        """The item that sends `value`. With `move`, the sender gives up the value's memory."""

    def try_send(self, item: Any, /) -> bool:
        """Buffer an item if that can be done at once. Raises `ChannelClosed` if the channel is closed."""

    def try_recv(self, slot: RecvSlot, spins: bool = False, /) -> bool:
        """Fill `slot` with the next item, or with `CLOSED`, if that can be done at once.

        With `spins`, a backend may spin for a moment first.
        """

    def put_back(self, slot: RecvSlot, /) -> None:
        """Return the item in `slot` to the front of the buffer, even if that is full or closed."""

    def close(self) -> None:
        """Close the channel, and wake every call that is blocked on it."""


class HostBackend(ChannelBackend, WaitQueues, Protocol):
    """A backend on this host, which calls can wait on directly."""

    def notify_all(self) -> None:
        """Make every blocked call poll again."""

    def check_holders(self, force: bool = False) -> HolderStatus:
        """Clean up after the holders that have ended. Without `force`, a recent answer may be repeated."""


class SharesMemory:
    """The base of a backend whose memory may outlive this process's reference to the channel."""

    def check_holders(self, force: bool = False) -> HolderStatus:
        """As `HostBackend.check_holders`."""
        raise NotImplementedError

    def release(self) -> None:
        """Note that this process no longer holds the channel."""
        raise NotImplementedError
