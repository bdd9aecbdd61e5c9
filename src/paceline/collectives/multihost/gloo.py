"""Gloo's connections between all pairs of ranks, with waits that can be ended from outside."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from paceline._torch.distributed import gloo_options, is_gloo_timeout
from paceline.cluster.rendezvous import Rendezvous
from paceline.collectives.multihost.hierarchical import Piece
from paceline.collectives.transport import ANY_RANK
from paceline.util.threads import start_daemon

PendingTransfers = list[tuple[int, dist.Work]]  # Each with its peer.
WaitJob = Callable[[], None]

_UNUSED_TAG = 2**31 - 1
_MIN_TIMEOUT_SECONDS = 0.001  # Gloo takes 0 to mean no timeout.

# A backend's destructor joins its threads, which a forked child lacks. So there none may become garbage.
_backends: "weakref.WeakSet[Any]" = weakref.WeakSet()
_held_over_fork: list[Any] = []
os.register_at_fork(before=lambda: _held_over_fork.extend(_backends), after_in_parent=_held_over_fork.clear)


def create_backend(rendezvous: Rendezvous, address: str, prefix: str, is_lazy: bool = False) -> Any:
    """A `ProcessGroupGloo` that listens on `address`, and keeps its keys in the store under `prefix`.

    A lazy one connects to a peer only on first use. For any other, `GLOO_SOCKET_IFNAME` replaces `address`.
    """
    gloo: Any = dist.ProcessGroupGloo
    interfaces = "" if is_lazy else os.environ.get("GLOO_SOCKET_IFNAME", "")
    with _batch_scheduling():
        devices = [gloo.create_device(interface=name) for name in interfaces.split(",") if name]
        if not devices:
            devices = [gloo.create_device(hostname=address, lazy_init=is_lazy)]
    options = gloo_options(devices, timedelta(seconds=rendezvous.timeout))
    backend = gloo(dist.PrefixStore(prefix, rendezvous.store), rendezvous.rank, rendezvous.size, options)
    _backends.add(backend)
    return backend


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Give threads that start in this block SCHED_BATCH, so that they preempt nobody when they wake.

    Gloo's poller spins while a sender holds a connection's lock. Were it to preempt that very sender, it
    would spin for a whole time slice: on a rank's own core, that doubled the time of an all-reduce.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Not Linux, or a sandbox.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class GlooError(Exception):
    """A transfer with `peer` failed, or reached `timeout`. The transport turns it into a user's error."""

    def __init__(self, peer: int, error: RuntimeError, timeout: float | None = None) -> None:
        super().__init__(str(error))
        self.peer = peer
        self.timeout = timeout


OnEnd = Callable[[GlooError | None], None]


class GlooConnections:
    """A Gloo backend that is used only for sends and receives, which pair up in their order.

    Nothing but its timeout ends Gloo's wait for a message that has partly crossed, not even the peer's death.
    So only helper threads wait in Gloo, and `abort` can release those who wait for them.

    Attributes:
        waiters: The callback of each wait under way, with a peer that it waits for.
    """

    def __init__(self, rendezvous: Rendezvous, address: str, prefix: str) -> None:
        self.backend = create_backend(rendezvous, address, prefix)
        self.waiters: dict[OnEnd, int] = {}
        self._peers = [rank for rank in range(rendezvous.size) if rank != rendezvous.rank]
        self._is_aborted = False
        self._jobs: SimpleQueue[WaitJob | None] | None = None  # For the helper thread of `wait`.

    def post(self, sends: Iterable[Piece], receives: Iterable[Piece], tag: int = 0) -> PendingTransfers:
        """Start the pieces that are not empty. Raises `GlooError`."""
        pending = []
        peer = ANY_RANK
        try:
            for start, pieces in ((self.backend.recv, receives), (self.backend.send, sends)):
                for peer, tensor in pieces:
                    if tensor.numel():
                        pending.append((peer, start([tensor], peer, tag)))
        except RuntimeError as error:
            raise GlooError(peer, error) from None
        return pending

    def wait(self, pending: PendingTransfers, seconds: float) -> None:
        """Wait for transfers, from one thread at a time. Raises `GlooError`."""
        if not self._jobs:
            self._jobs = SimpleQueue()
            start_daemon(partial(_run_jobs, self._jobs), "gloo")
        outcome: SimpleQueue[GlooError | None] = SimpleQueue()
        self._jobs.put(self.wait_job(pending, seconds, outcome.put))
        if error := outcome.get():
            raise error

    def wait_job(self, pending: PendingTransfers, seconds: float, on_end: OnEnd) -> WaitJob:
        """A wait for a helper thread to run. `on_end` is called once: by that thread, or by `abort`."""
        first_peer, _ = pending[0]
        self.waiters[on_end] = first_peer
        if self._is_aborted:
            self._release_waiters()

        def job() -> None:
            error = _wait_in_gloo(pending, seconds)
            if self.waiters.pop(on_end, None) is not None:
                on_end(error)

        return job

    def abort(self) -> None:
        """End all waits and close the connections, from any thread."""
        if not self._is_aborted:
            self._is_aborted = True
            # Gloo has no abort, but closes its connections when any wait times out.
            for peer in self._peers:
                with contextlib.suppress(GlooError):
                    never = self.post([], [(peer, torch.empty(1, device="cpu"))], _UNUSED_TAG)
                    _wait_in_gloo(never, seconds=0)
        self._release_waiters()

    def close(self) -> None:
        """Stop the helper thread, and shut the backend down."""
        if self._jobs:
            self._jobs.put(None)
        self.backend.shutdown()

    def _release_waiters(self) -> None:
        for on_end in list(self.waiters):
            peer = self.waiters.pop(on_end, None)  # Its helper thread may have been first.
            if peer is not None:
                error = GlooError(peer, RuntimeError("the group was aborted"))
                start_daemon(partial(on_end, error), "gloo")


def _wait_in_gloo(pending: PendingTransfers, seconds: float) -> GlooError | None:
    timeout = timedelta(seconds=max(seconds, _MIN_TIMEOUT_SECONDS))
    for peer, work in pending:
        try:
            work.wait(timeout)
        except RuntimeError as error:
            return GlooError(peer, error, seconds if is_gloo_timeout(error) else None)
    return None


def _run_jobs(jobs: SimpleQueue[WaitJob | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It holds the program's tensors.
