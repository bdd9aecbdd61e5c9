"""`paceline bench train`: the time of a training step, beside DDP and beside one process on all cores."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from paceline.bench.contest import Contender, Timing, Unavailable, interleave, is_named, versus
from paceline.bench.tables import table
from paceline.bench.train_player import Way

OURS, GLOBAL, ONE = "Paceline", 'Paceline, batch_norm="global"', "one process, all cores"
DDP, COMPILED = "DDP + Gloo", "DDP + Gloo, compiled"
WAYS = {
    OURS: Way("executor", kernels=True),
    GLOBAL: Way("executor", kernels=True, batch_norm="global"),
    "Paceline, kernels=False": Way("executor"),
    "Paceline, parameter server": Way("executor", kernels=True, servers=0),
    "Paceline, parameter server apart": Way("executor", kernels=True, servers=1),
    "Paceline, asynchronous server": Way("executor", kernels=True, servers=0, synchronous=False),
    DDP: Way("ddp", "gloo"),
    COMPILED: Way("ddp", "gloo", compiled=True),
    "DDP + Gloo, fast_kernels": Way("ddp", "gloo", kernels=True),
    'DDP + "paceline" backend': Way("ddp"),
    ONE: Way("one", "gloo"),
}


def run(
    models: Sequence[str], workers: int, turns: int, seconds: float, skipped: Sequence[str], console: Console
) -> Iterator[dict[str, Any]]:
    """Print a table for each model, and yield its rows."""
    names = [name for name in WAYS if name in (OURS, DDP) or not is_named(name, skipped)]
    with (
        console.status("Measuring memory on a tiny model"),
        _contenders(names, "tiny", workers, console) as idle,
    ):
        baseline = {name: contender.memory() for name, contender in idle.items()}
    for model in models:
        with console.status(f"Timing {model}"), _contenders(names, model, workers, console) as contenders:
            timings = interleave({name: each.time for name, each in contenders.items()}, turns, seconds)
            memory = {
                name: each.memory() - baseline.get(name, baseline[OURS]) for name, each in contenders.items()
            }
        rows = [_row(model, name, timings, memory[name]) for name in timings]
        cells = [
            (
                row["contender"],
                f"{1e3 * row['seconds']:.2f}",
                f"{row['spread']:.0%}",
                f"{row['over_ddp']:.2f}x",
                f"{row['memory'] / 2**20:.0f}",
            )
            for row in rows
        ]
        console.print(
            table(
                f"{model}, {workers} workers",
                ("", "ms a step", "spread", "over faster DDP", "peak MiB"),
                cells,
            )
        )
        yield from rows


@contextlib.contextmanager
def _contenders(
    names: Sequence[str], model: str, workers: int, console: Console
) -> Iterator[dict[str, Contender]]:
    contenders: dict[str, Contender] = {}
    with contextlib.ExitStack() as stack:
        for name in names:
            if name == GLOBAL and not all(contenders[OURS].ask("has_batch_norm")):
                continue
            try:
                contender = Contender(
                    "paceline.bench.train_player", (WAYS[name], model, workers), 1 if name == ONE else workers
                )
            except Unavailable as reason:
                if name in (OURS, DDP):
                    raise
                console.print(
                    f"{name} cannot run {model}: {str(reason).strip().splitlines()[-1]}", markup=False
                )
            else:
                contenders[name] = stack.enter_context(contender)
        yield contenders


def _row(model: str, name: str, timings: dict[str, Timing], memory: int) -> dict[str, Any]:
    timing = timings[name]
    (lead,) = versus(
        model if name == OURS else f"{model}, {name.removeprefix(f'{OURS}, ')}", timings, name, DDP, COMPILED
    )
    is_ours = WAYS[name].kernels or WAYS[name].backend == "paceline"
    return {
        "model": model,
        "contender": name,
        "seconds": timing.median,
        "spread": timing.spread,
        "over_ddp": lead["speed"],
        "memory": memory,
        "comparisons": [lead] if is_ours else [],
    }
