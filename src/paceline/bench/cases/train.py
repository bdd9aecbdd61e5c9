"""`paceline bench train`: the time of a training step, beside DDP and beside one process on all cores."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import click

from paceline.bench.cases import train_candidates
from paceline.bench.cases.train_candidates import CANDIDATES, DDP, PEERS, TrainingJob
from paceline.bench.harness import options
from paceline.bench.harness.case import OURS, BenchmarkCase, Ratio, evaluate
from paceline.bench.harness.columns import Printout, as_percent, as_ratio, column, in_milliseconds
from paceline.bench.harness.pool import Pools
from paceline.bench.harness.registry import Row, benchmark
from paceline.bench.harness.runner import Runner
from paceline.bench.harness.timing import Timing, Timings, alternate
from paceline.bench.models.catalog import ALL_MODELS, DEFAULT_MODELS, PRETRAINED_MODELS, load
from paceline.bench.workers.train_config import MAX_WARM_UP_STEPS

_COLUMNS = (
    column("", "contender"),
    column("ms a step", "seconds", format=in_milliseconds),
    column("spread", "spread", format=as_percent),
    column("over fastest peer", "over_fastest", format=as_ratio),
    column("over DDP", "over_ddp", format=as_ratio),
    column("of FMA peak", "of_peak", format=as_percent),
    column("peak MiB", "memory", format=lambda nbytes: f"{nbytes / 2**20:.0f}"),
)


class StepSchedule(NamedTuple):
    """How long a model is timed. A repetition has `steps` steps, or else as many as take DDP `seconds`."""

    repetitions: int
    seconds: float
    steps: int | None

    def step_numbers(self, ddp_step_seconds: float) -> list[range]:
        """The numbers of each repetition's steps, which choose their batches. They follow the warm-up's."""
        count = self.steps or max(1, round(self.seconds / ddp_step_seconds))
        starts = (MAX_WARM_UP_STEPS + repetition * count for repetition in range(self.repetitions))
        return [range(start, start + count) for start in starts]


@benchmark()
@click.argument("models", nargs=-1, type=click.Choice([*ALL_MODELS, "all"]))
@click.option("-n", "--workers", default=2, type=click.IntRange(1), show_default=True)
@click.option(
    "--seconds", default=0.6, type=click.FloatRange(0), show_default=True, help="Of a repetition of DDP."
)
@click.option("--steps", type=click.IntRange(1), help="Of each repetition, in place of --seconds.")
@click.option(
    "--brief/--full",
    default=None,
    help="Only Paceline and its peers, or also its variants and memory. Default: brief on pretrained models.",
)
@options.skip
def train(
    runner: Runner,
    models: Sequence[str],
    workers: int,
    seconds: float,
    steps: int | None,
    brief: bool | None,
    skip: Sequence[str],
) -> list[Row]:
    """Time a training step beside DDP and one process. By default on the first four models.

    The last six are pretrained, and are downloaded from Hugging Face.
    """
    from paceline.bench.figures import cpu_name
    from paceline.bench.harness import fma_peak

    if "all" in models:
        models = ALL_MODELS
    schedule = StepSchedule(runner.repetitions, seconds, steps)
    peak_flops = fma_peak.measure()
    runner.console.print(
        f"{cpu_name()}, {fma_peak.VECTOR_BITS}-bit vectors, FMA peak {peak_flops / 1e9:,.0f} GFLOP/s"
    )
    idle_memory: dict[str, int] = {}
    rows = []
    for model in models or DEFAULT_MODELS:
        is_brief = model in PRETRAINED_MODELS if brief is None else brief
        if not is_brief and not idle_memory:
            idle_memory = _idle_memory(runner, workers, skip)
        names = train_candidates.choose(model, is_brief, skip)
        with train_candidates.start(runner, names, model, workers, share_jobs=is_brief) as jobs:
            numbers = schedule.step_numbers(jobs[DDP].step_seconds)
            case = _TrainCase(
                name=model, jobs=jobs, step_numbers=numbers, idle_memory=None if is_brief else idle_memory
            )
            measured = runner.measure([case], pools={})
        with runner.console.status(f"Counting the operations of {model}"):
            operations = _operations_per_step(model, workers, numbers)
        for row in measured:
            rates = [count / taken for count, taken in zip(operations, row["turns"], strict=True)]
            row["of_peak"] = statistics.median(rates) / peak_flops
            row["peak_flops"] = peak_flops
            row["vector_bits"] = fma_peak.VECTOR_BITS
        runner.print(Printout(f"{model}, {workers} workers", _COLUMNS), measured)
        rows += measured
    return rows


def _idle_memory(runner: Runner, workers: int, skip: Sequence[str]) -> dict[str, int]:
    """Each candidate's bytes on a tiny model, which are those of its libraries and not of training."""
    names = train_candidates.choose("tiny", brief=False, skip=skip)
    with train_candidates.start(runner, names, "tiny", workers, share_jobs=False) as jobs:
        return {name: job.pool.memory() for name, job in jobs.items()}


def _operations_per_step(model: str, workers: int, step_numbers: Sequence[range]) -> list[float]:
    """The mean floating-point operations of a step, in each repetition."""
    from paceline.bench.models import flops

    count = flops.counter(load(model), workers)
    return [statistics.mean(map(count, steps)) for steps in step_numbers]


@dataclass(kw_only=True)
class _TrainCase(BenchmarkCase):
    """One model, on which all candidates make the same steps in each repetition.

    Attributes:
        jobs: The warm job of each candidate.
        step_numbers: The steps of each repetition.
        idle_memory: What to subtract from each candidate's memory. With None, memory is not measured.
    """

    jobs: Mapping[str, TrainingJob]
    step_numbers: Sequence[range]
    idle_memory: Mapping[str, int] | None = None

    def measure(self, pools: Pools, repetitions: int) -> list[Row]:
        """A row for each candidate."""
        timings = self.time(pools, repetitions)
        return [self._candidate_row(name, timings) for name in timings]

    def time(self, pools: Pools, repetitions: int) -> Timings:
        """Time the jobs, which are warm already and need no calibration."""
        upcoming = {name: iter(self.step_numbers) for name in self.jobs}

        def time_next_steps(name: str) -> float:
            return self.jobs[name].time(CANDIDATES[name].mode, next(upcoming[name]))

        samples = alternate({name: partial(time_next_steps, name) for name in self.jobs}, repetitions)
        return {name: Timing(seconds) for name, seconds in samples.items()}

    def _candidate_row(self, name: str, timings: Timings) -> Row:
        label = self.name if name == OURS else f"{self.name}, {name.removeprefix(f'{OURS}, ')}"
        ratios = {"over_fastest": Ratio(label, name, PEERS), "over_ddp": Ratio(label, name, [DDP])}
        speeds, comparisons = evaluate(ratios, timings)
        setup = CANDIDATES[name].setup
        uses_paceline = setup.kernels or setup.backend == "paceline"
        row = {
            "model": self.name,
            "contender": name,  # This key and "turns" are those of the stored format.
            "seconds": timings[name].median,
            "spread": timings[name].spread,
            "turns": timings[name].samples,
            **speeds,
            "comparisons": comparisons if uses_paceline else [],
            "steps": len(self.step_numbers[0]),
        }
        if self.idle_memory:
            # A candidate that needs a layer has not run on the tiny model.
            idle = self.idle_memory.get(name, self.idle_memory[OURS])
            row["memory"] = self.jobs[name].pool.memory() - idle
        return row
