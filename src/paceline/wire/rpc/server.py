"""The accepting side of a protocol: `RpcServer`, and an `RpcSession` for each client."""

import logging
import socket
from collections.abc import Callable, Iterator
from typing import Any

from paceline.wire.address import Address
from paceline.wire.connection import Connection
from paceline.wire.loop import Loop
from paceline.wire.rpc.listener import Listener
from paceline.wire.stream import Stream

logger = logging.getLogger(__name__)


class RpcServer:
    """Listens on one address, and admits the clients that know the secret to a loop.

    The server's owner drives that loop: on a thread of its own, through a `Driver`, or whenever it waits.

    Args:
        service: The protocol's name, of at most 16 characters. A client of another protocol is refused.
        accept: Makes the session for an authenticated stream. It runs under the loop's lock, on a thread of
            the server's, and never once the server has stopped accepting. If it raises `OSError`, the client
            is taken to have hung up already.
        loop: A loop to share, which its owner closes. By default the server has one of its own.

    Attributes:
        address: Where clients reach the server, once it listens.
        is_accepting: True from `listen` until `stop_accepting` or `close`.
    """

    address: Address

    def __init__(self, service: str, accept: Callable[[Stream], object], loop: Loop | None = None) -> None:
        self.loop = loop or Loop()
        self.is_accepting = False
        self._owns_loop = loop is None
        self._service = service
        self._accept = accept

    def listen(self, address: Address, bound: socket.socket | None = None, key: bytes = b"") -> None:
        """Start to admit clients. If that fails, the server is closed.

        Args:
            address: Where to listen. Its scheme chooses the transports, and port 0 takes any free port.
            bound: A socket that is bound to that address already.
            key: The secret that clients must prove, in place of this user's.
        """
        try:
            with self.loop.lock:  # The first client waits here until `address` is set.
                self._listener = Listener(address, self._service, self._admit, bound, key)
                self.address = self._listener.address
                self.is_accepting = True
        except BaseException:
            self.close()
            raise
        logger.debug("The %s server listens on %s.", self._service, self.address)

    def stop_accepting(self) -> None:
        """Free the port and wake the loop, from any thread. Sessions that exist go on."""
        if self.is_accepting:
            self.is_accepting = False
            self._listener.close()
            self.loop.wake()
            logger.debug("The %s server on %s has stopped listening.", self._service, self.address)

    def close(self) -> None:
        """Stop accepting. If the loop is the server's own, close it too: no thread may be driving it."""
        self.stop_accepting()
        if self._owns_loop:
            self.loop.close()

    def _admit(self, stream: Stream) -> None:
        with self.loop.lock:
            if not self.is_accepting:
                stream.close()
                return
            try:
                self._accept(stream)
            except OSError:
                stream.close()
        self.loop.wake()


class RpcSession:
    """A server's end of one connection. A subclass implements `receive`, and its methods run under the lock.

    Args:
        stream: What the server passed to `accept`.
        loop: The server's loop.
        message_type: The msgspec type of what the client may send. Anything else ends the connection.
        backpressure: Read no requests while answers wait to be written.
    """

    def __init__(self, stream: Stream, loop: Loop, message_type: Any, backpressure: bool = False) -> None:
        self.connection = Connection(stream, loop, self, message_type, backpressure)

    def receive(self, message: Any, lengths: list[int]) -> Iterator[memoryview]:
        """Check the parts' lengths, yield memory for that many bytes, and then act on the message."""
        raise NotImplementedError

    def drained(self) -> None:
        """Called when what the connection could not write at once has been written."""

    def lost(self, cause: BaseException) -> None:
        """Called when the connection has ended, unless this side closed it."""
