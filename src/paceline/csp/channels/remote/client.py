"""This process's connection to one channel server, which carries the calls on all of its channels.

Only the client's own thread touches the connection, so Ctrl-C never lands inside a frame.
"""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.leases import LeasePool
from paceline.csp.channels.core.refs import ChannelHandle
from paceline.csp.channels.core.waiter import Waiter
from paceline.csp.channels.local import LocalBackend
from paceline.csp.channels.messages import EncodedValue
from paceline.csp.channels.remote.protocol import (
    NO_REPLY,
    SERVICE,
    ChannelCommand,
    ChannelOp,
    ChannelReply,
    Leftover,
    ReplyStatus,
    SelectRequest,
    ServerExit,
    allocate_value,
    parts_of,
)
from paceline.errors import PeerError
from paceline.util.threads import start_daemon
from paceline.wire.address import Address
from paceline.wire.loop import Loop
from paceline.wire.rpc.client import PendingRequests, RpcClient
from paceline.wire.rpc.connector import Connector
from paceline.wire.transports.tcp import SILENT_SECONDS

logger = logging.getLogger(__name__)

running_clients: set["ChannelClient"] = set()


class ChannelMoved(Exception):
    """The server has left the channel to this process. The call had no effect, and can be made again."""


class ReplyFuture:
    """The reply to one request, which the client's thread sets and the calling thread waits for."""

    def __init__(self, client: "ChannelClient", waiter: Waiter) -> None:
        self.number = next(client.pending.numbers)
        self.client = client
        self.waiter = waiter
        self.reply: ChannelReply | None = None

    def set_reply(self, reply: ChannelReply, _value: EncodedValue | None = None) -> None:
        """Store the reply, and wake the caller."""
        self.reply = reply
        self.waiter.wake()

    def wait_for_reply(self, due: float, is_cancellable: bool = False) -> None:
        """Block until there is a reply. A server that is silent long after `due` is given up for lost."""
        while not (self.reply or (is_cancellable and self.waiter.is_cancelled)):
            seconds_left = max(due, self.client.transferring_at) + SILENT_SECONDS - time.monotonic()
            if seconds_left <= 0:
                self.client.loop.call_soon(self.client.give_up)
            self.waiter.sleep(max(seconds_left, 1))

    def checked_reply(self) -> ChannelReply:
        """The reply that has come. Raises `ChannelMoved` or `PeerError` if it says so."""
        assert self.reply
        if self.reply.status is ReplyStatus.MOVED:
            raise ChannelMoved
        if self.reply.status is ReplyStatus.FAILED:
            raise PeerError(self.reply.failure)
        return self.reply


