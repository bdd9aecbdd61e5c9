"""A job is a series of attempts, each with new workers, servers and ports. What launchers say about them."""

import secrets
import sys
from collections.abc import Callable
from typing import Protocol

import torch.distributed as dist
from msgspec import Struct, field

from paceline.cluster import identity
from paceline.cluster.address import LOOPBACK
from paceline.wire.address import Address, bind

# Of several failures, the kind that comes first here is taken to have caused the others.
LOST_HOST, DEATH, ERROR, LOST_PEER = range(4)


class Failure(Struct):
    """`age` is how many seconds before its report it happened."""

    kind: int
    text: str
    rank: int | None = None
    age: float = 0


class Terms(Struct):
    """What all of a job's launchers must have been told alike."""

    name: str = ""
    least: int = 1
    most: int = 1
    max_restarts: int = 0

    def __str__(self) -> str:
        return f"--rdzv-id {self.name!r} --nnodes {self.least}:{self.most} --max-restarts {self.max_restarts}"


class History(Struct):
    """What outlasts an attempt. The seeds do, so that a resumed job splits its data as before."""

    seed: int = field(default_factory=lambda: secrets.randbits(32))
    hash_seed: int = field(default_factory=identity.hash_seed)
    attempts: int = 0
    restarts: int = 0


class Host(Struct):
    """`number` is its `--node-rank`."""

    workers: int
    name: str = ""
    address: str = LOOPBACK
    number: int | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.address})"


class Attempt(Struct, tag="Attempt"):
    """As one launcher sees it: `position` is its place among the hosts."""

    hosts: list[Host]
    position: int
    store: Address
    history: History

    @property
    def host(self) -> Host:
        return self.hosts[self.position]

    @property
    def ranks(self) -> range:
        first = sum(host.workers for host in self.hosts[: self.position])
        return range(first, first + self.host.workers)

    @property
    def size(self) -> int:
        return sum(host.workers for host in self.hosts)


class Outcome(Struct, tag="Outcome"):
    """Of an attempt on one host. Workers that were stopped have neither failed nor finished."""

    failure: Failure | None
    is_finished: bool


class Verdict(Struct, tag="Verdict"):
    failure: Failure | None
    is_final: bool


class Rendezvous(Protocol):
    """A launcher's dealings with the job's other launchers."""

    terms: Terms

    def next_attempt(self) -> Attempt | Verdict:
        """A verdict if the job ends first."""

    def pool_servers(self, own: list[str]) -> list[str]:
        """The addresses of all hosts' servers."""

    def must_stop(self) -> bool: ...

    def conclude(self, outcome: Outcome, late_failure: Callable[[], Failure | None]) -> Verdict:
        """Wait for the other hosts, which may still use this one's servers."""


class Alone:
    """The `Rendezvous` of a job on one host."""

    def __init__(self, workers: int, max_restarts: int = 0) -> None:
        self.terms = Terms(secrets.token_hex(8), max_restarts=max_restarts)
        self._host, self._history = Host(workers), History()
        self._store: dist.TCPStore | None = None

    def next_attempt(self) -> Attempt:
        self._store = open_store(LOOPBACK)
        self._history.attempts += 1
        return Attempt([self._host], 0, Address("tcp", LOOPBACK, self._store.port), self._history)

    def pool_servers(self, own: list[str]) -> list[str]:
        return own

    def must_stop(self) -> bool:
        return False

    def conclude(self, outcome: Outcome, late_failure: Callable[[], Failure | None]) -> Verdict:
        self.close()
        return judge(outcome.failure, self.terms, self._history)

    def close(self) -> None:
        self._store = None


def judge(failure: Failure | None, terms: Terms, history: History) -> Verdict:
    """Of an attempt that finished or failed. A restart is counted."""
    restarts = failure is not None and history.restarts < terms.max_restarts
    history.restarts += restarts
    return Verdict(failure, is_final=not restarts)


def open_store(host: str) -> dist.TCPStore:
    """Left to itself, a TCPStore listens on every interface, and on a port that another job may have."""
    listener = bind(Address("tcp", host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def tell(news: str) -> None:
    print(f"paceline: {news}", file=sys.stderr, flush=True)
