"""The start of every connection: both ends prove that they know the secret, without sending it.

    listener: MAGIC, 16 random bytes
    caller:   MAGIC, 16 random bytes, HMAC-SHA256(secret, "caller" + the listener's bytes + the caller's)
    listener: byte 0 and the end; or byte 1, that HMAC with "listener", and 16 + 32 bytes padded with spaces:
              the service's name, and that of a Unix socket that offers shared memory

The caller proves first, so a stranger learns nothing to guess the secret from.
"""

import hmac
import secrets
import select
import time

from paceline.errors import PeerError
from paceline.wire.secret import VARIABLE
from paceline.wire.stream import READS, WRITES, Stream

MAGIC = b"PACELINE\x01"  # The last byte is the protocol's version.
SECONDS = 10.0


class Refused(PeerError):
    """The other end is there, but is not a peer. Trying again will not help."""


def challenge(stream: Stream, secret: bytes, service: str, door: str = "") -> None:
    """The listener's side. Raises `OSError` or `Refused`."""
    talk, own = _Talk(stream, SECONDS), secrets.token_bytes(16)
    talk.write(MAGIC + own)
    nonces = own + talk.read_greeting()
    if not hmac.compare_digest(talk.read(32), _proof(secret, b"caller", nonces)):
        talk.write(b"\x00")
        raise Refused("it does not know the secret")
    talk.write(b"\x01" + _proof(secret, b"listener", nonces) + f"{service:16}{door:32}".encode())


def respond(stream: Stream, secret: bytes, service: str, seconds: float) -> str:
    """The caller's side. Returns the name of the listener's Unix socket, or an empty one."""
    talk, own = _Talk(stream, seconds), secrets.token_bytes(16)
    nonces = talk.read_greeting() + own
    talk.write(MAGIC + own + _proof(secret, b"caller", nonces))
    if talk.read(1) != b"\x01" or not hmac.compare_digest(talk.read(32), _proof(secret, b"listener", nonces)):
        raise Refused(f"its secret is not ours. Give both the same {VARIABLE}")
    offered, door = (talk.read(nbytes).decode(errors="replace").strip() for nbytes in (16, 32))
    if offered != service:
        raise Refused(f"it is Paceline's {offered}, not its {service}")
    return door


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + nonces, "sha256")


class _Talk:
    """Blocking reads and writes, under one deadline."""

    def __init__(self, stream: Stream, seconds: float) -> None:
        self._stream, self._seconds, self._deadline = stream, seconds, time.monotonic() + seconds

    def read_greeting(self) -> bytes:
        for expected in MAGIC[:-1]:
            if self.read(1)[0] != expected:
                raise Refused("it does not speak Paceline's protocol")
        if (version := self.read(1)[0]) != MAGIC[-1]:
            raise Refused(
                f"it speaks version {version} of the protocol, not {MAGIC[-1]}. Upgrade the older end"
            )
        return self.read(16)

    def read(self, nbytes: int) -> bytes:
        left = whole = memoryview(bytearray(nbytes))
        while left := left[self._stream.read(left) :]:
            self._sleep(READS)
        return bytes(whole)

    def write(self, data: bytes) -> None:
        while data := data[self._stream.write([data]) :]:
            self._sleep(WRITES)

    def _sleep(self, wishes: int) -> None:
        poll = select.poll()
        poll.register(self._stream.fileno(), self._stream.want(wishes))
        if not poll.poll(1000 * max(self._deadline - time.monotonic(), 0)):
            raise TimeoutError(f"it did not answer within {self._seconds:g} s")
        self._stream.woken()
