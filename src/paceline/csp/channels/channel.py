"""`Channel` and `select`, and how the codec and `pickle` carry a channel."""

import contextlib
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import msgspec

from paceline.csp.channels import fork, sharing
from paceline.csp.channels.core import element_types
from paceline.csp.channels.core.backend import ITEM, SOURCE, BorrowSlot, RecvSlot
from paceline.csp.channels.core.refs import MAX_CAPACITY, ChannelHandle, ChannelRef, SelectCase
from paceline.csp.channels.core.states import RECEIVER, SENDER
from paceline.csp.channels.core.waiter import Waiter
from paceline.csp.channels.local import LocalBackend
from paceline.csp.channels.messages import CLOSED, EncodedValue, decode, discard, encode_context
from paceline.csp.channels.selection import block_on, choose, rng
from paceline.csp.channels.shm.backend import ShmBackend
from paceline.errors import ChannelClosed, WaitTimeout
from paceline.values import codec
from paceline.wire.address import Address
from paceline.wire.driver import check_timeout


class Channel:
    """A first-in, first-out queue between any number of threads, processes and hosts, as in Go.

    To share it, pass it to `launch` or `multiprocessing`, or send it. Iterating over it receives until it is
    closed and drained.

    Args:
        capacity: How many values it buffers. With 0, a send waits for its receiver.
        type: What it accepts: a class, a tensor's dtype, or a tuple or union of these. By default, any value
            that can be sent.

    Raises:
        TypeError: `capacity` is not a whole number, or `type` is not something that a channel can carry.
        ValueError: `capacity` is negative, or past 63 bits.
    """

    __slots__ = ("__weakref__", "_ref")

    def __init__(self, capacity: int = 0, type: Any = None) -> None:
        if isinstance(capacity, bool) or not hasattr(capacity, "__index__"):
            raise TypeError(f"A channel's capacity is a whole number, not {capacity!r}.")
        capacity = operator.index(capacity)
        if not 0 <= capacity <= MAX_CAPACITY:
            raise ValueError(f"A channel's capacity must be 0 or more and fit in 63 bits, but is {capacity}.")
        self._ref = ChannelRef(LocalBackend(capacity), capacity, element_types.from_argument(type))

    @property
    def capacity(self) -> int:
        """How many values the channel buffers."""
        return self._ref.capacity

    def send(self, value: Any, timeout: float | None = None, move: bool = False) -> None:
        """Send a value, and wait until it is buffered or received.

        Args:
            value: What to send. You may change it once this returns.
            timeout: The most seconds to wait, or None for no limit. 0 does only what is possible now.
            move: Give up `value`, so that between threads it is not copied.

        Raises:
            TimeoutError: No room or receiver came in time. Nothing was sent.
            ChannelClosed: The channel is closed, or was closed during the wait. Nothing was sent.
            TypeError: The value cannot be sent, or is not of the channel's type.
            PeerError: Every other holder is gone and one of them died, or the channel's host was lost.
        """
        if timeout is not None:
            check_timeout(timeout)
        ref = self._ref
        if ref.types.names:
            ref.types.check(value)
        backend = ref.backend
        item = backend.to_item(value, move)
        try:
            if not (backend.try_send(item) or block_on(ref, SENDER, item, [], timeout)):
                raise WaitTimeout(f"No receiver or room came within {timeout:g} s. Nothing was sent.")
        except Exception:  # Not Ctrl-C, after which the value may have been delivered.
            discard(item)
            raise

    def recv(self, timeout: float | None = None, _slot: RecvSlot | None = None) -> Any:
        """Wait for the next value, and take it. After Ctrl-C nothing was taken.

        Args:
            timeout: The most seconds to wait, or None for no limit. 0 does only what is possible now.

        Returns:
            The value, which is yours to keep and change.

        Raises:
            TimeoutError: No value came in time. Nothing was taken.
            ChannelClosed: The channel is closed and drained.
            PeerError: Every other holder is gone and one of them died, or the channel's host was lost.
        """
        if timeout is not None:
            check_timeout(timeout)
        ref = self._ref
        slot = [] if _slot is None else _slot
        try:
            if not (ref.backend.try_recv(slot, timeout != 0) or block_on(ref, RECEIVER, None, slot, timeout)):
                raise WaitTimeout(f"No value came within {timeout:g} s.")
            item = slot[ITEM]
            if item is CLOSED:
                raise ChannelClosed("The channel is closed, and has no more values.")
            return codec.view(item.header, item.parts) if type(item) is EncodedValue else item  # `decode`.
        except BaseException as error:
            _put_back(slot, error)
            raise

    @contextlib.contextmanager
    def borrow(self, timeout: float | None = None) -> Iterator[Any]:
        """`recv` as a `with` block, with no copy out of shared memory. It raises what `recv` does.

        Args:
            timeout: As for `recv`.

        Yields:
            The value. Its tensors and arrays are good only inside the block.
        """
        slot = BorrowSlot()
        try:
            yield self.recv(timeout, slot)
        finally:
            if slot and type(slot[SOURCE]) is ShmBackend:
                slot[SOURCE].end_borrow(slot)

    def close(self) -> None:
        """Close the channel for all its holders. Closing it again does nothing.

        Senders, blocked ones too, raise `ChannelClosed`. Receivers do once the buffer is drained.

        Raises:
            PeerError: The channel's host was lost.
        """
        self._ref.backend.close()

    def receiving(self) -> SelectCase:
        """The case of a `select` that receives from this channel."""
        return SelectCase(self._ref, RECEIVER)

    def sending(self, value: Any) -> SelectCase:
        """The case of a `select` that sends on this channel.

        Args:
            value: What to send. It is read when `select` is called.

        Raises:
            TypeError: The value is not of the channel's type.
        """
        if self._ref.types.names:
            self._ref.types.check(value)
        return SelectCase(self._ref, SENDER, value)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except ChannelClosed:
            raise StopIteration from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Channel) and other._ref is self._ref

    def __hash__(self) -> int:
        return hash(self._ref)

    def __repr__(self) -> str:
        types = f", type={self._ref.types}" if self._ref.types.names else ""
        return f"Channel(capacity={self.capacity}{types})"

    def __reduce__(self) -> tuple:
        return _rebuild, (msgspec.to_builtins(sharing.issue(self._ref)),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self


def select(
    *cases: SelectCase | None, default: bool = False, timeout: float | None = None
) -> tuple[int, Any] | tuple[None, None]:
    """Do exactly one of several sends and receives, chosen at random among those that are ready.

    Args:
        cases: Each is `channel.receiving()`, `channel.sending(value)`, or None, which is never ready.
        default: Do not wait: if no case is ready, return `(None, None)`.
        timeout: The most seconds to wait, or None for no limit.

    Returns:
        The index of the case that was done, and its value: what was received, `CLOSED` for a closed and
        drained channel, or None for a send.

    Raises:
        TimeoutError: No case became ready in time. Nothing was sent or taken.
        ChannelClosed: The chosen case sends on a closed channel.
        TypeError: An argument is not a case, or a value cannot be sent.
        ValueError: The cases span two other hosts, or nothing could ever end the wait.
        PeerError: As for `Channel.recv`, on any of the channels.
    """
    if timeout is not None:
        check_timeout(timeout)
    prepared: list[SelectCase] = []  # Copies, since the caller may use its cases again.
    slot: RecvSlot = []
    chosen = None
    waiter = Waiter()
    try:
        for index, case in enumerate(cases):
            if type(case) is SelectCase:
                item = None if case.role == RECEIVER else case.ref.backend.to_item(case.item, False)
                prepared.append(SelectCase(case.ref, case.role, item, index))
            elif case is not None:
                raise TypeError(
                    f"A case is channel.receiving(), channel.sending(value) or None, but case {index} is a "
                    f"{type(case).__name__}."
                )
        if not (prepared or default or timeout is not None):
            raise ValueError("This select has no case, default or timeout, and would wait for ever.")
        _check_one_remote_host(prepared)
        rng.shuffle(prepared)
        chosen = choose(prepared, slot, 0 if default else timeout, waiter)
        if chosen:
            return chosen.index, decode(slot[ITEM]) if slot else None
        if default:
            return None, None
        raise WaitTimeout(f"No case of the select was ready within {timeout:g} s.")
    except BaseException as error:
        _put_back(slot, error)
        raise
    finally:
        waiter.close()
        for case in prepared:
            if case is not chosen and case.role == SENDER:
                discard(case.item)


def _check_one_remote_host(cases: list[SelectCase]) -> None:
    """One server makes the choice among all remote cases, so they must lie on its host."""
    addresses = {address for case in cases if (address := case.ref.backend.address)}
    if len(addresses) > 1:
        hosts = {Address.parse(address).host for address in addresses}
        if len(hosts) > 1:
            raise ValueError(f"A select spans one other host at most, not {' and '.join(sorted(hosts))}.")


def _put_back(slot: RecvSlot, error: BaseException) -> None:
    """Undo a receive that `error` interrupted. A value that cannot be decoded would only fail again."""
    if slot and slot[ITEM] is not CLOSED and not isinstance(error, codec.CodecError):
        slot[SOURCE].put_back(slot)


def _take_apart(channel: Channel) -> Any:
    """What the codec sends for a channel: a handle, or an index if the value stays in this process."""
    if encode_context.local_channels is not None:
        encode_context.local_channels.append(channel)
        return len(encode_context.local_channels) - 1
    handle = sharing.issue(channel._ref, encode_context.container)
    if encode_context.unpins is not None:
        encode_context.unpins.append(partial(sharing.redeem, handle))
    return msgspec.to_builtins(handle)


def _rebuild(contents: Any) -> Channel:
    """The inverse of `_take_apart`. Pickles refer to this function by name."""
    if encode_context.local_channels is not None:
        return encode_context.local_channels[contents]
    handle = msgspec.convert(contents, ChannelHandle)
    Address.parse(handle.address)  # It comes from a peer, so it is checked now.
    channel = object.__new__(Channel)
    channel._ref = sharing.redeem(handle)
    return channel


element_types.TYPES_BY_NAME["Channel"] = Channel
codec.register(Channel, "channel", _take_apart, _rebuild)
fork.install_hooks()
