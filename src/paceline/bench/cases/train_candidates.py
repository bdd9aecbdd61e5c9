"""The candidates of `paceline bench train`, and how they are started and warmed up."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from paceline.bench.harness.case import OURS
from paceline.bench.harness.pool import Candidate, WorkerPool
from paceline.bench.harness.registry import matches
from paceline.bench.harness.runner import Runner
from paceline.bench.models.catalog import PRETRAINED_MODELS
from paceline.bench.workers.train_config import MAX_WARM_UP_STEPS, StepMode, TrainSetup
from paceline.errors import Unavailable

DDP = "DDP + Gloo"
COMPILED = "DDP + Gloo, compiled"
SINGLE = "one process, all cores"
DDP_CHANNELS_LAST = "DDP + Gloo, channels_last"
SINGLE_CHANNELS_LAST = "one process, channels_last"
PEERS = (DDP, COMPILED, SINGLE, DDP_CHANNELS_LAST, SINGLE_CHANNELS_LAST)

_REQUIRED = (OURS, DDP)  # These cannot be skipped, and the benchmark fails if one does.
_WORKER = "paceline.bench.workers.train:TrainWorker"
_WARM_UP_SECONDS = 2


class TrainCandidate(NamedTuple):
    """One way to make a training step.

    Attributes:
        setup: How its processes train.
        mode: How they make its steps.
        is_variant: Whether a brief run leaves it out.
        needs_layer: A class of `torch.nn`. On a model without one, the candidate would repeat another.
    """

    setup: TrainSetup
    mode: StepMode = StepMode()
    is_variant: bool = False
    needs_layer: str | None = None


_executor = partial(TrainSetup, "executor", kernels=True)
_ddp = partial(TrainSetup, "ddp", backend="gloo")
_single = partial(TrainSetup, "single", backend="gloo")

CANDIDATES = {
    OURS: TrainCandidate(_executor()),
    "Paceline, cost=False": TrainCandidate(_executor(), StepMode(in_order=True)),
    'Paceline, batch_norm="global"': TrainCandidate(
        _executor(batch_norm="global"), needs_layer="BatchNorm2d"
    ),
    "Paceline, channels_last": TrainCandidate(_executor(channels_last=True), needs_layer="Conv2d"),
    "Paceline, kernels=False": TrainCandidate(_executor(kernels=False), is_variant=True),
    "Paceline, parameter server": TrainCandidate(_executor(servers=0), is_variant=True),
    "Paceline, parameter server apart": TrainCandidate(_executor(servers=1), is_variant=True),
    "Paceline, asynchronous server": TrainCandidate(_executor(servers=0, synchronous=False), is_variant=True),
    DDP: TrainCandidate(_ddp()),
    COMPILED: TrainCandidate(_ddp(), StepMode(compiled=True)),
    DDP_CHANNELS_LAST: TrainCandidate(_ddp(channels_last=True), needs_layer="Conv2d"),
    "DDP + Gloo, grouped by length": TrainCandidate(_ddp(), StepMode(grouped=True)),
    "DDP + Gloo, fast_kernels": TrainCandidate(_ddp(kernels=True), is_variant=True),
    'DDP + "paceline" backend': TrainCandidate(_ddp(backend="paceline"), is_variant=True),
    SINGLE: TrainCandidate(_single()),
    SINGLE_CHANNELS_LAST: TrainCandidate(_single(channels_last=True), needs_layer="Conv2d"),
}


def choose(model: str, brief: bool, skip: Sequence[str]) -> list[str]:
    """The names of the candidates to run on a model. `start` drops those that need a layer that it lacks."""
    names = []
    for name, candidate in CANDIDATES.items():
        needs_padding = candidate.mode.grouped or candidate.mode.in_order
        if needs_padding and model not in PRETRAINED_MODELS:
            continue
        if brief and candidate.is_variant:
            continue
        if name in _REQUIRED or not matches(name, skip):
            names.append(name)
    return names


@dataclass
class TrainingJob:
    """Running workers of one setup. They may serve several candidates, which differ only in their modes."""

    pool: WorkerPool
    step_seconds: float = math.inf  # The quickest step of the warm-up.
    warm_up_seconds: float = 0

    def time(self, mode: StepMode, steps: range) -> float:
        """The seconds of one step. If `torch.compile` compiled during these steps, they are made again."""
        seconds = math.inf
        while math.isinf(seconds):
            seconds = self.pool.time(mode, steps)
        return seconds

    def warm_up(self, mode: StepMode) -> None:
        """Make two steps, and more while they are quick. Warm workers need more steps only to compile."""
        if not mode.compiled:
            if self.warm_up_seconds:
                return
            self.pool.time(mode, range(1))
        for step in range(1, MAX_WARM_UP_STEPS):
            seconds = self.pool.time(mode, range(step, step + 1))
            if math.isfinite(seconds):
                self.step_seconds = min(self.step_seconds, seconds)
                self.warm_up_seconds += seconds
            if self.warm_up_seconds > _WARM_UP_SECONDS:
                break
        self.pool.call("freeze_objects")


@contextlib.contextmanager
def start(
    runner: Runner, names: Sequence[str], model: str, workers: int, share_jobs: bool
) -> Iterator[dict[str, TrainingJob]]:
    """Keep a warm job running for each of these candidates that can train the model.

    With `share_jobs`, candidates of one setup have one job. That saves memory, but mixes their use of it.
    """
    groups: dict[TrainSetup | str, list[str]] = {}
    for name in names:
        key = CANDIDATES[name].setup if share_jobs else name
        groups.setdefault(key, []).append(name)
    jobs: dict[str, TrainingJob] = {}
    with contextlib.ExitStack() as stack:
        for group in groups.values():
            layer = CANDIDATES[group[0]].needs_layer
            if layer is None or all(jobs[OURS].pool.call("has_layer", layer)):
                with runner.console.status(f"Warming up {group[0]} on {model}"):
                    jobs |= _start_job(runner, group, model, workers, stack)
        yield jobs


def _start_job(
    runner: Runner, names: list[str], model: str, workers: int, stack: contextlib.ExitStack
) -> dict[str, TrainingJob]:
    """Start one job for candidates of one setup. If one of them fails, start again without that one."""
    if not names:
        return {}
    name = names[0]  # The one to blame for a failure.
    setup = CANDIDATES[name].setup
    ranks = 1 if setup.kind == "single" else workers
    candidate = Candidate(_WORKER, args=(setup, model, workers), ranks=ranks)
    try:
        with contextlib.ExitStack() as attempt:
            job = TrainingJob(attempt.enter_context(candidate.start()))
            for name in names:
                job.warm_up(CANDIDATES[name].mode)
            stack.push(attempt.pop_all())
    except Unavailable as reason:
        if name in _REQUIRED:
            raise
        *_, last_line = str(reason).strip().splitlines()
        runner.console.print(f"{name} cannot run {model}: {last_line}", markup=False)
        return _start_job(runner, [other for other in names if other != name], model, workers, stack)
    return dict.fromkeys(names, job)
