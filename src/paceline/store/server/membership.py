"""How workers join a server, return after a lost connection, and leave."""

import logging
from pathlib import Path

from paceline.errors import PeerError
from paceline.store.protocol import SHARED_NAMESPACE, Hello, SpecMismatch
from paceline.store.server.groups import Namespace, WorkerGroup, WorkerState

logger = logging.getLogger(__name__)


class Membership:
    """All of a server's namespaces, by name, and all of its workers, by client id."""

    def __init__(self, spill_folder: Path | None) -> None:
        self.namespaces: dict[str, Namespace] = {}
        self.workers: dict[str, WorkerState] = {}
        self.spill_folder = spill_folder

    def check_join(self, hello: Hello) -> None:
        """Raise unless `join` can take this new client."""
        if hello.rank >= hello.size or hello.server_index >= hello.num_servers:
            raise ValueError(f"There is no rank {hello.rank} among {hello.size} workers.")
        namespace = self.namespaces.get(hello.namespace)
        if namespace is None:
            return
        position = (namespace.server_index, namespace.num_servers)
        if (namespace.shards or namespace.groups) and position != (hello.server_index, hello.num_servers):
            raise SpecMismatch(
                f"This is server {namespace.server_index + 1} of {namespace.num_servers}, but was named as "
                f"{hello.server_index + 1} of {hello.num_servers}. Name the same servers in the same order, "
                "or move the keys to others with paceline.save and paceline.load."
            )
        group = _find_group(namespace, hello)
        if group is None:
            holder = _holder_of_rank(namespace, hello)
            if holder and holder.session and hello.is_sync:
                raise ValueError(
                    f"Another client is already rank {hello.rank} of {hello.size} on this server."
                )
        elif hello.group is not None and (group.size != hello.size or hello.rank in group.workers):
            raise ValueError(f"These {group.size} workers have no free place for a rank {hello.rank}.")

    def join(self, hello: Hello) -> WorkerState:
        """Add a new client to its group, creating that and the namespace if it is their first."""
        namespace = self.namespaces.setdefault(
            hello.namespace, Namespace(hello.server_index, hello.num_servers)
        )
        namespace.server_index = hello.server_index  # An empty namespace may change its position.
        namespace.num_servers = hello.num_servers
        group = _find_group(namespace, hello)
        if group is None:
            group = WorkerGroup(namespace, hello)
            namespace.groups.append(group)

        worker = WorkerState(group, hello, self.spill_folder)
        if lost := group.workers.get(hello.rank):  # The new worker replaces it.
            del self.workers[lost.client_id]
            for rounds in group.rounds.values():
                rounds.restart_rank(hello.rank)
            group.active_ranks.append(hello.rank)
            worker.num_barriers = lost.num_barriers
        group.workers[hello.rank] = worker
        self.workers[hello.client_id] = worker
        logger.debug("Rank %d of %d joined.", hello.rank, hello.size)
        return worker

    def rejoin(self, hello: Hello) -> WorkerState:
        """Find the worker of a client that has reconnected.

        Raises:
            PeerError: This server lacks changes that it acknowledged to the client, or has given it up.
        """
        worker = self.workers.get(hello.client_id)
        if worker is None:
            raise PeerError(
                "it no longer knows this client: it was restarted without its data, or gave it up"
            )
        if worker.last_applied < (hello.acknowledged or 0):
            lost = f"this client's requests {worker.last_applied + 1} to {hello.acknowledged}"
            raise PeerError(f"it came back with older data, which lacks the changes among {lost}")
        if worker.failure:
            raise PeerError(f"it has given this client up: rank {worker.rank} {worker.failure}")
        logger.info("Rank %d of %d reconnected.", worker.rank, worker.group.size)
        return worker

    def leave(self, worker: WorkerState, failure: str | None) -> None:
        """Remove a worker. Rounds go on without one that has finished, and fail if it has not."""
        group = worker.group
        if not failure and any(rounds.is_mid_push(worker.rank) for rounds in group.rounds.values()):
            failure = "left in the middle of a push"
        worker.has_left = True
        worker.failure = failure or None
        logger.debug("Rank %d of %d %s.", worker.rank, group.size, failure or "left")

        group.active_ranks.remove(worker.rank)
        group.updaters.update(worker.updaters)
        if worker.failure and group.sums_pushes:
            group.failure = group.failure or group.lost_worker_error()
        for key in worker.uncommitted_keys():
            del group.namespace.shards[key]
        for rounds in group.rounds.values():
            rounds.advance()
        if group.is_finished():
            self._remove_group(group)

    def free_values(self) -> None:
        """Free all shards now. They are in reference cycles, which the collector may leave for long."""
        for namespace in self.namespaces.values():
            namespace.shards.clear()
            for group in namespace.groups:
                group.rounds.clear()

    def _remove_group(self, group: WorkerGroup) -> None:
        namespace = group.namespace
        namespace.groups.remove(group)
        group.rounds.clear()
        for worker in group.workers.values():
            worker.spill_buffer.close()
            del self.workers[worker.client_id]
        if group.hello.namespace != SHARED_NAMESPACE and not namespace.groups:
            del self.namespaces[group.hello.namespace]
            namespace.shards.clear()


def _find_group(namespace: Namespace, hello: Hello) -> WorkerGroup | None:
    return next((group for group in namespace.groups if group.accepts(hello)), None)


def _holder_of_rank(namespace: Namespace, hello: Hello) -> WorkerState | None:
    """The worker that has an unnamed client's rank in an unnamed, healthy sync group of the same size."""
    if hello.group is not None:
        return None
    for group in namespace.groups:
        if group.hello.group is None and group.sums_pushes and group.size == hello.size and not group.failure:
            worker = group.workers.get(hello.rank)
            if worker and not worker.has_left:
                return worker
    return None
