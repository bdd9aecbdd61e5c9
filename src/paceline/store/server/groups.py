"""A server's records of its clients.

A `Namespace` is a set of keys. Any number of `WorkerGroup`s push to those keys, and each has a
`WorkerState` for every rank that has joined. A worker outlives its connections: each is a `WorkerSession`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from paceline.errors import PeerError
from paceline.store.protocol import Barrier, Declare, EncodedError, Hello, Key
from paceline.store.rules import UpdaterMap
from paceline.store.server.shard import Shard
from paceline.store.server.spill_buffer import SpillBuffer

if TYPE_CHECKING:
    from paceline.store.server.rounds import Rounds

# Makes a reply's result and data when it can be sent. It is given memory to put the data straight into, if
# there is any.
LazyReply = Callable[[memoryview | None], tuple[Any, memoryview]]


class WorkerSession(Protocol):
    """The server's end of one connection of a client, over the network or within the process."""

    worker: "WorkerState | None"  # Set by its `Hello`.

    def reply(self, number: int, outcome: Any) -> None:
        """Answer the request of this sequence number with an exception, a result or a `LazyReply`."""

    def disconnect(self) -> None:
        """End the connection, because its client has made a newer one."""


class BlockedRequest(NamedTuple):
    """A request that cannot be answered until another worker has acted."""

    session: WorkerSession
    number: int
    request: Declare | Barrier


class Namespace:
    """A set of keys, of which this server holds the shards at `server_index` among `num_servers`."""

    def __init__(self, server_index: int, num_servers: int) -> None:
        self.server_index = server_index
        self.num_servers = num_servers
        self.shards: dict[Key, Shard] = {}
        self.updaters = UpdaterMap()  # As any worker last set them. Async pushes use these.
        self.groups: list[WorkerGroup] = []
        self.blocked: deque[BlockedRequest] = deque()


class WorkerGroup:
    """The workers that push and wait together: the ranks of one `KVStore`.

    `updaters` are the fall-back optimizers, used when no worker in a round has set one. They start as the
    namespace's, and are updated from each worker that leaves.
    """

    def __init__(self, namespace: Namespace, hello: Hello) -> None:
        self.namespace = namespace
        self.hello = hello  # That of its first worker, which fixes the group's settings.
        self.size = hello.size
        self.sums_pushes = hello.is_sync and self.size > 1
        self.staleness = 0 if hello.is_sync else hello.staleness
        self.workers: dict[int, WorkerState] = {}  # By rank, with those that have left.
        self.active_ranks = list(range(self.size))  # All that have not left, even if they have yet to join.
        self.updaters = UpdaterMap(namespace.updaters)
        self.rounds: dict[Key, Rounds] = {}
        self.failure: Exception | None = None  # Why its rounds can no longer be summed.

    def present_workers(self) -> Iterator["WorkerState"]:
        """The workers that have joined and not left."""
        return (worker for worker in self.workers.values() if not worker.has_left)

    def lost_worker_error(self) -> PeerError | None:
        """An error that names the first worker that went without finishing, if any did."""
        for rank, worker in self.workers.items():
            if worker.failure:
                return PeerError(f"rank {rank} {worker.failure}.", rank)
        return None

    def accepts(self, hello: Hello) -> bool:
        """Whether a new client belongs to this group.

        Named groups go by their names. Otherwise each rank's n-th client joins the n-th group of its
        settings, except that in async mode it may replace a worker that was lost.
        """
        own = self.hello
        if hello.group is not None or own.group is not None:
            return hello.group == own.group
        if (own.size, own.is_sync, own.staleness) != (hello.size, hello.is_sync, hello.staleness):
            return False
        if self.failure:
            return False
        holder = self.workers.get(hello.rank)
        return holder is None or (bool(holder.failure) and not own.is_sync)

    def is_finished(self) -> bool:
        """Whether no worker is here, and none is worth waiting for."""
        if any(self.present_workers()):
            return False
        return not self.active_ranks or self.lost_worker_error() is not None


class WorkerState:
    """What a server knows of one client. It survives lost connections, and with a journal, restarts."""

    def __init__(self, group: WorkerGroup, hello: Hello, spill_folder: Path | None) -> None:
        self.group = group
        self.hello = hello
        self.client_id = hello.client_id
        self.rank = hello.rank
        self.session: WorkerSession | None = None  # None while it is disconnected.
        self.last_applied = 0  # The sequence number of its last change, so that a retry is not applied again.
        self.refusals: dict[int, EncodedError] = {}  # Its changes that failed, so that a retry fails alike.
        self.num_barriers = 0
        self.has_left = False
        self.failure: str | None = None  # Why it left without finishing.
        self.updaters = UpdaterMap()  # Those that it set itself.
        self.spill_buffer = SpillBuffer(spill_folder)

    def uncommitted_keys(self) -> list[Key]:
        """The keys that this worker has begun to create, which others may be waiting for."""
        shards = self.group.namespace.shards
        return [key for key, shard in shards.items() if shard.creator_id == self.client_id]
