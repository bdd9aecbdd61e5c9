"""`call`. A process has one connection to each service, which all its threads share."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from paceline.csp.channels.messages import encode
from paceline.csp.services import protocol
from paceline.csp.services.protocol import (
    SERVICE,
    CallFailure,
    CallReply,
    CallRequest,
    CallResult,
    receive_value,
    remote_error,
)
from paceline.errors import PeerError, WaitTimeout
from paceline.wire.address import Address, parsed_address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.driver import DrivenWork, Driver, check_timeout
from paceline.wire.loop import Loop
from paceline.wire.rpc.client import PendingRequests, RpcClient
from paceline.wire.rpc.connector import Connector


def call(address: str, value: Any, timeout: float | None = None) -> Any:
    """Send a value to a service, and wait for its answer. A request is never sent twice.

    Args:
        address: The service's `address`.
        value: The argument for the service's function. You may change it once this returns or raises.
        timeout: The most seconds to wait, or None for no limit.

    Returns:
        What the service's function returned.

    Raises:
        RemoteError: The function raised, or returned what cannot be sent.
        PeerError: The service is gone or closing. The message says whether the function may have run.
        TimeoutError: No answer came in time, and a late one is dropped. The message says the same.
        TypeError: The value cannot be sent.
    """
    check_timeout(timeout)
    service = parsed_address(address)
    pool = _connection_pool()
    pool.driver.progress.refuse_nesting()
    pending = PendingCall(pool.driver, value)
    try:
        pool.submit(service, pending)
        pool.driver.wait(pending, timeout)
    finally:
        if not pending.done:
            pool.abandon(service, pending)
        if not pending.is_sent:
            for unpin in pending.unpins:  # Or the channels in the value would be kept for ever.
                unpin()
    if not pending.done:
        raise WaitTimeout(f"The service at {service} did not answer within {timeout:g} s. {pending.fate()}")
    pending.wait()  # It raises the call's error, if there is one.
    assert pending.make_result
    return pending.make_result()


class PendingCall(DrivenWork):
    """One call, from before it is sent until its reply has come."""

    def __init__(self, driver: Driver, value: Any) -> None:
        super().__init__(driver)
        encoded = encode(value)
        self.header = encoded.header
        self.parts = encoded.parts
        self.unpins = encoded.unpins
        self.nbytes = len(self.header) + sum(map(len, self.parts))
        self.is_sent = False
        self.make_result: Callable[[], Any] | None = None

    def fate(self) -> str:
        """The sentence of an error message that says whether the service may have run it."""
        return "It may have acted on the request." if self.is_sent else "The request was not sent."


class ConnectionPool:
    """This process's clients by address, and the loop that serves them all."""

    def __init__(self) -> None:
        self.loop = Loop()
        self.clients: dict[Address, ServiceClient] = {}
        self.driver = Driver(self.loop, "paceline-calls")

    def submit(self, address: Address, pending: PendingCall) -> None:
        """Send or queue a call, connecting first if need be."""
        with self.loop.lock:
            client = self.clients.get(address)
            if client is None or client.failure is not None:
                client = self.clients[address] = ServiceClient(address, self)
            client.submit(pending)
            if client.connection and client.connection.outbox:
                self.loop.wake()

    def abandon(self, address: Address, pending: PendingCall) -> None:
        """Stop borrowing the memory of a call that timed out or was interrupted."""
        with self.loop.lock:
            if not pending.done and address in self.clients:
                self.clients[address].abandon(pending)


class ServiceClient(RpcClient):
    """The connection to one service. One request at most is partly written; the others queue, uncopied."""

    def __init__(self, address: Address, pool: ConnectionPool) -> None:
        super().__init__(pool.loop, CallReply)
        self._address = address
        self._pool = pool
        self._queue: OrderedDict[PendingCall, None] = OrderedDict()
        self._unanswered: PendingRequests[PendingCall] = PendingRequests()
        self._unanswered_bytes = 0
        self.connect_in_background(Connector(address, SERVICE))

    def submit(self, pending: PendingCall) -> None:
        """Queue a call, and send what can be sent."""
        self._queue[pending] = None
        self.flush()

    def abandon(self, pending: PendingCall) -> None:
        """Drop a queued call, or copy the rest of one that is being written.

        A request that was sent counts toward the limits until it is answered.
        """
        self._queue.pop(pending, None)
        if pending.is_sent and self.connection:
            self.connection.keep()

    def send_next(self, connection: Connection) -> bool:
        """Send the oldest queued call, if the protocol's limits allow one more."""
        is_full = (
            len(self._unanswered) >= protocol.MAX_CALLS or self._unanswered_bytes >= protocol.WINDOW_BYTES
        )
        if is_full or not self._queue:
            return False
        pending = next(iter(self._queue))
        number = next(self._unanswered.numbers)
        self._unanswered[number] = pending
        pending.is_sent = True
        del self._queue[pending]
        self._unanswered_bytes += pending.nbytes
        connection.send(CallRequest(number, pending.header), pending.parts)
        pending.parts = []
        return bool(self._queue)

    def receive(self, message: CallReply, lengths: list[int]) -> Iterator[memoryview]:
        """Read one reply, and complete its call."""
        pending = self._unanswered[message.number]
        error: Exception | None = None
        if isinstance(message, CallResult):
            pending.make_result = yield from receive_value(message.header, lengths)
        elif lengths:
            raise BadFrame("it sent parts where none belong")
        elif isinstance(message, CallFailure):
            text = f"The service at {self._address} failed with {message.summary}\n\n{message.trace}"
            error = remote_error(message.kind, text)
        else:
            error = PeerError(f"The service at {self._address} is closing, and did not take the request.")
        self._unanswered_bytes -= pending.nbytes
        pending.complete(error)
        del self._unanswered[message.number]
        if self._queue:
            self.flush()

    def connect_failed(self, error: Exception) -> None:
        """Fail the queued calls, and say whether nothing answered or something refused."""
        if isinstance(error, OSError):
            self.fail(PeerError(f"No service answers at {self._address} ({error})."))
        else:
            self.fail(PeerError(str(error)))

    def lost(self, cause: BaseException) -> None:
        """Fail the calls under way. The next call connects anew."""
        self.fail(PeerError(f"Lost the service at {self._address} ({str(cause) or repr(cause)})."))

    def fail_pending(self, error: BaseException) -> None:
        """Leave the pool, and complete every call with a `PeerError`."""
        if self._pool.clients.get(self._address) is self:
            del self._pool.clients[self._address]
        for pending in {*self._unanswered.values(), *self._queue}:
            pending.complete(PeerError(f"{error} {pending.fate()}"))


_pools: dict[int, ConnectionPool] = {}  # By process: a forked child makes its own.


def _connection_pool() -> ConnectionPool:
    pool = _pools.get(os.getpid())
    if pool is None:
        made = ConnectionPool()
        pool = _pools.setdefault(os.getpid(), made)
        if pool is not made:  # Another thread was first.
            made.driver.stop()
            made.loop.close()
    return pool
