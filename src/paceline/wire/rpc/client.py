"""The connecting side of a protocol: `RpcClient`, `PendingRequests` and `PollingClient`."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from paceline.util.threads import start_daemon
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.loop import Loop
from paceline.wire.rpc.connector import Connector
from paceline.wire.stream import Bytes, Stream

logger = logging.getLogger(__name__)

Request = TypeVar("Request")


class RpcClient:
    """A client's end of the connection to one server.

    A subclass implements `receive` and `fail_pending`. If it queues requests, it implements `send_next` too
    and calls `flush` after each one: they then wait, uncopied, while there is no connection or it is busy.
    To survive the loss of a connection, it overrides `lost` and connects again.

    Call every method but `connect` under the loop's lock. The hooks run under it.

    Args:
        loop: The loop that serves the connection. The client's owner drives it and closes it.
        message_type: The msgspec type of what the server may send. Anything else ends the connection.

    Attributes:
        connection: The latest connection, open or not. None until the first is made.
        failure: The error that ended this client for good, if one has.
    """

    def __init__(self, loop: Loop, message_type: Any) -> None:
        self.loop = loop
        self.connection: Connection | None = None
        self.failure: BaseException | None = None
        self._message_type = message_type

    @property
    def is_connected(self) -> bool:
        """Whether there is an open connection."""
        return self.connection is not None and self.connection.is_open

    def connect(self, connector: Connector) -> None:
        """Block until connected. It raises what `Connector.open` does, and may then be called again."""
        self._attach(connector.open())

    def connect_in_background(self, connector: Connector) -> None:
        """Connect on a new thread, which calls `connected` or `connect_failed`.

        Raises:
            RuntimeError: No thread can start, as while Python 3.12 exits.
        """
        start_daemon(partial(self._connect_or_report, connector), "connect")

    def flush(self) -> None:
        """Send queued requests for as long as the connection takes each one whole.

        An exception in mid-send, such as Ctrl-C, ends the connection as if it had been lost: the record of
        what was sent may no longer agree with the stream.
        """
        connection = self.connection
        while connection and connection.is_open and not connection.outbox:
            try:
                if not self.send_next(connection):
                    return
            except BaseException as interruption:
                connection.abort(interruption)
                raise

    def fail(self, error: BaseException) -> None:
        """End this client for good: close its connection and call `fail_pending`. Later calls do nothing.

        A connection that is still being made is closed when it arrives.
        """
        if self.failure is not None:
            return
        self.failure = error
        try:
            if self.connection:
                self.connection.close()
        finally:  # Even after Ctrl-C, since no later call would end the requests.
            self.fail_pending(error)
            self.loop.wake()  # Its driver may be waiting for one of them.
        logger.debug("%s has ended: %r", type(self).__name__, error)

    # The hooks.

    def receive(self, message: Any, lengths: list[int]) -> Iterator[memoryview]:
        """Check the parts' lengths, yield memory for that many bytes, and then act on the message."""
        raise NotImplementedError

    def send_next(self, connection: Connection) -> bool:
        """Send one frame from the queue, if any may go now. Return whether another might follow it."""
        return False

    def fail_pending(self, error: BaseException) -> None:
        """Called once, by `fail`: end every request that is queued or unanswered."""

    def connected(self) -> None:
        """Called on each new connection, before anything queued is sent. The place for a greeting."""

    def connect_failed(self, error: Exception) -> None:
        """Called when `connect_in_background` gives up. By default the client fails."""
        self.fail(error)

    def drained(self) -> None:
        """Called when what the connection could not write at once has been written. By default, `flush`."""
        self.flush()

    def lost(self, cause: BaseException) -> None:
        """Called when the connection has ended, unless this side closed it. By default the client fails."""
        self.fail(cause)

    def _connect_or_report(self, connector: Connector) -> None:
        try:
            stream = connector.open()
        except Exception as error:  # Those who wait must hear of it, whatever it is.
            with self.loop.lock:
                self.connect_failed(error)
            self.loop.wake()
        else:
            self._attach(stream)

    def _attach(self, stream: Stream) -> None:
        with self.loop.lock:
            if self.failure is not None:
                stream.close()
                return
            self.connection = Connection(stream, self.loop, self, self._message_type)
            self.connected()
            self.flush()
        self.loop.wake()


class PendingRequests(dict[int, Request]):
    """The requests that have been sent and not answered, by number, oldest first.

    `pending[number]` finds an answer's request, and raises `BadFrame` if there is none. It is a dict so that
    per-message code pays for no Python call. A client takes a number from `numbers` for each request.

    Attributes:
        numbers: The numbers still to be given out. They start at 1, so that a protocol may reserve 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.numbers = itertools.count(1)

    def pop_all(self) -> list[Request]:
        """Remove all the requests and return them, oldest first."""
        requests = list(self.values())
        self.clear()
        return requests

    def __missing__(self, number: int) -> NoReturn:
        raise BadFrame(f"it answered request {number}, which is not open")


class PollingClient(RpcClient):
    """A client with a loop of its own, for one thread that waits for each message itself.

    The server's messages carry no data in parts. After a loss, the client may connect again.

    Attributes:
        inbox: The messages that have come and not been taken.
        loss: Why the last connection to end did so.
    """

    def __init__(self, message_type: Any) -> None:
        super().__init__(Loop(), message_type)
        self.inbox: deque[Any] = deque()
        self.loss: BaseException = ConnectionError("it was never connected")

    def send(self, message: Any, parts: Sequence[Bytes] = ()) -> None:
        """Send a message. Without a connection it is dropped."""
        with self.loop.lock:
            if self.connection:
                self.connection.send(message, parts)

    def poll(self, timeout: float) -> None:
        """Wait at most `timeout` seconds for something to happen, and put what has come in `inbox`."""
        self.loop.run_once(timeout)

    def recv(self, timeout: float) -> Any:
        """The next message. Raises `TimeoutError` after `timeout` seconds, or `loss` if none can come."""
        deadline = time.monotonic() + timeout
        while not self.inbox:
            if not self.is_connected:
                raise self.loss
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError(f"it did not answer within {timeout:g} s")
            self.poll(seconds_left)
        return self.inbox.popleft()

    def close(self) -> None:
        """Close the connection and the loop."""
        self.loop.close()

    def receive(self, message: Any, lengths: list[int]) -> Iterator[memoryview]:
        """Put the message in `inbox`."""
        if any(lengths):
            raise BadFrame("it sent data that was not asked for")
        self.inbox.append(message)
        return iter(())

    def lost(self, cause: BaseException) -> None:
        """Note the cause in `loss`."""
        self.loss = cause
