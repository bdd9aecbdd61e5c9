"""`Endpoint`: values sent and received by key, on one port."""

import atexit
import contextlib
import multiprocessing.util
import warnings
from typing import Any, Self

from paceline.cluster import exits
from paceline.errors import PacelineError, WaitTimeout
from paceline.wire.address import Address, parsed_address
from paceline.wire.driver import DrivenWork, Driver, check_timeout
from paceline.wire.endpoint.receiver import Inbox, Inlet, Receive
from paceline.wire.endpoint.sender import Outlet, Send
from paceline.wire.keyed import SERVICE, Goodbye, Hello, Key, checked_key
from paceline.wire.listener import Listener
from paceline.wire.loop import Loop
from paceline.wire.stream import Stream
from paceline.work import Work

LINGER_SECONDS = 10.0


class Endpoint:
    """Listens on `address`, by default on a free port. Any thread may use it.

    Keys are ints or strings. Order holds per sender and key. A key whose receiver lags blocks its senders,
    and no other key.
    """

    def __init__(self, address: str | None = None) -> None:
        where = Address.own() if address is None else Address.parse(address)
        self._loop, self._inbox = Loop(), Inbox()
        self._outlets: dict[Address, Outlet] = {}
        self._is_open = False
        self._flushed: Work | None = None
        with self._loop.lock, contextlib.ExitStack() as stack:
            stack.callback(self._loop.close)
            self._listener = Listener(where, SERVICE, self._admit)
            self.address = str(self._listener.address)
            self._hello, self._is_open = Hello(self.address), True
            stack.pop_all()
        self._driver = Driver(self._loop, "paceline-endpoint")
        atexit.register(self._close_at_exit)
        # A child of `multiprocessing` may end without running `atexit`.
        self._at_exit = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)

    def send(self, address: str, key: Key, value: Any, timeout: float | None = None) -> None:
        """Return once `value` is on its way, and may be changed.

        After a `TimeoutError` nothing was sent. After an interruption all of it is, or nothing.
        """
        check_timeout(timeout)
        where, send = parsed_address(address), Send(self._driver, checked_key(key), value, blocks=True)
        lock, is_sent = self._lock(), True
        try:
            self._post(lock, where, send)
            if not send.done:
                self._driver.wait(send, timeout)
        finally:
            if not send.done:
                with lock:
                    is_sent = send.done or (where in self._outlets and self._outlets[where].let_go(send))
        if not is_sent:
            raise WaitTimeout(
                f"{address} had no room for key {key!r} within {timeout:g} s. Nothing was sent."
            )
        if send.done:
            send.wait()

    def recv(self, key: Key, timeout: float | None = None) -> Any:
        """The next value sent to `key`. After a `TimeoutError` nothing was taken.

        Raises `PeerError`, once, when all peers are gone and one of them died.
        """
        check_timeout(timeout)
        lock, receive = self._lock(), Receive(self._driver, checked_key(key))
        try:
            self._expect(lock, receive)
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
            self._loop.kick()
            raise
        return receive.result()

    def isend(self, address: str, key: Key, value: Any) -> Work:
        """`send` in the background. The value's tensors and arrays are lent until the work completes."""
        send = Send(self._driver, checked_key(key), value, blocks=False)
        self._post(self._lock(), parsed_address(address), send)
        return send

    def irecv(self, key: Key) -> Work:
        """`recv` in the background. The work's `result()` waits, and gives the value."""
        receive = Receive(self._driver, checked_key(key))
        self._expect(self._lock(), receive)
        return receive

    def close(self) -> None:
        """Deliver what was sent, drop what was not received, and make waiting calls raise."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(error)

    def __reduce__(self) -> Any:
        raise TypeError("An Endpoint stays in its process. Pass its .address instead.")

    def __repr__(self) -> str:
        return f"Endpoint({self.address!r})"

    def _lock(self) -> Any:
        """The loop's lock, for a user's call."""
        self._loop.refuse_fork("Endpoint")  # The lock may have been held at the fork.
        self._driver.progress.refuse_nesting()
        return self._loop.lock

    def _refusal(self) -> PacelineError:
        return PacelineError(f"The endpoint at {self.address} is closed.")

    def _post(self, lock: Any, where: Address, send: Send) -> None:
        with lock:
            if not self._is_open:
                raise self._refusal()
            if not (outlet := self._outlets.get(where)):
                outlet = Outlet(where, self._hello, self._loop, self._greeted, self._ended)
                self._outlets[where] = outlet
            outlet.post(send)
        if not send.done:
            self._loop.kick()

    def _expect(self, lock: Any, receive: Receive) -> None:
        with lock:
            if not self._is_open:
                raise self._refusal()
            self._inbox.post(receive)

    def _admit(self, stream: Stream) -> None:
        with self._loop.lock:
            Inlet(stream, self._loop, self._inbox, self._hello) if self._is_open else stream.close()
        self._loop.kick()

    def _greeted(self, outlet: Outlet) -> None:
        self._inbox.peers.outlets.add(outlet)
        self._inbox.peers.greeted(outlet.peer)

    def _ended(self, outlet: Outlet, failure: str | None) -> None:
        del self._outlets[outlet.address]
        self._inbox.left(outlet, outlet.peer, failure)
        if self._flushed and not self._outlets:
            self._flushed.complete()

    def _close_at_exit(self) -> None:
        self._close(exits.uncaught())

    def _close(self, error: BaseException | None) -> None:
        """Peers are told of an `error` that ends the owner: they may be waiting for it."""
        if self._loop.is_forked():
            return
        is_clean = exits.is_clean(error)
        goodbye = Goodbye(None if is_clean else f"it ended with {error!a:.300}")
        with self._lock():
            if not self._is_open:
                return
            self._is_open, self._flushed = False, DrivenWork(self._driver)
            self._inbox.close(self._refusal())
            leaving = {outlet.connection for outlet in self._outlets.values()}
            for connection in set(self._loop.connections) - leaving:
                connection.send(goodbye)
                connection.close()
            for outlet in list(self._outlets.values()):
                outlet.leave(goodbye, self._refusal())
        self._loop.kick()
        try:
            self._flush(self._flushed)
        finally:
            with self._loop.lock:
                for outlet in list(self._outlets.values()):
                    outlet.end(f"{self.address} was closed first")
            self._at_exit.cancel()
            atexit.unregister(self._close_at_exit)
            self._listener.close()
            self._driver.stop()
            self._loop.close()

    def _flush(self, flushed: Work) -> None:
        """For as long as any peer makes progress."""
        before = None
        while True:
            with self._loop.lock:
                backlogs = {str(where): outlet.backlog() for where, outlet in self._outlets.items()}
            if backlogs == before:
                return warnings.warn(
                    f"{', '.join(backlogs)} took nothing from {self.address} for {LINGER_SECONDS:g} s while "
                    "it was closing. What was sent last may be lost.",
                    RuntimeWarning,
                    stacklevel=4,
                )
            if not backlogs or self._driver.wait(flushed, LINGER_SECONDS):
                return None
            before = backlogs
