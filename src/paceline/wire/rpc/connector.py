"""`Connector`: opens an authenticated stream to a server, on the best transport that its address allows."""

import logging
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from paceline.util.retry import backoff
from paceline.wire import handshake
from paceline.wire.address import Address
from paceline.wire.dial import dial
from paceline.wire.stream import Stream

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
    timeout: float = handshake.SECONDS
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
        stream = dial(self.address, self.service, self.timeout, self.key)
        logger.debug("Connected to the %s server at %s over %s.", self.service, self.address, stream.carrier)
        return stream
