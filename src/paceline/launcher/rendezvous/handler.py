"""What an agent asks of its job's rendezvous, and the handler that answers for a job on one host."""

import secrets
from collections.abc import Callable
from typing import Protocol

import torch.distributed as dist

from paceline.cluster.address import LOOPBACK
from paceline.cluster.tcp_store import open_store
from paceline.launcher.rendezvous.messages import (
    Attempt,
    AttemptResult,
    HostInfo,
    HostResult,
    JobFailure,
    JobSpec,
    JobState,
)
from paceline.wire.address import Address


class RendezvousHandler(Protocol):
    """An agent's dealings with the job's other launchers. It calls these in order, for each attempt."""

    spec: JobSpec

    def next_attempt(self) -> Attempt | AttemptResult:
        """Wait for an attempt that includes this host. If the job ends first, return its final result."""

    def gather_servers(self, own: list[str]) -> list[str]:
        """Given the addresses of this host's servers, those of all hosts; or `own`, if it must stop."""

    def must_stop(self) -> bool:
        """Whether the attempt has ended elsewhere. It does not block."""

    def finish_attempt(
        self, result: HostResult, late_failure: Callable[[], JobFailure | None]
    ) -> AttemptResult:
        """Report this host's result, and wait for those of the other hosts.

        Args:
            result: How this host's workers ended.
            late_failure: Polled meanwhile, since the other hosts may still use this one's servers.
        """

    def close(self) -> None:
        """Leave the job."""


class StandaloneHandler:
    """The `RendezvousHandler` of a job on one host. Its store listens on loopback."""

    def __init__(self, workers: int, max_restarts: int = 0, state: JobState | None = None) -> None:
        self.spec = JobSpec(run_id=secrets.token_hex(8), max_restarts=max_restarts)
        self._host = HostInfo(workers)
        self._state = state or JobState()
        self._store: dist.TCPStore | None = None

    def next_attempt(self) -> Attempt:
        """Open a new store, and start at once."""
        self._store = open_store(LOOPBACK)
        self._state.attempts += 1
        store_address = Address("tcp", LOOPBACK, self._store.port)
        return Attempt(hosts=[self._host], host_index=0, store_address=store_address, state=self._state)

    def gather_servers(self, own: list[str]) -> list[str]:
        """This host's servers are all that there are."""
        return own

    def must_stop(self) -> bool:
        """Never: there is no other host."""
        return False

    def finish_attempt(
        self, result: HostResult, late_failure: Callable[[], JobFailure | None]
    ) -> AttemptResult:
        """Close the attempt's store, and decide on a restart."""
        self.close()
        return decide_restart(result.failure, self.spec, self._state)

    def close(self) -> None:
        """Close the store."""
        self._store = None


def decide_restart(failure: JobFailure | None, spec: JobSpec, state: JobState) -> AttemptResult:
    """The result of an attempt that has finished or failed. A restart is counted in `state`."""
    if failure is None or state.restarts >= spec.max_restarts:
        return AttemptResult(failure, is_final=True)
    state.restarts += 1
    return AttemptResult(failure, is_final=False)
