"""Accepts streams on one address, and passes on those whose callers know the secret."""

import contextlib
import ipaddress
import secrets
import socket
import threading
import time
from collections.abc import Callable

from paceline.shm import peers
from paceline.wire import handshake
from paceline.wire.address import Address, bind
from paceline.wire.secret import secret
from paceline.wire.stream import Stream, private
from paceline.wire.tcp import SocketStream
from paceline.wire.transports.grpc import calls
from paceline.wire.transports.shm import SharedStream

MAX_STRANGERS = 256  # Callers that have yet to prove anything. One more is hung up on.


class Listener:
    """`admit` gets each proved stream, on a thread of ours. `bound` is a socket that `bind` already made.

    A caller that moves on to shared memory leaves its first stream to end without a frame.
    """

    def __init__(
        self,
        address: Address,
        service: str,
        admit: Callable[[Stream], None],
        bound: socket.socket | None = None,
        key: bytes = b"",
    ) -> None:
        self._secret, self._service, self._admit = key or secret(), service, admit
        self._room = threading.BoundedSemaphore(MAX_STRANGERS)
        self._door = secrets.token_hex(16) if not address.scheme and peers.is_enabled() else ""
        self._is_open, self._sockets, self._grpc = True, [], None
        if address.scheme == "grpc":
            self._grpc = calls.Server(address, lambda: bound or bind(address), self._welcome)
            _, host, port = self._grpc.place
        else:
            self._sockets.append(private(bound or bind(address)))
            host, port = self._sockets[0].getsockname()[:2]
        is_everywhere = ipaddress.ip_address(host).is_unspecified
        self.address = Address(address.scheme, socket.getfqdn() if is_everywhere else address.host, port)
        if self._door:
            name = f"\0paceline-{self._door}"
            self._sockets.append(
                private(socket.create_server(name, family=socket.AF_UNIX, backlog=socket.SOMAXCONN))
            )
        for each in self._sockets:
            threading.Thread(target=self._accept, args=(each,), name="paceline-listener", daemon=True).start()

    def close(self) -> None:
        self._is_open = False
        if self._grpc:
            self._grpc.close()
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket) -> None:
        while self._is_open:
            try:
                stream = SocketStream(listener.accept()[0])
            except OSError:  # Closed, or out of descriptors for now.
                time.sleep(0.01)
                continue
            self._welcome(stream)

    def _welcome(self, stream: Stream) -> None:
        if self._room.acquire(blocking=False):
            threading.Thread(target=self._greet, args=(stream,), name="paceline-greeter", daemon=True).start()
        else:
            stream.close()

    def _greet(self, stream: Stream) -> None:
        try:
            handshake.challenge(stream, self._secret, self._service, self._door)
            if isinstance(stream, SocketStream) and stream.line.family == socket.AF_UNIX:
                stream = SharedStream.offer(stream.line)
        except (OSError, handshake.Refused):
            stream.close()
        else:
            self._admit(stream) if self._is_open else stream.close()
        finally:
            self._room.release()
