"""`RendezvousServer`: decides when each attempt of a job starts and stops, and on which hosts."""

import ipaddress
import logging
import math
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from msgspec import structs

from paceline.cluster.address import LOOPBACK
from paceline.cluster.tcp_store import open_store
from paceline.errors import name_ranks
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
    LauncherMessage,
    ServerAddresses,
    StopRequest,
)
from paceline.util.threads import start_daemon
from paceline.wire.address import Address
from paceline.wire.loop import Loop
from paceline.wire.rpc.server import RpcServer, RpcSession
from paceline.wire.stream import Stream
from paceline.wire.transports.tcp import SocketStream, is_silence

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
_STOP_SECONDS = 45  # For a launcher to stop its workers. It gives them 30 at most.
_LINGER_SECONDS = 5  # For the last messages to leave, when the server closes.


class RendezvousTimeouts(NamedTuple):
    """The seconds to wait for the minimum number of hosts; and then, before the first attempt, for more."""

    join_timeout: float = 600
    last_call_timeout: float = 30


class _LauncherSession(RpcSession):
    """One launcher's connection, and what it has said about the current attempt.

    Attributes:
        request: Its request to join, once that has come.
        attempt: The attempt that it takes part in. None while it waits.
        servers: The addresses of its servers in that attempt, once it has sent them.
        result: How that attempt ended on its host.
        failed_at: When the result's failure happened, by this host's clock.
    """

    request: JoinRequest

    def __init__(self, stream: SocketStream, loop: Loop) -> None:
        self.local_address: str = stream.socket.getsockname()[0]
        self.peer_address: str = stream.socket.getpeername()[0]
        self.has_request = False
        self.attempt: Attempt | None = None
        self.servers: list[str] | None = None
        self.result: HostResult | None = None
        self.failed_at = math.inf
        super().__init__(stream, loop, LauncherMessage)

    @property
    def is_local(self) -> bool:
        """Whether the launcher is on the server's own host."""
        return self.local_address == self.peer_address or ipaddress.ip_address(self.peer_address).is_loopback

    def begin(self, attempt: Attempt) -> None:
        """Tell the launcher to start an attempt, and forget the one before."""
        self.attempt = attempt
        self.servers = None
        self.result = None
        self.failed_at = math.inf
        self.connection.send(attempt)

    def receive(self, message: LauncherMessage, lengths: list[int]) -> Iterator[memoryview]:
        """Record a message. The server acts on it in its next iteration."""
        if isinstance(message, JoinRequest):
            self.request = message
            self.has_request = True
        elif isinstance(message, ServerAddresses):
            self.servers = message.addresses
        elif self.servers is not None:  # A result that comes before the addresses is of the attempt before.
            self._record(message)
        return iter(())

    def lost(self, cause: BaseException) -> None:
        """Count the launcher's host as lost."""
        self.drop("went down or was cut off" if is_silence(cause) else "lost its launcher")

    def drop(self, what_happened: str) -> None:
        """Close the connection. If the launcher still owed a result, that is now the loss of its host."""
        self.connection.close()
        if self.attempt and not self.result:
            ranks = self.attempt.ranks
            text = f"host {self.attempt.host}, with {name_ranks(ranks)}, {what_happened}."
            self._record(HostResult(JobFailure(FailureKind.LOST_HOST, text, ranks[0]), is_finished=False))

    def _record(self, result: HostResult) -> None:
        self.result = result
        if result.failure:
            self.failed_at = time.monotonic() - result.failure.age


@dataclass
class _RunningAttempt:
    """The server's view of the attempt that is under way.

    Attributes:
        sessions: The launchers that take part, in the order of their ranks.
        store: The ranks' store, which closes when this object goes.
        has_sent_servers: Whether all have been told the addresses of all servers.
        stop_sent_at: When all were told to stop, if they have been.
        is_growing: Whether that was only so that another host can join.
    """

    sessions: list[_LauncherSession]
    store: dist.TCPStore
    has_sent_servers: bool = False
    stop_sent_at: float | None = None
    is_growing: bool = False

    def broadcast(self, message: object) -> None:
        """Send a message to all the launchers that take part."""
        for session in self.sessions:
            session.connection.send(message)


