"""`Endpoint`: values sent and received by key, on one port."""

import warnings
from contextlib import AbstractContextManager
from typing import Any, NoReturn, Self

from paceline.cluster import exits
from paceline.errors import PacelineError, WaitTimeout
from paceline.util.lifecycle import ExitHook
from paceline.wire.address import Address, parsed_address
from paceline.wire.driver import DrivenWork, Driver, check_timeout
from paceline.wire.endpoint.protocol import SERVICE, EndpointHello, Goodbye
from paceline.wire.endpoint.receiver import Inbox, Receiver, RecvWork
from paceline.wire.endpoint.sender import Sender, SendWork
from paceline.wire.keys import Key, checked_key
from paceline.wire.rpc.server import RpcServer
from paceline.wire.stream import Stream
from paceline.work import Work

LINGER_SECONDS = 10.0  # How long `close` waits for a receiver that takes nothing.


class Endpoint:
    """Sends values to other processes and receives theirs, by key, on one port. Any thread may use it.

    Keys are ints or strings. Order holds per sender and key. A key whose receiver lags blocks its senders,
    and no other key. The endpoint is closed at the end of a `with` block, and when the process exits.

    Args:
        address: Where to listen: `HOST:PORT`, `tcp://HOST:PORT` or `grpc://HOST:PORT`. By default, a free
            port of loopback or, in a job that spans hosts, of this host's address in the job.

    Attributes:
        address: What other endpoints send to.

    Raises:
        OSError: The address is in use, or is not this host's.
        ValueError: It is not an address.
    """

    def __init__(self, address: str | None = None) -> None:
        where = Address.own() if address is None else Address.parse(address)
        self._inbox = Inbox()
        self._senders: dict[Address, Sender] = {}
        self._is_open = True
        self._flushed: Work | None = None  # While it closes: ends with the last sender.
        self._server = RpcServer(SERVICE, self._accept)
        self._loop = self._server.loop
        self._server.listen(where)
        self.address = str(self._server.address)
        self._driver = Driver(self._loop, "paceline-endpoint")
        self._exit_hook = ExitHook(self._close_at_exit)

    def send(self, address: str, key: Key, value: Any, timeout: float | None = None) -> None:
        """Send a value, and return once it is on its way and may be changed. That is no receipt.

        After an interruption such as Ctrl-C, all of the value is sent, or nothing.

        Args:
            address: The receiving endpoint's.
            key: What the receiver passes to `recv`.
            value: Tensors, arrays and plain Python values, nested in any way. Nothing is pickled.
            timeout: The seconds to wait for room under `key`. None waits for ever.

        Raises:
            TimeoutError: There was no room in time. Nothing was sent.
            PeerError: No endpoint answers at `address`, or the connection was lost.
            PacelineError: This endpoint is closed.
            TypeError: The key or the value is of a kind that cannot be sent.
        """
        check_timeout(timeout)
        where = parsed_address(address)
        send = SendWork(self._driver, checked_key(key), value, is_blocking=True)
        lock = self._checked_lock()
        is_sent = True
        try:
            self._post_send(lock, where, send)
            if not send.done:
                self._driver.wait(send, timeout)
        finally:
            if not send.done:
                with lock:
                    is_sent = send.done or (where in self._senders and self._senders[where].withdraw(send))
        if not is_sent:
            raise WaitTimeout(
                f"{address} had no room for key {key!r} within {timeout:g} s. Nothing was sent."
            )
        if send.done:
            send.wait()  # Raises its error, if it has one.

    def recv(self, key: Key, timeout: float | None = None) -> Any:
        """Wait for the next value sent to `key`, by any sender.

        Args:
            key: What the sender passed to `send`.
            timeout: The seconds to wait. None waits for ever.

        Returns:
            The value, which shares no memory with the sender's.

        Raises:
            TimeoutError: Nothing came in time. Nothing was taken.
            PeerError: All peers are gone, and one of them died. Each death is raised once.
            PacelineError: This endpoint is closed.
        """
        check_timeout(timeout)
        lock = self._checked_lock()
        receive = RecvWork(self._driver, checked_key(key))
        try:
            self._post_receive(lock, receive)
            if not receive.done and not self._driver.wait(receive, timeout):
                with lock:  # A value that came just too late is kept: put back, it could be overtaken.
                    if not receive.done:
                        self._inbox.withdraw(receive)
                        raise WaitTimeout(
                            f"Nothing came for key {key!r} at {self.address} within {timeout:g} s."
                        )
        except BaseException:
            with lock:
                self._inbox.withdraw(receive)
            self._loop.wake()
            raise
        return receive.result()

    def isend(self, address: str, key: Key, value: Any) -> Work:
        """Start a `send`, with the same arguments, and return at once.

        Returns:
            A `Work` that completes whether or not it is awaited, and whose `wait` raises the send's errors.
            The value's tensors and arrays must not change until then.
        """
        send = SendWork(self._driver, checked_key(key), value, is_blocking=False)
        self._post_send(self._checked_lock(), parsed_address(address), send)
        return send

    def irecv(self, key: Key) -> Work:
        """Start a `recv` of `key`, and return at once.

        Returns:
            A `Work` whose `result()` waits and gives the value. After a `wait` that timed out, it is still
            under way.
        """
        receive = RecvWork(self._driver, checked_key(key))
        self._post_receive(self._checked_lock(), receive)
        return receive

    def close(self) -> None:
        """Deliver what was sent, drop what was not received, and make waiting calls raise.

        If the receivers take nothing for ten seconds, it warns and fails the sends that are left.
        """
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Endpoint stays in its process. Pass its .address instead.")

    def __repr__(self) -> str:
        return f"Endpoint({self.address!r})"

    def _checked_lock(self) -> AbstractContextManager:
        """The loop's lock, unless a user's call could deadlock on it or corrupt what it guards."""
        self._loop.refuse_fork("Endpoint")  # The lock may have been held at the fork.
        self._driver.progress.refuse_nesting()
        return self._loop.lock

    def _closed_error(self) -> PacelineError:
        return PacelineError(f"The endpoint at {self.address} is closed.")

    def _post_send(self, lock: AbstractContextManager, where: Address, send: SendWork) -> None:
        with lock:
            if not self._is_open:
                raise self._closed_error()
            sender = self._senders.get(where)
            if not sender:
                sender = Sender(where, self._hello(), self._loop, self._sender_greeted, self._sender_ended)
                self._senders[where] = sender
            sender.post(send)
        if not send.done:
            self._loop.wake()

    def _post_receive(self, lock: AbstractContextManager, receive: RecvWork) -> None:
        with lock:
            if not self._is_open:
                raise self._closed_error()
            self._inbox.post(receive)

    def _hello(self) -> EndpointHello:
        return EndpointHello(str(self._server.address))

    def _accept(self, stream: Stream) -> None:
        if self._is_open:
            Receiver(stream, self._loop, self._inbox, self._hello())
        else:
            stream.close()

    def _sender_greeted(self, sender: Sender) -> None:
        self._inbox.peers.outbound.add(sender)
        self._inbox.peers.note_alive(sender.peer)

    def _sender_ended(self, sender: Sender, peer_failure: str | None) -> None:
        del self._senders[sender.address]
        self._inbox.disconnected(sender, sender.peer, peer_failure)
        if self._flushed and not self._senders:
            self._flushed.complete()

    def _close_at_exit(self) -> None:
        self._close(exits.uncaught())

    def _close(self, error: BaseException | None) -> None:
        """Close, and tell the peers of any `error` that is ending the owner: they may be waiting for it."""
        if self._loop.is_forked():
            return
        goodbye = Goodbye(None if exits.is_clean(error) else f"it ended with {error!a:.300}")
        with self._checked_lock():
            if not self._is_open:
                return
            self._is_open = False
            self._flushed = DrivenWork(self._driver)
            self._inbox.close(self._closed_error())
            self._say_goodbye(goodbye)
        self._loop.wake()
        try:
            self._flush(self._flushed)
        finally:
            with self._loop.lock:
                for sender in list(self._senders.values()):
                    sender.end(f"{self.address} was closed first")
            self._exit_hook.cancel()
            self._driver.stop()
            self._server.close()

    def _say_goodbye(self, goodbye: Goodbye) -> None:
        """Hang up on the inbound connections at once. The outbound ones deliver their values first."""
        outbound = {sender.connection for sender in self._senders.values()}
        for connection in set(self._loop.connections) - outbound:
            connection.send(goodbye)
            connection.close()
        for sender in list(self._senders.values()):
            sender.say_goodbye(goodbye, self._closed_error())

    def _flush(self, flushed: Work) -> None:
        """Wait for the senders to end, for as long as any of them makes progress."""
        previous = None
        while True:
            with self._loop.lock:
                backlogs = {str(where): sender.backlog() for where, sender in self._senders.items()}
            if backlogs == previous:
                warnings.warn(
                    f"{', '.join(backlogs)} took nothing from {self.address} for {LINGER_SECONDS:g} s while "
                    "it was closing. What was sent last may be lost.",
                    RuntimeWarning,
                    stacklevel=4,
                )
                return
            if not backlogs or self._driver.wait(flushed, LINGER_SECONDS):
                return
            previous = backlogs
