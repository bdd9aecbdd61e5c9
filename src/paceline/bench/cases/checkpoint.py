"""`paceline bench checkpoint`: saving over an earlier checkpoint, and loading from the page cache."""

from collections.abc import Sequence
from typing import NamedTuple

import click

from paceline.bench.harness import options
from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio
from paceline.bench.harness.columns import Printout, as_ratio, column
from paceline.bench.harness.pool import Candidate, scratch_folder
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner

TORCH = "torch"
_WORKER = "paceline.bench.workers.checkpoint:CheckpointWorker"
_REPETITION_SECONDS = 0.15


class _ModelSize(NamedTuple):
    """A model of so many tensors, of `nbytes` each."""

    tensors: int
    nbytes: int

    def __str__(self) -> str:
        return f"{self.tensors:,} tensors of {self.nbytes:,} bytes"


_MODELS = {
    "small": _ModelSize(tensors=16, nbytes=62_500),
    "large": _ModelSize(tensors=125, nbytes=4_000_000),
    "many": _ModelSize(tensors=5000, nbytes=256),
}
_COLUMNS = (
    column("model", "model", format=lambda model: str(_MODELS[model])),
    column("call", "call"),
    column(OURS, "seconds", OURS, format=lambda seconds: f"{1e3 * seconds:,.1f}"),
    column(TORCH, "seconds", TORCH, format=lambda seconds: f"{1e3 * seconds:,.1f}"),
    column("over torch", "over_torch", format=as_ratio),
)


@benchmark()
@click.argument("models", nargs=-1, type=click.Choice(list(_MODELS)))
@click.option("-n", "--ranks", default=2, type=click.IntRange(1), show_default=True)
@options.folder
def checkpoint(runner: Runner, models: Sequence[str], ranks: int, folder: str) -> list[Row]:
    """Time save and load beside torch.save, with an fsync, and torch.load."""
    models = models or list(_MODELS)
    cases = [_case(model, call) for model in models for call in ("save", "load")]
    with scratch_folder(folder) as scratch:
        candidates = {
            OURS: Candidate(_WORKER, args=(True, f"{scratch}/{OURS}"), ranks=ranks),
            TORCH: Candidate(_WORKER, args=(False, f"{scratch}/{TORCH}"), ranks=ranks),
        }
        return runner.run(candidates, cases, Printout(f"{ranks} ranks, milliseconds", _COLUMNS))


def _case(model: str, call: str) -> BenchmarkCase:
    name = f"{call}, {_MODELS[model]}"
    return BenchmarkCase(
        name=name,
        seconds=_REPETITION_SECONDS,
        prepare_args=_MODELS[model] if call == "save" else None,  # A load reads what the save has left.
        time_args=(call,),
        fields={"model": model, "call": call},
        ratios={"over_torch": Ratio(name, OURS, [TORCH])},
    )
