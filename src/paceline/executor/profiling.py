"""Where a step's time goes, as text and as a trace."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from paceline import job
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.executor.strategies.base import WAITS
from paceline.graph.trace import Timeline

OUTSIDE = "data and forward"  # All that the program does between steps.


def summary(timeline: Timeline, steps: int, waits: Sequence[float], rank: int) -> str:
    """`waits` has the seconds that each rank has spent waiting for the others."""
    if not steps:
        return "No step has run yet."
    parts: dict[str, float] = {}
    for name, seconds in timeline.seconds.items():
        part = "waiting for other ranks" if name in WAITS else name.partition(" bucket")[0]
        parts[part] = parts.get(part, 0) + seconds
    total = sum(parts.values())
    lines = [f"{steps} steps on rank {rank}, {1e3 * total / steps:.2f} ms each"]
    for part, seconds in sorted(parts.items(), key=lambda item: -item[1]):
        lines.append(f"  {part:24} {1e3 * seconds / steps:9.2f} ms {seconds / total:5.0%}")
    if len(waits) > 1:
        slowest = min(range(len(waits)), key=waits.__getitem__)
        lead = (sum(waits) - len(waits) * waits[slowest]) / (len(waits) - 1)
        lines.append(f"The others wait for rank {slowest}, by {1e3 * lead / steps:.2f} ms a step.")
    return "\n".join(lines)


def write_trace(timeline: Timeline, group: Group, path: str | os.PathLike[str]) -> None:
    group.barrier("executor.trace")
    events = [
        event
        for part in gather_json(group, timeline.events(group.rank, f"rank {group.rank}"))
        for event in part
    ]
    job.once(Path(path).write_text, json.dumps({"traceEvents": events}))
