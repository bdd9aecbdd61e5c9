"""The messages between a job's launchers and its rendezvous server.

    launcher                      server
    JoinRequest        ->                            once for each connection
                       <-         Attempt            when enough hosts have joined
    ServerAddresses    ->                            this host's
                       <-         ServerAddresses    all hosts'
                       <-         StopRequest        only if a host fails, or one more has come
    HostResult         ->
                       <-         AttemptResult      and unless that is final, the next Attempt

Tags and field names are sent, so `tag=` and `name=` must stay as they are.
"""

import enum
import secrets

from msgspec import Struct, field

from paceline.cluster import identity
from paceline.cluster.address import LOOPBACK
from paceline.wire.address import Address

SERVICE = "rendezvous"


class FailureKind(enum.IntEnum):
    """What went wrong. Of several failures, the one of the lowest kind is taken to have caused the others."""

    LOST_HOST = 0
    DEATH = 1  # A worker ended without a report, or a server ended.
    ERROR = 2  # A worker raised an error of its own, or a launcher was refused.
    LOST_PEER = 3  # A worker raised because another had ended.


class JobFailure(Struct):
    """A failure that ends an attempt.

    Attributes:
        text: The message for the user.
        rank: The rank at fault, if one is.
        age: How many seconds before it was reported it happened. Hosts' clocks cannot be compared.
    """

    kind: FailureKind
    text: str
    rank: int | None = None
    age: float = 0


class JobSpec(Struct):
    """The options that all of a job's launchers must have been given alike."""

    run_id: str = field(default="", name="name")
    min_hosts: int = field(default=1, name="least")
    max_hosts: int = field(default=1, name="most")
    max_restarts: int = 0

    def __str__(self) -> str:
        return (
            f"--rdzv-id {self.run_id!r} --nnodes {self.min_hosts}:{self.max_hosts} "
            f"--max-restarts {self.max_restarts}"
        )


class JobState(Struct):
    """What outlasts an attempt. The seeds do, so that a restarted job splits its data as before.

    Attributes:
        attempts: How many have started, including those that only let the job grow.
        restarts: How many failures have counted against `max_restarts`.
    """

    seed: int = field(default_factory=lambda: secrets.randbits(32))
    hash_seed: int = field(default_factory=identity.hash_seed)
    attempts: int = 0
    restarts: int = 0


class HostInfo(Struct):
    """One host of a job. The rendezvous server fills in the address at which the others reach it."""

    workers: int
    name: str = ""
    address: str = LOOPBACK
    node_rank: int | None = field(default=None, name="number")

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


class JoinRequest(Struct, tag="Join"):
    """A launcher asks to take part in the job.

    Attributes:
        launcher_id: A random name, by which a launcher that reconnects replaces its old session.
        state: What it remembers of the job, in case this server replaces one that was lost.
    """

    launcher_id: str = field(name="launcher")
    spec: JobSpec = field(name="terms")
    host: HostInfo
    state: JobState = field(name="history")


class Attempt(Struct, tag="Attempt"):
    """One run of a job's workers, as the launcher of `hosts[host_index]` sees it."""

    hosts: list[HostInfo]
    host_index: int = field(name="position")
    store_address: Address = field(name="store")
    state: JobState = field(name="history")

    @property
    def host(self) -> HostInfo:
        """This launcher's host."""
        return self.hosts[self.host_index]

    @property
    def ranks(self) -> range:
        """The ranks of this host's workers."""
        first = sum(host.workers for host in self.hosts[: self.host_index])
        return range(first, first + self.host.workers)

    @property
    def size(self) -> int:
        """The number of workers on all hosts."""
        return sum(host.workers for host in self.hosts)


class ServerAddresses(Struct, tag="Pool"):
    """The addresses of one host's parameter servers, and in the answer those of all hosts."""

    addresses: list[str] = field(name="servers")


class StopRequest(Struct, tag="Stop"):
    """Tells a launcher to stop its workers, and to send its result."""


class HostResult(Struct, tag="Outcome"):
    """How an attempt ended on one host. Workers that were stopped have neither failed nor finished."""

    failure: JobFailure | None
    is_finished: bool


class AttemptResult(Struct, tag="Verdict"):
    """How an attempt ended for the whole job, and whether the job ends with it."""

    failure: JobFailure | None
    is_final: bool


LauncherMessage = JoinRequest | ServerAddresses | HostResult
ServerMessage = Attempt | ServerAddresses | StopRequest | AttemptResult
