"""The start of every connection: both ends prove that they know the secret, without sending it.

    server: MAGIC, a nonce
    client: MAGIC, a nonce, HMAC-SHA256(secret, "caller" + the server's nonce + the client's)
    server: byte 0, and it hangs up; or byte 1, that HMAC with "listener", and two fields padded with spaces:
            the service's name, and that of a Unix socket that offers shared memory

The client proves first, so a stranger learns nothing to guess the secret from.
"""

import hmac
import secrets
import select
import time

from paceline.errors import PeerError
from paceline.wire.secret import TOKEN_VARIABLE
from paceline.wire.stream import READABLE, WRITABLE, Stream

MAGIC = b"PACELINE\x01"  # The last byte is the protocol's version.
TIMEOUT_SECONDS = 10.0  # For the whole handshake.

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_SERVICE_BYTES = 16
_SOCKET_NAME_BYTES = 32
_REJECTED = b"\x00"
_ACCEPTED = b"\x01"
_CLIENT_ROLE = b"caller"
_SERVER_ROLE = b"listener"


class Refused(PeerError):
    """The other end is there, but has another secret, service or protocol. Trying again will not help."""


def challenge(stream: Stream, secret: bytes, service: str, shm_socket: str = "") -> None:
    """Run the server's side. `shm_socket` names the Unix socket at which it offers shared memory, if any.

    Raises:
        OSError: The client hung up, or took too long.
        Refused: The client has another secret or protocol.
    """
    client = _BlockingStream(stream, TIMEOUT_SECONDS)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    client.write(MAGIC + nonce)
    nonces = nonce + _read_nonce(client)
    if not hmac.compare_digest(client.read(_PROOF_BYTES), _proof(secret, _CLIENT_ROLE, nonces)):
        client.write(_REJECTED)
        raise Refused("it does not know the secret")
    names = service.ljust(_SERVICE_BYTES) + shm_socket.ljust(_SOCKET_NAME_BYTES)
    client.write(_ACCEPTED + _proof(secret, _SERVER_ROLE, nonces) + names.encode())


def respond(stream: Stream, secret: bytes, service: str, seconds: float) -> str:
    """Run the client's side, and return the name of the server's Unix socket, or an empty string.

    Raises:
        OSError: The server hung up, or took more than `seconds`.
        Refused: The server has another secret, service or protocol.
    """
    server = _BlockingStream(stream, seconds)
    nonce = secrets.token_bytes(_NONCE_BYTES)
    nonces = _read_nonce(server) + nonce
    server.write(MAGIC + nonce + _proof(secret, _CLIENT_ROLE, nonces))
    expected = _proof(secret, _SERVER_ROLE, nonces)
    if server.read(1) != _ACCEPTED or not hmac.compare_digest(server.read(_PROOF_BYTES), expected):
        raise Refused(f"its secret is not ours. Give both the same {TOKEN_VARIABLE}")
    offered = _read_name(server, _SERVICE_BYTES)
    shm_socket = _read_name(server, _SOCKET_NAME_BYTES)
    if offered != service:
        raise Refused(f"it is Paceline's {offered}, not its {service}")
    return shm_socket


class _BlockingStream:
    """Blocking reads and writes on a stream, all under one deadline."""

    def __init__(self, stream: Stream, seconds: float) -> None:
        self._stream = stream
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def read(self, nbytes: int) -> bytes:
        """Read exactly `nbytes`."""
        data = memoryview(bytearray(nbytes))
        filled = self._stream.read(data)
        while filled < nbytes:
            self._wait_until(READABLE)
            filled += self._stream.read(data[filled:])
        return bytes(data)

    def write(self, data: bytes) -> None:
        """Write all of `data`."""
        written = self._stream.write([data])
        while written < len(data):
            self._wait_until(WRITABLE)
            written += self._stream.write([data[written:]])

    def _wait_until(self, interest: int) -> None:
        poll = select.poll()
        poll.register(self._stream.fileno(), self._stream.set_interest(interest))
        if not poll.poll(1000 * max(self._deadline - time.monotonic(), 0)):
            raise TimeoutError(f"it did not answer within {self._seconds:g} s")
        self._stream.on_event()


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


def _read_nonce(peer: _BlockingStream) -> bytes:
    """Check the peer's MAGIC a byte at a time, so that a stray client is refused at once."""
    *name, version = MAGIC
    for expected in name:
        if ord(peer.read(1)) != expected:
            raise Refused("it does not speak Paceline's protocol")
    spoken = ord(peer.read(1))
    if spoken != version:
        raise Refused(f"it speaks version {spoken} of the protocol, not {version}. Upgrade the older end")
    return peer.read(_NONCE_BYTES)


def _read_name(peer: _BlockingStream, nbytes: int) -> str:
    return peer.read(nbytes).decode(errors="replace").strip()
