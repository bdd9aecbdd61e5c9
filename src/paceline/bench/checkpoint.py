"""`paceline bench checkpoint`: saving over an earlier checkpoint, and loading from the page cache."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rich.console import Console

from paceline.bench.contest import Contender, interleave
from paceline.bench.tables import table

OURS, TORCH = "Paceline", "torch"
MODELS = {"small": (16, 62_500), "large": (125, 4_000_000), "many": (5000, 256)}  # Tensors, bytes of each.
_TURN_SECONDS = 0.15


def run(models: Sequence[str], ranks: int, folder: str, turns: int, console: Console) -> Iterator[dict]:
    """Print the table, and yield its rows."""
    rows: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-bench-", dir=folder))
        contenders = {}
        for name in (OURS, TORCH):
            arguments = name == OURS, f"{scratch}/{name}"
            contenders[name] = Contender("paceline.bench.checkpoint_player", arguments, ranks)
            stack.callback(contenders[name].close)
        for model in models:
            for contender in contenders.values():
                contender.ask("prepare", *MODELS[model])
            for verb in ("save", "load"):
                with console.status(f"Timing a {verb} of {model}"):
                    timers = {name: partial(_slowest, each, verb) for name, each in contenders.items()}
                    timings = interleave(timers, turns, _TURN_SECONDS)
                seconds = {name: timing.median for name, timing in timings.items()}
                ratio = timings[OURS].speed_over(timings[TORCH])
                rows.append({"model": model, "call": verb, "seconds": seconds, "over_torch": ratio})
    console.print(
        table(f"{ranks} ranks, milliseconds", ("model", "call", OURS, TORCH, "over torch"), map(_cells, rows))
    )
    yield from rows


def _slowest(contender: Contender, verb: str, repeats: int) -> float:
    return max(contender.ask("time", verb, repeats))


def _cells(row: dict[str, Any]) -> list[str]:
    model = "{:,} tensors of {:,} bytes".format(*MODELS[row["model"]])
    times = (f"{1e3 * seconds:,.1f}" for seconds in row["seconds"].values())
    return [model, row["call"], *times, f"{row['over_torch']:.2f}x"]
