"""`Listener`: accepts streams on one address, and passes on those whose clients know the secret."""

import contextlib
import ipaddress
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from functools import partial

from paceline.shm import fd_passing, peers
from paceline.util.threads import start_daemon
from paceline.wire import handshake
from paceline.wire.address import Address, bind
from paceline.wire.secret import secret
from paceline.wire.stream import Stream, close_on_fork
from paceline.wire.transports.grpc.calls import GrpcListener
from paceline.wire.transports.shm import ShmStream
from paceline.wire.transports.tcp import SocketStream

logger = logging.getLogger(__name__)

MAX_UNAUTHENTICATED = 256  # Clients in mid-handshake. One more is hung up on.


class Listener:
    """The listening sockets of one server, and the threads that accept and authenticate its clients.

    An address without a scheme also gets a Unix socket, whose name the handshake tells. A client that can
    reach it connects again there and is sent shared memory. Its first stream then ends without a frame.

    Args:
        address: Where to listen.
        service: The name that the handshake announces.
        admit: Gets each authenticated stream, on the thread that ran its handshake.
        bound: A socket that is bound to `address` already.
        key: The secret, in place of this user's.

    Attributes:
        address: Where clients reach it: with the real port, and the host's name in place of a wildcard.
    """

    def __init__(
        self,
        address: Address,
        service: str,
        admit: Callable[[Stream], None],
        bound: socket.socket | None = None,
        key: bytes = b"",
    ) -> None:
        self._secret = key or secret()
        self._service = service
        self._admit = admit
        self._handshake_slots = threading.BoundedSemaphore(MAX_UNAUTHENTICATED)
        self._shm_socket = secrets.token_hex(16) if not address.scheme and peers.is_enabled() else ""
        self._is_open = True
        self._sockets: list[socket.socket] = []
        self._grpc: GrpcListener | None = None

        if address.scheme == "grpc":
            self._grpc = GrpcListener(address, bound, self._start_handshake)
            _, host, port = self._grpc.address
        else:
            tcp_socket = close_on_fork(bound or bind(address))
            self._sockets.append(tcp_socket)
            host, port, *_ = tcp_socket.getsockname()
        is_wildcard = ipaddress.ip_address(host).is_unspecified
        self.address = Address(address.scheme, socket.getfqdn() if is_wildcard else address.host, port)
        if self._shm_socket:
            self._sockets.append(close_on_fork(fd_passing.listen(self._shm_socket, socket.SOCK_STREAM)))
        for sock in self._sockets:
            start_daemon(partial(self._accept_all, sock), "listener")

    def close(self) -> None:
        """Free the port. Streams that were admitted go on."""
        self._is_open = False
        if self._grpc:
            self._grpc.close()
        for sock in self._sockets:
            with sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake the thread in `accept`.

    def _accept_all(self, listening: socket.socket) -> None:
        while self._is_open:
            try:
                sock, _ = listening.accept()
                stream = SocketStream(sock)
            except OSError:  # Closed, or out of descriptors for now.
                time.sleep(0.01)
                continue
            self._start_handshake(stream)

    def _start_handshake(self, stream: Stream) -> None:
        if self._handshake_slots.acquire(blocking=False):
            start_daemon(partial(self._authenticate, stream), "handshake")
        else:
            stream.close()

    def _authenticate(self, stream: Stream) -> None:
        try:
            handshake.challenge(stream, self._secret, self._service, self._shm_socket)
            if isinstance(stream, SocketStream) and stream.socket.family == socket.AF_UNIX:
                stream = ShmStream.offer(stream.socket)
        except (OSError, handshake.Refused) as error:
            logger.debug("The %s server hung up on a client: %s.", self._service, error)
            stream.close()
        else:
            self._admit(stream)
        finally:
            self._handshake_slots.release()
