"""Where a step's time goes: `executor.summary` and `executor.trace`."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from paceline import job
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_json
from paceline.graph.trace import Timeline

BETWEEN_STEPS = "data and forward"  # The span of all that the program does outside the executor.
# The two operations in which a rank waits for slower ones.
COMPUTE_LOSS_WEIGHTS = "compute loss weights"
GATHER_METADATA = "all-gather metadata"


def seconds_waited(timeline: Timeline) -> float:
    """How long this rank has waited for slower ones, over all its steps."""
    return timeline.seconds[COMPUTE_LOSS_WEIGHTS] + timeline.seconds[GATHER_METADATA]


def summary(timeline: Timeline, steps: int, waits: Sequence[float], rank: int) -> str:
    """A table of the time in each phase of a step. `waits` has every rank's `seconds_waited`."""
    if not steps:
        return "No step has run yet."
    phases: dict[str, float] = {}
    for name, seconds in timeline.seconds.items():
        phase = _phase_of(name)
        phases[phase] = phases.get(phase, 0) + seconds
    total = sum(phases.values())
    lines = [f"{steps} steps on rank {rank}, {1e3 * total / steps:.2f} ms each"]
    for phase, seconds in sorted(phases.items(), key=lambda item: -item[1]):
        lines.append(f"  {phase:24} {1e3 * seconds / steps:9.2f} ms {seconds / total:5.0%}")
    if len(waits) > 1:
        slowest = min(range(len(waits)), key=waits.__getitem__)
        extra_wait = (sum(waits) - len(waits) * waits[slowest]) / (len(waits) - 1)
        lines.append(f"The others wait for rank {slowest}, by {1e3 * extra_wait / steps:.2f} ms a step.")
    return "\n".join(lines)


def write_trace(timeline: Timeline, group: Group, path: str | os.PathLike[str]) -> None:
    """Write all ranks' latest spans to one file of Chrome trace events. All ranks call it."""
    group.barrier("executor.trace")
    by_rank = gather_json(group, timeline.events(group.rank, f"rank {group.rank}"))
    events = [event for own in by_rank for event in own]
    job.once(Path(path).write_text, json.dumps({"traceEvents": events}))


def _phase_of(operation: str) -> str:
    if operation in (COMPUTE_LOSS_WEIGHTS, GATHER_METADATA):
        return "waiting for other ranks"
    return "all-reduce" if operation.startswith("all-reduce") else operation