class RendezvousServer:
    """Runs on a thread of its own in the launcher at the endpoint, which joins it like any other.

    Between attempts it waits for hosts. During one it waits for their results, and stops them all if one
    fails or if the job can grow. Users know that launcher as the job's coordinator.

    Args:
        listener: A socket that is bound to the endpoint.
        spec: The options that every launcher must have.
        timeouts: How long to wait for hosts.
    """

    def __init__(self, listener: socket.socket, spec: JobSpec, timeouts: RendezvousTimeouts) -> None:
        self._spec = spec
        self._timeouts = timeouts
        self._state = JobState()
        self._connecting: list[_LauncherSession] = []  # Their requests have not been looked at.
        self._joined: list[
            _LauncherSession
        ] = []  # In the order of arrival. Those past the maximum are spares.
        self._running: _RunningAttempt | None = None
        self._previous_hosts: dict[str, HostInfo] = {}  # Those of the latest attempt, by launcher id.
        self._final_result: AttemptResult | None = None
        self._waiting_since = time.monotonic()
        self._has_minimum_since = math.inf

        host, port, *_ = listener.getsockname()
        self._rpc = RpcServer(SERVICE, self._accept)
        self._rpc.listen(Address("tcp", host, port), listener)
        self._thread = start_daemon(self._serve, "rendezvous")

    def close(self) -> None:
        """Free the endpoint, deliver the last messages, and end the server's thread."""
        self._rpc.stop_accepting()
        self._thread.join()

    def _accept(self, stream: Stream) -> None:
        assert isinstance(stream, SocketStream)  # A tcp:// address has no other transport.
        self._connecting.append(_LauncherSession(stream, self._rpc.loop))

    def _serve(self) -> None:
        loop = self._rpc.loop
        try:
            while self._rpc.is_accepting:
                loop.run_once(POLL_SECONDS)
                with loop.lock:
                    self._admit_launchers()
                    if self._running:
                        self._advance(self._running)
                    if not self._running and not self._final_result:
                        self._start_if_ready()
            deadline = time.monotonic() + _LINGER_SECONDS
            while loop.has_unsent() and time.monotonic() < deadline:
                loop.run_once(POLL_SECONDS)
        finally:
            self._rpc.close()
            self._running = None

    # Joining.

    def _admit_launchers(self) -> None:
        for session in self._connecting:
            if session.has_request:
                self._admit(session)
        self._connecting = [
            each for each in self._connecting if each.connection.is_open and not each.has_request
        ]
        self._joined = [each for each in self._joined if each.connection.is_open]

    def _admit(self, session: _LauncherSession) -> None:
        for other in self._joined:
            if other.request.launcher_id == session.request.launcher_id:
                other.drop("was cut off")
        if reason := self._reason_to_refuse(session.request):
            session.connection.send(AttemptResult(JobFailure(FailureKind.ERROR, reason), is_final=True))
        elif self._final_result:
            session.connection.send(self._final_result)
        else:
            logger.info("Host %s has joined from %s.", session.request.host.name, session.peer_address)
            self._joined.append(session)

    def _reason_to_refuse(self, request: JoinRequest) -> str | None:
        if request.spec != self._spec:
            return (
                f"This launcher has {request.spec}, but the one at the endpoint has {self._spec}. "
                "Give a job's launchers the same options, and each job an endpoint of its own."
            )
        node_rank = request.host.node_rank
        if node_rank is None:
            return None
        for other in self._joined:
            if other.connection.is_open and other.request.host.node_rank == node_rank:
                return f"The launcher on {other.request.host.name} has --node-rank {node_rank} already."
        return None

    # Between attempts.

    def _start_if_ready(self) -> None:
        """Start an attempt if there are enough hosts, or end the job if they are too late."""
        now = time.monotonic()
        has_minimum = len(self._joined) >= self._spec.min_hosts
        has_maximum = len(self._joined) >= self._spec.max_hosts
        self._has_minimum_since = min(self._has_minimum_since, now) if has_minimum else math.inf
        is_late = now >= self._waiting_since + self._timeouts.join_timeout
        is_past_last_call = now >= self._has_minimum_since + self._timeouts.last_call_timeout
        is_restart = bool(self._previous_hosts)
        if has_maximum or (has_minimum and (is_restart or is_past_last_call or is_late)):
            self._start_attempt()
        elif is_late:
            failure = JobFailure(FailureKind.LOST_HOST, self._describe_missing_hosts())
            self._end_job(AttemptResult(failure, is_final=True))

    def _describe_missing_hosts(self) -> str:
        requests = [session.request for session in self._joined]
        present = {request.launcher_id for request in requests}
        node_ranks = {request.host.node_rank for request in requests}
        missing = ", ".join(str(host) for key, host in self._previous_hosts.items() if key not in present)
        if not missing and None not in node_ranks:
            missing = f"node {name_ranks(set(range(self._spec.max_hosts)) - node_ranks)}"
        names = ", ".join(request.host.name for request in requests)
        text = (
            f"The job needs {self._spec.min_hosts} hosts, but after {self._timeouts.join_timeout:g} s it has "
            f"{len(requests)}: {names}."
        )
        return f"{text} Missing: {missing}." if missing else text

    def _start_attempt(self) -> None:
        sessions = sorted(self._joined[: self._spec.max_hosts], key=_rank_order)
        # This host may know itself only as loopback, but a connection from another shows an address of it.
        own_address = next((each.local_address for each in sessions if not each.is_local), LOOPBACK)
        hosts = [
            structs.replace(each.request.host, address=own_address if each.is_local else each.peer_address)
            for each in sessions
        ]
        if not self._previous_hosts:  # If this server replaces one, the launchers remember the job.
            self._state = max((each.request.state for each in sessions), key=lambda state: state.attempts)
        self._state.attempts += 1
        self._previous_hosts = {
            session.request.launcher_id: host for session, host in zip(sessions, hosts, strict=True)
        }
        logger.info("Starting attempt %d on %s.", self._state.attempts, ", ".join(map(str, hosts)))
        self._running = _RunningAttempt(sessions, open_store(own_address))
        store_address = Address("tcp", own_address, self._running.store.port)
        for index, session in enumerate(sessions):
            session.begin(Attempt(hosts, index, store_address, self._state))

    # During an attempt.

    def _advance(self, running: _RunningAttempt) -> None:
        """Act on what the launchers have said since the last iteration."""
        results = [session.result for session in running.sessions if session.result]
        can_grow = not results and len(running.sessions) < min(len(self._joined), self._spec.max_hosts)
        if len(results) == len(running.sessions):
            self._end_attempt(running, results)
        elif running.stop_sent_at is not None:
            if time.monotonic() > running.stop_sent_at + _STOP_SECONDS:
                for session in running.sessions:
                    if not session.result:
                        session.drop("did not stop its workers")
        elif can_grow or any(result.failure for result in results):
            running.stop_sent_at = time.monotonic()
            running.is_growing = can_grow
            running.broadcast(StopRequest())
        elif not running.has_sent_servers and all(each.servers is not None for each in running.sessions):
            running.has_sent_servers = True
            addresses = [address for each in running.sessions for address in each.servers or ()]
            running.broadcast(ServerAddresses(addresses))

    def _end_attempt(self, running: _RunningAttempt, results: list[HostResult]) -> None:
        failure = _root_cause(running)
        if failure or all(each.is_finished for each in results):
            result = decide_restart(failure, self._spec, self._state)
        else:  # It was stopped to grow, which uses no restart.
            result = AttemptResult(failure=None, is_final=False)
        logger.info("Attempt %d has ended: %s", self._state.attempts, result)
        for session in running.sessions:
            session.attempt = None
        if result.is_final:
            self._end_job(result)
        else:
            running.broadcast(result)
        self._running = None
        self._waiting_since = time.monotonic()

    def _end_job(self, result: AttemptResult) -> None:
        """Tell every launcher, spare ones included, and any that comes later."""
        self._final_result = result
        for session in self._joined:
            session.connection.send(result)


def _rank_order(session: _LauncherSession) -> tuple[float, bool]:
    """Hosts go by `--node-rank`. Without it the server's own is first, and the others keep their order."""
    node_rank = session.request.host.node_rank
    return math.inf if node_rank is None else node_rank, not session.is_local


def _root_cause(running: _RunningAttempt) -> JobFailure | None:
    """The failure that caused the others: the earliest of the lowest kind."""
    failures = {each: each.result.failure for each in running.sessions if each.result and each.result.failure}
    if running.is_growing:  # Workers that are stopped may fail for want of each other, which does not count.
        failures = {
            each: failure for each, failure in failures.items() if failure.kind == FailureKind.LOST_HOST
        }
    if not failures:
        return None
    first = min(failures, key=lambda session: (failures[session].kind, session.failed_at))
    return failures[first]
