"""`Connector`: opens an authenticated stream to a server, on the best transport that its address allows."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from paceline.shm import fd_passing, peers
from paceline.util.retry import backoff
from paceline.wire import handshake
from paceline.wire.address import Address
from paceline.wire.secret import secret
from paceline.wire.stream import Stream
from paceline.wire.transports.grpc import calls as grpc_calls
from paceline.wire.transports.shm import ShmStream
from paceline.wire.transports.tcp import SocketStream

logger = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.005
_MAX_DELAY_SECONDS = 0.5


@dataclass(frozen=True)
class Connector:
    """Which server to connect to, and how long to keep trying.

    Attributes:
        address: The server's address. Without a scheme, shared memory is used if the two can share it.
        service: The protocol's name, which must be the server's.
        key: The secret to prove, in place of this user's.
        timeout: The seconds that each step of one attempt may take.
        retry_seconds: For how long failed attempts are repeated, with backoff. By default there is one.
        retry_refused: Whether to go on when nothing listens on the port, as while a server starts.
        before_attempt: Called before each attempt. An `OSError` from it counts as that attempt's failure.
    """

    address: Address
    service: str
    _: KW_ONLY
    key: bytes = field(default=b"", repr=False)
    timeout: float = handshake.TIMEOUT_SECONDS
    retry_seconds: float = 0.0
    retry_refused: bool = True
    before_attempt: Callable[[], object] | None = None

    def open(self) -> Stream:
        """Connect, and block until both ends have proved the secret.

        Raises:
            OSError: Nothing answered in time. It is the last attempt's error.
            Refused: What answered is not this service, or has another secret. That is never retried.
        """
        deadline = time.monotonic() + self.retry_seconds
        delays = backoff(_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS)
        while True:
            try:
                return self._attempt()
            except OSError as error:
                seconds_left = deadline - time.monotonic()
                is_final = isinstance(error, ConnectionRefusedError) and not self.retry_refused
                if is_final or seconds_left <= 0:
                    raise
                logger.debug("No %s server answers at %s yet (%s).", self.service, self.address, error)
            time.sleep(min(next(delays), seconds_left))

    def _attempt(self) -> Stream:
        if self.before_attempt:
            self.before_attempt()
        stream = self._connect(self.key or secret())
        logger.debug(
            "Connected to the %s server at %s over %s.", self.service, self.address, stream.transport
        )
        return stream

    def _connect(self, key: bytes) -> Stream:
        """Connect over the network, and move on to shared memory if the server offers it within reach."""
        with contextlib.ExitStack() as unless_kept:
            stream = self._open_network_stream()
            unless_kept.callback(stream.close)
            try:
                shm_socket = handshake.respond(stream, key, self.service, self.timeout)
            except handshake.Refused as refusal:
                raise handshake.Refused(f"Cannot talk to {self.address}: {refusal}.") from None
            may_share = shm_socket and not self.address.scheme and peers.is_enabled()
            if may_share and (shm_stream := self._open_shm_stream(shm_socket, key)):
                return shm_stream
            unless_kept.pop_all()
            return stream

    def _open_network_stream(self) -> Stream:
        if self.address.scheme == "grpc":
            return grpc_calls.connect(self.address, self.timeout)
        return SocketStream(socket.create_connection((self.address.host, self.address.port), self.timeout))

    def _open_shm_stream(self, shm_socket: str, key: bytes) -> Stream | None:
        """Sharing is proved, never guessed: only a process on the server's host can reach its Unix socket."""
        try:
            sock = fd_passing.connect(shm_socket, socket.SOCK_STREAM)
        except OSError:
            return None
        try:
            handshake.respond(SocketStream(sock), key, self.service, self.timeout)
            sock.settimeout(self.timeout)
            return ShmStream.accept(sock)
        except BaseException:
            sock.close()
            raise
