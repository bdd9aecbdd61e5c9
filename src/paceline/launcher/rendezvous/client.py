"""`RendezvousClient`: a launcher's side of a job across hosts."""

import errno
import ipaddress
import logging
import math
import secrets
import socket
import time
from collections.abc import Callable

from paceline.cluster.deadline import NOTICE_SECONDS, print_notice
from paceline.errors import PacelineError, PeerError
from paceline.launcher.rendezvous.handler import decide_restart
from paceline.launcher.rendezvous.messages import (
    SERVICE,
    Attempt,
    AttemptResult,
    FailureKind,
    HostInfo,
    HostResult,
    JobFailure,
    JobSpec,
    JobState,
    JoinRequest,
    ServerAddresses,
    ServerMessage,
)
from paceline.launcher.rendezvous.server import POLL_SECONDS, RendezvousServer, RendezvousTimeouts
from paceline.wire.address import Address, bind
from paceline.wire.handshake import Refused
from paceline.wire.rpc.client import PollingClient
from paceline.wire.rpc.connector import Connector
from paceline.wire.secret import TOKEN_VARIABLE, secret
from paceline.wire.transports.tcp import is_silence

logger = logging.getLogger(__name__)


class RendezvousClient:
    """The `RendezvousHandler` of a job across hosts. It does as the `RendezvousServer` says.

    If the endpoint is on this host and free, this launcher runs that server too. The client has no thread:
    whichever call waits also reads the connection.

    Args:
        endpoint: Where the job's launchers meet.
        spec: The job's options.
        host: This host.
        timeouts: How long to wait for the server, and for other hosts.
    """

    def __init__(
        self, endpoint: Address, spec: JobSpec, host: HostInfo, timeouts: RendezvousTimeouts
    ) -> None:
        self.spec = spec
        self._endpoint = endpoint
        self._host = host
        self._timeouts = timeouts
        self._secret = secret()
        self._launcher_id = secrets.token_hex(16)
        self._state = JobState()
        self._client = PollingClient(ServerMessage)
        self._server: RendezvousServer | None = None

    def next_attempt(self) -> Attempt | AttemptResult:
        """Join the job if need be, and wait for an attempt that includes this host, or for the job's end.

        Raises:
            PeerError: No server answered within `join_timeout`, or one refused this launcher's secret.
        """
        notice_at = time.monotonic() + NOTICE_SECONDS
        while not self._client.inbox:
            if not self._client.is_connected:
                self._join()
            self._client.poll(POLL_SECONDS)
            if time.monotonic() > notice_at:
                notice_at = math.inf
                print_notice(f"this host has waited {NOTICE_SECONDS:g} s for the job to start on it.")
        message = self._client.inbox.popleft()
        assert isinstance(message, Attempt | AttemptResult)
        if isinstance(message, Attempt):
            self._state = message.state
        return message

    def gather_servers(self, own: list[str]) -> list[str]:
        """Given the addresses of this host's servers, those of all hosts; or `own`, if it must stop."""
        inbox = self._client.inbox
        self._client.send(ServerAddresses(own))
        while self._client.is_connected and not inbox:
            self._client.poll(POLL_SECONDS)
        if inbox and isinstance(inbox[0], ServerAddresses):
            return inbox.popleft().addresses
        return own

    def must_stop(self) -> bool:
        """Whether the server has gone or has spoken. While workers run, all that it says ends the attempt."""
        self._client.poll(0)
        return bool(self._client.inbox) or not self._client.is_connected

    def finish_attempt(
        self, result: HostResult, late_failure: Callable[[], JobFailure | None]
    ) -> AttemptResult:
        """Report this host's result, and wait for the job's. Losing the server counts as a failure."""
        inbox = self._client.inbox
        self._client.send(result)
        while inbox or self._client.is_connected:
            if inbox:
                message = inbox.popleft()
                if isinstance(message, AttemptResult):
                    return message
            else:
                self._client.poll(POLL_SECONDS)
            if result.is_finished and (failure := late_failure()):
                result = HostResult(failure, is_finished=False)
                self._client.send(result)
        how = "went down or was cut off from this host" if is_silence(self._client.loss) else "ended"
        loss = JobFailure(FailureKind.LOST_HOST, f"the job's coordinator at {self._shown_endpoint} {how}.")
        return decide_restart(loss, self.spec, self._state)

    def close(self) -> None:
        """Leave the job, and stop the server if this launcher runs it."""
        self._client.close()
        if self._server:
            self._server.close()

    @property
    def _shown_endpoint(self) -> Address:
        return self._endpoint._replace(scheme="")

    def _join(self) -> None:
        timeout = self._timeouts.join_timeout
        logger.info("Joining the job at %s.", self._shown_endpoint)
        connector = Connector(
            self._endpoint,
            SERVICE,
            key=self._secret,
            retry_seconds=timeout,
            before_attempt=self._serve_if_endpoint_is_free,
        )
        try:
            self._client.connect(connector)
        except Refused as refusal:
            message = str(refusal)
            if TOKEN_VARIABLE in message:
                message += (
                    " A job's hosts prove to each other that they know one secret, and each makes its own "
                    f"unless {TOKEN_VARIABLE} is set or they share a home folder."
                )
            raise PeerError(message) from None
        except OSError as error:
            raise PeerError(
                f"No launcher answered at {self._shown_endpoint} within {timeout:g} s "
                f"({error.strerror or error}). One of the job's launchers must run on that host."
            ) from None
        self._client.send(JoinRequest(self._launcher_id, self.spec, self._host, self._state))

    def _serve_if_endpoint_is_free(self) -> None:
        if self._server is None and (listener := _try_to_bind(self._endpoint)):
            logger.info("This launcher runs the job's rendezvous server.")
            self._server = RendezvousServer(listener, self.spec, self._timeouts)


def _try_to_bind(endpoint: Address) -> socket.socket | None:
    """A socket that listens at the endpoint, if that is on this host and no other launcher has it."""
    *_, socket_address = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)[0]
    host = str(socket_address[0])
    if ipaddress.ip_address(host).is_loopback and endpoint.host not in (host, "localhost"):
        host = "0.0.0.0"  # The name is this host's, and only the others know which address it stands for.
    try:
        return bind(endpoint._replace(host=host))
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            return None
        raise PacelineError(f"Cannot listen on port {endpoint.port}: {error}.") from None
