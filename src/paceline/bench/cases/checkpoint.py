"""`paceline bench checkpoint`: saving over an earlier checkpoint, and loading from the page cache."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rich.console import Console

from paceline.bench.harness.columns import table
from paceline.bench.harness.pool import Contender, interleave, scratch_folder, summary, versus

OURS, TORCH = "Paceline", "torch"
MODELS = {"small": (16, 62_500), "large": (125, 4_000_000), "many": (5000, 256)}  # Tensors, bytes of each.
_TURN_SECONDS = 0.15


def run(models: Sequence[str], ranks: int, folder: str, turns: int, console: Console) -> Iterator[dict]:
    """Print the table, and yield its rows."""
    rows: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder(folder))
        contenders = {}
        for name in (OURS, TORCH):
            arguments = name == OURS, f"{scratch}/{name}"
            contenders[name] = stack.enter_context(
                Contender("paceline.bench.workers.checkpoint", arguments, ranks)
            )
        for model in models:
            for contender in contenders.values():
                contender.ask("prepare", *MODELS[model])
            for verb in ("save", "load"):
                with console.status(f"Timing a {verb} of {model}"):
                    timers = {name: partial(each.time, verb) for name, each in contenders.items()}
                    timings = interleave(timers, turns, _TURN_SECONDS)
                (lead,) = versus(f"{verb}, {_described(model)}", timings, OURS, TORCH)
                figures = summary(timings) | {"over_torch": lead["speed"], "comparisons": [lead]}
                rows.append({"model": model, "call": verb, **figures})
    console.print(
        table(f"{ranks} ranks, milliseconds", ("model", "call", OURS, TORCH, "over torch"), map(_cells, rows))
    )
    yield from rows


def _described(model: str) -> str:
    return "{:,} tensors of {:,} bytes".format(*MODELS[model])


def _cells(row: dict[str, Any]) -> list[str]:
    times = (f"{1e3 * seconds:,.1f}" for seconds in row["seconds"].values())
    return [_described(row["model"]), row["call"], *times, f"{row['over_torch']:.2f}x"]
