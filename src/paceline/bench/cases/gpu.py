"""`paceline bench gpu`: each part of Paceline on GPUs, beside what it replaces."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import click

from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio
from paceline.bench.harness.columns import Printout, as_ratio, column
from paceline.bench.harness.pool import Pools
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timings
from paceline.bench.models.catalog import DEFAULT_MODELS
from paceline.errors import Unavailable


def _median_milliseconds(samples: Sequence[float]) -> str:
    return f"{1e3 * statistics.median(samples):.3f} ms"


_COLUMNS = (
    column("", "case"),
    column(OURS, "ours", format=_median_milliseconds),
    column("Peer", "theirs", format=_median_milliseconds),
    column("Which is", "peer"),
    column("Speed", "comparisons", format=lambda comparisons: as_ratio(comparisons[0]["speed"])),
    column("Target", "target", format="{}x".format),
)


@benchmark()
@click.argument("models", nargs=-1, type=click.Choice(DEFAULT_MODELS))
def gpu(runner: Runner, models: Sequence[str]) -> list[Row]:
    """Time a step beside DDP on NCCL, CUDA graphs, the nccl store and compression, on all visible GPUs."""
    import paceline.gpu
    from paceline.bench.workers import gpu as timed

    if not paceline.gpu.count():
        raise Unavailable("PyTorch sees no GPU here")
    cases = [
        _GpuCase(name=f"a step of {model}", run=partial(timed.time_training, model), target=1)
        for model in dict.fromkeys(models or DEFAULT_MODELS)
    ]
    cases += [
        _GpuCase(name="a small captured model", run=timed.time_cuda_graph, target=2),
        _GpuCase(name="pushes of ResNet-50's gradients", run=timed.time_pushes, target=2),
        _GpuCase(name="two-bit compression of 64 MiB", run=timed.time_compression, target=3),
    ]
    return runner.run({}, cases, Printout(timed.describe_machine(), _COLUMNS))


@dataclass(kw_only=True)
class _GpuCase(BenchmarkCase):
    """A case that `run(repetitions)` times beside one peer. `target` is the speed that we aim for."""

    run: Callable[[int], Timings]
    target: int

    def time(self, pools: Pools, repetitions: int) -> Timings:
        """Time the case in this process, or in a job that it launches."""
        return self.run(repetitions)

    def row(self, timings: Timings) -> Row:
        """Both candidates' seconds in every repetition, and the target."""
        (peer,) = timings.keys() - {OURS}
        return {
            "case": self.name,
            "peer": peer,
            "ours": timings[OURS].samples,
            "theirs": timings[peer].samples,
            "target": self.target,
            "comparisons": Ratio(self.name, OURS, [peer]).comparisons(timings),
        }
