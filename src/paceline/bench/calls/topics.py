"""All cases. Importing a topic adds its own."""

from paceline.bench.calls import (  # noqa: F401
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
from paceline.bench.calls.case import CASES

__all__ = ["CASES"]
