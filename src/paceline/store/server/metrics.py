"""What a server counts, for `paceline status`."""

import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from paceline.store.server.groups import Space


@dataclass
class Figures:
    """A push's staleness is how many other pushes its key has had since that worker last pulled it."""

    started: float = field(default_factory=time.monotonic)
    pushes: int = 0
    pulls: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    async_pushes: int = 0
    total_staleness: int = 0
    most_staleness: int = 0

    def count_staleness(self, staleness: int) -> None:
        self.async_pushes += 1
        self.total_staleness += staleness
        self.most_staleness = max(self.most_staleness, staleness)

    def report(self, spaces: Collection[Space]) -> dict[str, Any]:
        shards = [shard for space in spaces for shard in space.shards.values()]
        crews = [crew for space in spaces for crew in space.crews]
        counts = asdict(self)
        return counts | {
            "seconds": time.monotonic() - counts.pop("started"),
            "keys": len(shards),
            "value_bytes": sum(shard.nbytes[0] for shard in shards),
            "state_bytes": sum(shard.nbytes[1] for shard in shards),
            "clients": sum(member.caller is not None for crew in crews for member in crew.present()),
            "problems": [str(problem) for crew in crews if (problem := crew.failure or crew.loss())],
            "most_lead": max(
                (
                    (max(rounds.sent) - rounds.floor()) // rounds.blocks
                    for crew in crews
                    for rounds in crew.rounds.values()
                    if rounds.blocks
                ),
                default=0,
            ),
        }
