"""The contenders of `paceline bench train`, and how they are started and warmed up."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Console

from paceline.bench.harness.pool import Contender, is_named
from paceline.bench.models import PRETRAINED
from paceline.bench.workers.train import MAX_WARM_UP_STEPS, Mode, Way
from paceline.errors import Unavailable

_WARM_UP_SECONDS = 2


class Entry(NamedTuple):
    """What a row of the table runs. A brief run leaves out the variants."""

    way: Way
    mode: Mode = Mode()
    is_variant: bool = False
    needs: str | None = None  # A layer of `torch.nn` without which the row would repeat another.


OURS = "Paceline"
DDP = "DDP + Gloo"
COMPILED = "DDP + Gloo, compiled"
ONE = "one process, all cores"
DDP_CHANNELS_LAST = "DDP + Gloo, channels_last"
ONE_CHANNELS_LAST = "one process, channels_last"
PEERS = (DDP, COMPILED, ONE, DDP_CHANNELS_LAST, ONE_CHANNELS_LAST)

_EXECUTOR = Way("executor", kernels=True)
_DDP = Way("ddp", "gloo")
ENTRIES = {
    OURS: Entry(_EXECUTOR),
    "Paceline, cost=False": Entry(_EXECUTOR, Mode(in_order=True)),
    'Paceline, batch_norm="global"': Entry(_EXECUTOR._replace(batch_norm="global"), needs="BatchNorm2d"),
    "Paceline, channels_last": Entry(_EXECUTOR._replace(channels_last=True), needs="Conv2d"),
    "Paceline, kernels=False": Entry(Way("executor"), is_variant=True),
    "Paceline, parameter server": Entry(_EXECUTOR._replace(servers=0), is_variant=True),
    "Paceline, parameter server apart": Entry(_EXECUTOR._replace(servers=1), is_variant=True),
    "Paceline, asynchronous server": Entry(_EXECUTOR._replace(servers=0, synchronous=False), is_variant=True),
    DDP: Entry(_DDP),
    COMPILED: Entry(_DDP, Mode(compiled=True)),
    DDP_CHANNELS_LAST: Entry(_DDP._replace(channels_last=True), needs="Conv2d"),
    "DDP + Gloo, grouped by length": Entry(_DDP, Mode(grouped=True)),
    "DDP + Gloo, fast_kernels": Entry(_DDP._replace(kernels=True), is_variant=True),
    'DDP + "paceline" backend': Entry(Way("ddp"), is_variant=True),
    ONE: Entry(Way("one", "gloo")),
    ONE_CHANNELS_LAST: Entry(Way("one", "gloo", channels_last=True), needs="Conv2d"),
}


def chosen(model: str, brief: bool, skipped: Sequence[str]) -> list[str]:
    """The names of the entries that run on a model."""
    names = []
    for name, entry in ENTRIES.items():
        if (entry.mode.grouped or entry.mode.in_order) and model not in PRETRAINED:
            continue
        if brief and entry.is_variant:
            continue
        if name in (OURS, DDP) or not is_named(name, skipped):
            names.append(name)
    return names


@dataclass
class Trainer:
    """A contender's processes, which may serve several entries that differ only in their modes."""

    contender: Contender
    step_seconds: float = math.inf  # The least of the warm-up.
    warm_up_seconds: float = 0

    def time(self, mode: Mode, steps: range) -> float:
        """Seconds a step. A turn in which `torch.compile` compiled is taken again."""
        seconds = math.inf
        while math.isinf(seconds):
            seconds = self.contender.time(mode, steps)
        return seconds

    def warm_up(self, mode: Mode) -> None:
        """Two steps, and more while they are quick. Warm processes need more only to compile."""
        if not mode.compiled:
            if self.warm_up_seconds:
                return
            self.contender.time(mode, range(1))
        for step in range(1, MAX_WARM_UP_STEPS):
            seconds = self.contender.time(mode, range(step, step + 1))
            if math.isfinite(seconds):
                self.step_seconds = min(self.step_seconds, seconds)
                self.warm_up_seconds += seconds
            if self.warm_up_seconds > _WARM_UP_SECONDS:
                break
        self.contender.ask("freeze_objects")


@contextlib.contextmanager
def started(
    names: Sequence[str], model: str, workers: int, shared: bool, console: Console
) -> Iterator[dict[str, Trainer]]:
    """The warm trainer of each entry that can run. With `shared`, entries of one way have one trainer."""
    groups: dict[Way | str, list[str]] = {}
    for name in names:
        groups.setdefault(ENTRIES[name].way if shared else name, []).append(name)
    trainers: dict[str, Trainer] = {}
    with contextlib.ExitStack() as stack:
        for group in groups.values():
            layer = ENTRIES[group[0]].needs
            if layer is None or all(trainers[OURS].contender.ask("has_layer", layer)):
                trainers |= _start(group, model, workers, stack, console)
        yield trainers


def _start(
    names: list[str], model: str, workers: int, stack: contextlib.ExitStack, console: Console
) -> dict[str, Trainer]:
    """One trainer for entries of one way. If one of them fails, it starts again without that one."""
    if not names:
        return {}
    name = names[0]
    way = ENTRIES[name].way
    ranks = 1 if way.kind == "one" else workers
    try:
        with contextlib.ExitStack() as attempt:
            contender = Contender("paceline.bench.workers.train", (way, model, workers), ranks)
            trainer = Trainer(attempt.enter_context(contender))
            for name in names:
                trainer.warm_up(ENTRIES[name].mode)
            stack.push(attempt.pop_all())
    except Unavailable as reason:
        if name in (OURS, DDP):
            raise
        console.print(f"{name} cannot run {model}: {str(reason).strip().splitlines()[-1]}", markup=False)
        return _start([other for other in names if other != name], model, workers, stack, console)
    return dict.fromkeys(names, trainer)
