"""What a server counts, for `paceline status`."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from paceline.store.server.groups import Namespace


@dataclass
class ServerMetrics:
    """Counters since the server started. They are not saved.

    An async push's staleness is how many other pushes its key has had since that worker last pulled it.
    """

    started_at: float = field(default_factory=time.monotonic)
    pushes: int = 0
    pulls: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    async_pushes: int = 0
    total_staleness: int = 0
    max_staleness: int = 0

    def record_staleness(self, staleness: int) -> None:
        """Count an async push of this staleness."""
        self.async_pushes += 1
        self.total_staleness += staleness
        self.max_staleness = max(self.max_staleness, staleness)

    def report(self, namespaces: Collection[Namespace]) -> dict[str, Any]:
        """The counters, and a summary of the namespaces. The keys are fields of `paceline status --json`."""
        shards = [shard for namespace in namespaces for shard in namespace.shards.values()]
        groups = [group for namespace in namespaces for group in namespace.groups]
        workers = [worker for group in groups for worker in group.present_workers()]
        errors = [group.failure or group.lost_worker_error() for group in groups]
        leads = [rounds.lead() for group in groups for rounds in group.rounds.values()]
        return {
            "pushes": self.pushes,
            "pulls": self.pulls,
            "bytes_in": self.bytes_in,
            "bytes_out": self.bytes_out,
            "async_pushes": self.async_pushes,
            "total_staleness": self.total_staleness,
            "most_staleness": self.max_staleness,
            "seconds": time.monotonic() - self.started_at,
            "keys": len(shards),
            "value_bytes": sum(shard.value_bytes for shard in shards),
            "state_bytes": sum(shard.state_bytes for shard in shards),
            "clients": sum(worker.session is not None for worker in workers),
            "problems": [str(error) for error in errors if error],
            "most_lead": max(leads, default=0),
        }
