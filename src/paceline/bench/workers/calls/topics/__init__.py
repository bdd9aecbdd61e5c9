"""All cases. Importing a topic adds its own."""

from paceline.bench.workers.calls.pairs import CASES
from paceline.bench.workers.calls.topics import (
    checkpoints,
    jobs,
    messages,
    programs,
    stores,
    tables,
    tasks,
    training,
    values,
)

__all__ = ["CASES"]
