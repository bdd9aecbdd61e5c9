"""`Channel` and `select`."""

import contextlib
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import msgspec

from paceline.csp.channels import sharing
from paceline.csp.channels.core import element_types
from paceline.csp.channels.core.refs import MAX_CAPACITY, Case, Hold, Ticket
from paceline.csp.channels.core.states import RECEIVER, SENDER
from paceline.csp.channels.core.waiter import Waiter
from paceline.csp.channels.local import LocalCore
from paceline.csp.channels.messages import CLOSED, Hand, Loan, Packed, journey, unpack
from paceline.csp.channels.selection import choose, dice, wait_for
from paceline.csp.channels.server import redeem
from paceline.csp.channels.shm.backend import SharedCore
from paceline.errors import ChannelClosed, WaitTimeout
from paceline.values import codec
from paceline.wire.address import Address
from paceline.wire.driver import check_timeout


class Channel:
    """A first-in, first-out line between any number of threads, processes and hosts, as in Go.

    It buffers `capacity` values; with 0, a send waits for its receiver. With a `type`, it refuses other
    values. To share it, pass it to `launch` or `multiprocessing`, or send it.
    """

    __slots__ = ("__weakref__", "_hold")

    def __init__(self, capacity: int = 0, type: Any = None) -> None:
        if isinstance(capacity, bool) or not hasattr(capacity, "__index__"):
            raise TypeError(f"A channel's capacity is a whole number, not {capacity!r}.")
        if not 0 <= (capacity := operator.index(capacity)) <= MAX_CAPACITY:
            raise ValueError(f"A channel's capacity must be 0 or more and fit in 63 bits, but is {capacity}.")
        self._hold = Hold(LocalCore(capacity), capacity, element_types.kinds_of(type))

    @property
    def capacity(self) -> int:
        return self._hold.capacity

    def send(self, value: Any, timeout: float | None = None, move: bool = False) -> None:
        """Wait until `value` is buffered or received. You may then change it, unless you `move` it.

        After `TimeoutError` or `ChannelClosed` nothing was delivered.
        """
        if timeout is not None:
            check_timeout(timeout)
        hold = self._hold
        if hold.kinds.names:
            hold.kinds.check(value)
        core = hold.core
        item = core.wrap(value, move)
        try:
            if not (core.put(item) or wait_for(hold, SENDER, item, [], timeout)):
                raise WaitTimeout(f"No receiver or room came within {timeout:g} s. Nothing was sent.")
        except Exception:
            _void(item)
            raise

    def recv(self, timeout: float | None = None, _loan: Hand | None = None) -> Any:
        """The next value, which is yours. Raises `ChannelClosed` once the channel is closed and drained.

        After a `TimeoutError` or an interruption nothing was taken.
        """
        if timeout is not None:
            check_timeout(timeout)
        hold, hand = self._hold, [] if _loan is None else _loan
        try:
            if not (hold.core.take(hand, timeout != 0) or wait_for(hold, RECEIVER, None, hand, timeout)):
                raise WaitTimeout(f"No value came within {timeout:g} s.")
            item = hand[0]
            if item is CLOSED:
                raise ChannelClosed("The channel is closed, and has no more values.")
            return codec.view(item.header, item.parts) if type(item) is Packed else item
        except BaseException as error:
            _put_back(hand, error)
            raise

    @contextlib.contextmanager
    def borrow(self, timeout: float | None = None) -> Iterator[Any]:
        """`recv` with no copy out of shared memory. The value's tensors are good only inside the block."""
        loan = Loan()
        try:
            yield self.recv(timeout, loan)
        finally:
            if loan and type(loan[1]) is SharedCore:
                loan[1].end_loan(loan)

    def close(self) -> None:
        """Wake everyone: senders raise `ChannelClosed`, and receivers do once the buffer is drained."""
        self._hold.core.close()

    def receiving(self) -> Case:
        """The case of a `select` that receives from this channel."""
        return Case(self._hold, RECEIVER)

    def sending(self, value: Any) -> Case:
        """The case of a `select` that sends `value` on this channel."""
        if self._hold.kinds.names:
            self._hold.kinds.check(value)
        return Case(self._hold, SENDER, value)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return self.recv()
        except ChannelClosed:
            raise StopIteration from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Channel) and other._hold is self._hold

    def __hash__(self) -> int:
        return hash(self._hold)

    def __repr__(self) -> str:
        carried = f", type={self._hold.kinds}" if self._hold.kinds.names else ""
        return f"Channel(capacity={self.capacity}{carried})"

    def __reduce__(self) -> tuple:
        return _rebuild, (msgspec.to_builtins(sharing.issue(self._hold)),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self


def select(
    *cases: Case | None, default: bool = False, timeout: float | None = None
) -> tuple[int, Any] | tuple[None, None]:
    """Do exactly one of `cases`, chosen at random among those that are ready. Returns its index and value.

    The value is None for a send, and `CLOSED` for a closed, drained channel. A case of None is never ready.
    With `default`, nothing ready gives `(None, None)` at once. After a `TimeoutError` nothing happened.
    """
    if timeout is not None:
        check_timeout(timeout)
    own: list[Case] = []
    hand: Hand = []
    chosen, waiter = None, Waiter()
    try:
        for index, case in enumerate(cases):
            if type(case) is Case:
                item = None if case.role == RECEIVER else case.hold.core.wrap(case.item, False)
                own.append(Case(case.hold, case.role, item, index))
            elif case is not None:
                raise TypeError(
                    f"A case is channel.receiving(), channel.sending(value) or None, but case {index} is a "
                    f"{type(case).__name__}."
                )
        if not (own or default or timeout is not None):
            raise ValueError("This select has no case, default or timeout, and would wait for ever.")
        _check_reach(own)
        dice.shuffle(own)
        if chosen := choose(own, hand, 0 if default else timeout, waiter):
            return chosen.index, unpack(hand[0]) if hand else None
        if default:
            return None, None
        raise WaitTimeout(f"No case of the select was ready within {timeout:g} s.")
    except BaseException as error:
        _put_back(hand, error)
        raise
    finally:
        waiter.close()
        for case in own:
            if case is not chosen and case.role == SENDER:
                _void(case.item)


def _check_reach(cases: list[Case]) -> None:
    addresses = {case.hold.core.address for case in cases} - {None}
    if len(addresses) > 1 and len(hosts := {Address.parse(address).host for address in addresses}) > 1:
        raise ValueError(f"A select spans one other host at most, not {' and '.join(sorted(hosts))}.")


def _put_back(hand: Hand, error: BaseException) -> None:
    if hand and hand[0] is not CLOSED and not isinstance(error, codec.CodecError):
        hand[1].put_back(hand)


def _void(item: Any) -> None:
    """Let go of the channels in a value that was not sent."""
    if type(item) is Packed:
        for void in item.tickets:
            void()


def _take_apart(channel: Channel) -> Any:
    if journey.staying is not None:
        journey.staying.append(channel)
        return len(journey.staying) - 1
    ticket = sharing.issue(channel._hold, journey.carrier)
    if journey.tickets is not None:
        journey.tickets.append(partial(redeem, ticket))
    return msgspec.to_builtins(ticket)


def _rebuild(contents: Any) -> Channel:
    if journey.staying is not None:
        return journey.staying[contents]
    ticket, channel = msgspec.convert(contents, Ticket), object.__new__(Channel)
    Address.parse(ticket.address)
    channel._hold = redeem(ticket)
    return channel


element_types.NAMED["Channel"] = Channel
codec.register(Channel, "channel", _take_apart, _rebuild)
