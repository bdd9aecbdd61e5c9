"""A launcher's side of a job across hosts: it finds the coordinator, or becomes it, and does as it says."""

import errno
import ipaddress
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator

from paceline.cluster.deadline import NOTICE_SECONDS
from paceline.errors import PacelineError, PeerError
from paceline.launcher.rendezvous import messages
from paceline.launcher.rendezvous.messages import (
    LOST_HOST,
    Attempt,
    Failure,
    History,
    Host,
    Outcome,
    Terms,
    Verdict,
)
from paceline.launcher.rendezvous.server import (
    LOOK_SECONDS,
    SERVICE,
    Coordinator,
    Deadlines,
    Join,
    Pool,
    Stop,
)
from paceline.wire.address import Address, bind
from paceline.wire.connection import Connection
from paceline.wire.dial import dial
from paceline.wire.handshake import Refused
from paceline.wire.loop import Loop
from paceline.wire.secret import VARIABLE, secret
from paceline.wire.tcp import is_silence

_News = Attempt | Pool | Stop | Verdict


class Member:
    """The `Rendezvous` of a job across hosts. Whichever call waits drives the connection."""

    def __init__(self, endpoint: Address, terms: Terms, host: Host, deadlines: Deadlines) -> None:
        self._secret = secret()
        self.terms, self._endpoint, self._host, self._deadlines = terms, endpoint, host, deadlines
        self._name, self._history, self._loop = secrets.token_hex(16), History(), Loop()
        self._news = deque[_News]()
        self._connection: Connection | None = None
        self._coordinator: Coordinator | None = None
        self._loss = ""

    def next_attempt(self) -> Attempt | Verdict:
        notice_at = time.monotonic() + NOTICE_SECONDS
        while not self._news:
            if not self._connection:
                self._join()
            self._loop.turn(LOOK_SECONDS)
            if time.monotonic() > notice_at:
                notice_at = float("inf")
                messages.tell(f"this host has waited {NOTICE_SECONDS:g} s for the job to start on it.")
        news = self._news.popleft()
        assert isinstance(news, Attempt | Verdict)
        if isinstance(news, Attempt):
            self._history = news.history
        return news

    def pool_servers(self, own: list[str]) -> list[str]:
        self._send(Pool(own))
        while self._connection and not self._news:
            self._loop.turn(LOOK_SECONDS)
        if self._news and isinstance(pool := self._news[0], Pool):
            self._news.popleft()
            return pool.servers
        return own

    def must_stop(self) -> bool:
        self._loop.turn(0)
        return bool(self._news) or not self._connection

    def conclude(self, outcome: Outcome, late_failure: Callable[[], Failure | None]) -> Verdict:
        self._send(outcome)
        while self._news or self._connection:
            if not self._news:
                self._loop.turn(LOOK_SECONDS)
            elif isinstance(news := self._news.popleft(), Verdict):
                return news
            if outcome.is_finished and (failure := late_failure()):
                self._send(outcome := Outcome(failure, is_finished=False))
        loss = Failure(LOST_HOST, f"the job's coordinator at {self._where()} {self._loss}.")
        return messages.judge(loss, self.terms, self._history)

    def close(self) -> None:
        self._loop.close()
        if self._coordinator:
            self._coordinator.close()

    def receive(self, message: _News, lengths: list[int]) -> Iterator[memoryview]:
        self._news.append(message)
        return iter(())

    def drained(self) -> None:
        pass

    def lost(self, cause: BaseException) -> None:
        self._connection = None
        self._loss = "went down or was cut off from this host" if is_silence(cause) else "ended"

    def _send(self, message: Join | Pool | Outcome) -> None:
        if self._connection:
            self._connection.send(message)

    def _where(self) -> Address:
        return self._endpoint._replace(scheme="")

    def _join(self) -> None:
        seconds = self._deadlines.join_timeout
        deadline, pause = time.monotonic() + seconds, 0.02
        while not self._connection:
            try:
                if not self._coordinator and (bound := _claim(self._endpoint)):
                    self._coordinator = Coordinator(bound, self.terms, self._deadlines)
                stream = dial(self._endpoint, SERVICE, key=self._secret)
                self._connection = Connection(stream, self._loop, self, _News)
            except Refused as refusal:
                advice = (
                    " A job's hosts prove to each other that they know one secret, and each makes its own "
                    f"unless {VARIABLE} is set or they share a home folder."
                )
                raise PeerError(f"{refusal}{advice if VARIABLE in str(refusal) else ''}") from None
            except OSError as error:
                if time.monotonic() > deadline:
                    raise PeerError(
                        f"No launcher answered at {self._where()} within {seconds:g} s "
                        f"({error.strerror or error}). One of the job's launchers must run on that host."
                    ) from None
                time.sleep(pause := min(1.5 * pause, 1))
        self._send(Join(self._name, self.terms, self._host, self._history))


def _claim(endpoint: Address) -> socket.socket | None:
    """A socket at the endpoint, if that is on this host and no other launcher has it."""
    host = str(socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)[0][4][0])
    if ipaddress.ip_address(host).is_loopback and endpoint.host not in (host, "localhost"):
        host = "0.0.0.0"  # The name is this host's, and only the others know which address it stands for.
    try:
        return bind(endpoint._replace(host=host))
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            return None
        raise PacelineError(f"Cannot listen on port {endpoint.port}: {error}.") from None