class ChannelClient(RpcClient):
    """The connection to one `ChannelServer`, and the thread that serves it.

    Any thread may call `command`, `post`, `close` and `finish`. The rest runs on the client's thread, through
    `loop.call_soon`.

    Attributes:
        joined: The names of the channels that this process holds through it.
        transferring_at: When a large value was last seen under way, which excuses a late reply.
    """

    def __init__(self, address: str) -> None:
        super().__init__(Loop(), ChannelReply | Leftover | ServerExit)
        self.address = address
        self.pending: PendingRequests[ReplyFuture] = PendingRequests()
        self.joined: set[str] = set()
        self.transferring_at = 0.0
        self._leftovers: defaultdict[str, list[EncodedValue | None]] = defaultdict(list)
        self._is_leased = True
        self._is_running = True
        self._is_reading = False
        running_clients.add(self)
        self._thread = start_daemon(self._run, "channel-client")

    @property
    def is_open(self) -> bool:
        """Whether the connection is up, or still being made."""
        return self.failure is None

    def command(
        self, op: ChannelOp, handle: ChannelHandle | None = None, value: EncodedValue | None = None
    ) -> None:
        """Send a command, and wait until it is done. Raises `ChannelMoved` or `PeerError`."""
        future = ReplyFuture(self, Waiter())
        message = ChannelCommand(future.number, op, handle, value.header if value else None)
        self.loop.call_soon(partial(self.send_request, future, message, list(parts_of(value))))
        future.wait_for_reply(time.monotonic())
        future.checked_reply()

    def post(self, op: ChannelOp, handle: ChannelHandle) -> None:
        """Send a command without waiting."""
        self.loop.call_soon(partial(self._send_command, ChannelCommand(NO_REPLY, op, handle)))

    def close(self) -> None:
        """Have the thread end, once it has sent what was posted."""
        self._is_leased = False
        self.loop.call_soon(self._stop)

    def finish(self) -> None:
        """As the process exits cleanly: see to it that the server does not take that for a death."""
        if self._is_leased:
            with contextlib.suppress(ChannelMoved, PeerError):
                self.command(ChannelOp.CLEAN_EXIT)
        else:
            self._thread.join(SILENT_SECONDS)  # It may have yet to send LEAVE.

    def send_request(
        self, future: ReplyFuture, message: ChannelCommand | SelectRequest, parts: Sequence[memoryview]
    ) -> None:
        """Send a request whose reply goes to `future`."""
        if self.failure is not None:
            future.set_reply(_reply_for(self.failure))
            return
        assert self.connection
        self.pending[future.number] = future
        try:
            self.connection.send(message, parts)
        except ValueError as error:  # Its header is too long.
            self.pending.pop(future.number).set_reply(_reply_for(error))

    def cancel(self, future: ReplyFuture) -> None:
        """Ask the server to end a request. The reply tells whether that came too late."""
        if future.number in self.pending:
            self._send_command(ChannelCommand(future.number, ChannelOp.CANCEL))
        elif not future.reply:  # An interruption kept it from being sent.
            future.set_reply(ChannelReply(NO_REPLY, ReplyStatus.NOT_DONE))

    def give_up(self) -> None:
        """Treat a silent server as lost."""
        self.lost(TimeoutError(f"it did not answer for {SILENT_SECONDS:g} s"))

    def receive(
        self, message: ChannelReply | Leftover | ServerExit, lengths: list[int]
    ) -> Iterator[memoryview]:
        """Read one frame from the server, and act on it."""
        if isinstance(message, ServerExit):
            self._take_over_channels(message.closed)
            return
        value = allocate_value(message.header, lengths)
        self._is_reading = True
        yield from parts_of(value)
        self._is_reading = False
        if isinstance(message, Leftover):
            self._leftovers[message.name].append(value)
        elif future := self.pending.get(message.number):
            future.set_reply(message, value)  # If this raises, the future must still be there to fail.
            del self.pending[message.number]

    def lost(self, cause: BaseException) -> None:
        """Fail for good. Nothing is sent again, since a call must not happen twice."""
        self._fail_with(
            f"The connection to its server was lost ({cause}). A call under way may or may not count."
        )

    def fail_pending(self, error: BaseException) -> None:
        """Give every unanswered request the reply that stands for `error`."""
        for future in self.pending.pop_all():
            future.set_reply(_reply_for(error))

    def _run(self) -> None:
        try:
            self.connect(Connector(Address.parse(self.address), SERVICE))
        except Exception as error:  # The callers must hear of it, whatever it is.
            self._fail_with(f"Its server does not answer ({error}). All of its holders may have ended.")
        while self._is_running:
            if self.loop.run_once(None) and (
                self._is_reading or (self.connection and self.connection.outbox)
            ):
                self.transferring_at = time.monotonic()
        self.loop.close()
        running_clients.discard(self)

    def _stop(self) -> None:
        self._is_running = False

    def _send_command(self, command: ChannelCommand) -> None:
        if self.connection:
            self.connection.send(command)

    def _fail_with(self, reason: str) -> None:
        self.fail(PeerError(f"Cannot use the channel at {self.address}. {reason}"))

    def _take_over_channels(self, closed: list[str]) -> None:
        """The server has exited: each of its channels becomes a local one, which holds its leftovers."""
        logger.debug("The channel server at %s has exited, and left its channels here.", self.address)
        for name in list(self.joined):
            ref = refs.by_name.get(name)
            if ref is None:
                continue
            backend = LocalBackend(0)
            for value in reversed(self._leftovers.pop(name, [])):
                backend.put_back([value])
            if name in closed:
                backend.close()
            else:
                backend.notify_all()  # Turns off `wait_fast`, which would not notice the death.
            ref.remote_death = f"its server, the process at {self.address}, has ended"
            ref.backend = backend
        self.fail(ChannelMoved())


clients = LeasePool(ChannelClient)  # By address.


def _reply_for(error: BaseException) -> ChannelReply:
    """The reply to a request that the server will never answer."""
    status = ReplyStatus.MOVED if isinstance(error, ChannelMoved) else ReplyStatus.FAILED
    return ChannelReply(NO_REPLY, status, failure=str(error))
