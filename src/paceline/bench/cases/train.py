"""`paceline bench train`: the time of a training step, beside DDP and beside one process on all cores."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table

from paceline.bench.cases.train_candidates import (
    DDP,
    ENTRIES,
    OURS,
    PEERS,
    Trainer,
    chosen,
    started,
)
from paceline.bench.figures import cpu_name
from paceline.bench.harness import fma_peak
from paceline.bench.harness.columns import in_milliseconds, table
from paceline.bench.harness.pool import Row, Timing, joined, speeds, take_turns, versus
from paceline.bench.models import PRETRAINED, flops, load
from paceline.bench.workers.train import MAX_WARM_UP_STEPS


class Schedule(NamedTuple):
    """How long a model is timed. A turn has `steps` steps, or else as many as take DDP `seconds`."""

    turns: int
    seconds: float
    steps: int | None

    def steps_of_turns(self, step_seconds: float) -> list[range]:
        """The steps' numbers, which choose their batches. They follow those of the warm-up."""
        count = self.steps or max(1, round(self.seconds / step_seconds))
        starts = range(MAX_WARM_UP_STEPS, MAX_WARM_UP_STEPS + self.turns * count, count)
        return [range(start, start + count) for start in starts]


def run(
    models: Sequence[str],
    workers: int,
    schedule: Schedule,
    brief: bool | None,
    skipped: Sequence[str],
    console: Console,
) -> Iterator[Row]:
    """Print a table for each model, and yield its rows. By default only pretrained models are `brief`."""
    peak_flops = fma_peak.measure()
    console.print(
        f"{cpu_name()}, {fma_peak.VECTOR_BITS}-bit vectors, FMA peak {peak_flops / 1e9:,.0f} GFLOP/s"
    )
    baseline: dict[str, int] = {}
    for model in models:
        is_brief = model in PRETRAINED if brief is None else brief
        names = chosen(model, is_brief, skipped)
        with console.status(f"Timing {model}"):
            if not is_brief and not baseline:
                with started(chosen("tiny", False, skipped), "tiny", workers, False, console) as trainers:
                    baseline = _memory(trainers)
            with started(names, model, workers, is_brief, console) as trainers:
                turns = schedule.steps_of_turns(trainers[DDP].step_seconds)
                timings = _time(trainers, turns)
                memory = {} if is_brief else _memory(trainers)
            count = flops.counter(load(model), workers)
            operations = [statistics.mean(map(count, steps)) for steps in turns]
        rows = []
        for name in timings:
            row = _row(model, name, timings) | _use_of_peak(operations, timings[name], peak_flops)
            row["steps"] = len(turns[0])
            if memory:
                row["memory"] = memory[name] - baseline.get(name, baseline[OURS])
            rows.append(row)
        console.print(_table(f"{model}, {workers} workers", rows))
        yield from rows


def _time(trainers: Mapping[str, Trainer], turns: Sequence[range]) -> dict[str, Timing]:
    """Every entry goes through the same steps in its turn."""
    coming = {name: iter(turns) for name in trainers}

    def take_turn(name: str) -> float:
        return trainers[name].time(ENTRIES[name].mode, next(coming[name]))

    samples = take_turns({name: partial(take_turn, name) for name in trainers}, len(turns))
    return {name: Timing(seconds) for name, seconds in samples.items()}


def _memory(trainers: Mapping[str, Trainer]) -> dict[str, int]:
    return {name: trainer.contender.memory() for name, trainer in trainers.items()}


def _row(model: str, name: str, timings: dict[str, Timing]) -> Row:
    case = model if name == OURS else f"{model}, {name.removeprefix(f'{OURS}, ')}"
    leads = {"fastest": versus(case, timings, name, *PEERS), "ddp": versus(case, timings, name, DDP)}
    way = ENTRIES[name].way
    is_ours = way.kernels or way.backend == "paceline"
    return {
        "model": model,
        "contender": name,
        "seconds": timings[name].median,
        "spread": timings[name].spread,
        "turns": timings[name].turns,
        **{f"over_{peer}": speed for peer, speed in speeds(leads).items()},
        "comparisons": joined(leads) if is_ours else [],
    }


def _use_of_peak(operations: Sequence[float], timing: Timing, peak_flops: float) -> Row:
    """A row's fields on the FMA peak, from the operations of a step in each turn."""
    rates = [count / seconds for count, seconds in zip(operations, timing.turns, strict=True)]
    return {
        "of_peak": statistics.median(rates) / peak_flops,
        "peak_flops": peak_flops,
        "vector_bits": fma_peak.VECTOR_BITS,
    }


def _table(title: str, rows: Sequence[Row]) -> Table:
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "contender": ("", str),
        "seconds": ("ms a step", in_milliseconds),
        "spread": ("spread", "{:.0%}".format),
        "over_fastest": ("over fastest peer", "{:.2f}x".format),
        "over_ddp": ("over DDP", "{:.2f}x".format),
        "of_peak": ("of FMA peak", "{:.0%}".format),
    }
    if "memory" in rows[0]:
        columns["memory"] = ("peak MiB", lambda count: f"{count / 2**20:.0f}")
    cells = [[show(row[field]) for field, (_, show) in columns.items()] for row in rows]
    return table(title, [heading for heading, _ in columns.values()], cells)
