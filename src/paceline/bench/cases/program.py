"""`paceline bench program`: captured programs beside eager PyTorch, and two workers beside one."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

from paceline.bench.harness.columns import table
from paceline.bench.harness.pool import interleave, scratch_folder, summary, versus
from paceline.bench.harness.worker import seconds_each
from paceline.bench.models import networks
from paceline.program.program import Program
from paceline.program.transpiler import transpile

# Each contender's function of the input, and PyTorch's threads for it in this process. The last is compared.
Contenders = dict[str, tuple[Callable[[Tensor], Tensor], int]]


class Towers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.left, self.right = (networks.mlp(*[width] * 5) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return (self.left(x) * self.right(x)).sum(1)


class Chain(nn.Module):
    """With no submodules, whose calls a program would save. `operand` is a number or a tensor."""

    def __init__(self, operand: Any) -> None:
        super().__init__()
        self.operand = operand

    def forward(self, x: Tensor) -> Tensor:
        operand = self.operand
        for _ in range(25):
            x = torch.tanh(x * operand + x).relu()
        return x


def _branches(rows: int, width: int, _: contextlib.ExitStack) -> tuple[Tensor, Contenders]:
    module, x = Towers(width), torch.randn(rows, width)
    return x, {
        "eager, 1 thread": (module, 1),
        "eager, 2 threads in each operation": (module, 2),
        "program, 1 scheduler thread": (Program.capture(module, x, threads=1), 1),
        "program, 2 scheduler threads": (Program.capture(module, x, threads=2), 1),
    }


def _small(make: Callable[[], nn.Module], _: contextlib.ExitStack) -> tuple[Tensor, Contenders]:
    module, x = make(), torch.randn(4, 16)
    return x, {
        "eager": (module, 1),
        "torch.export's module": (torch.export.export(module, (x,)).module(), 1),
        "program": (Program.capture(module, x, threads=2), 1),
    }


def _transpiled(stack: contextlib.ExitStack) -> tuple[Tensor, Contenders]:
    module, x = networks.ViT(32, 4, 192, 3, 6, 10).eval(), torch.randn(32, 3, 32, 32)
    master, worker = transpile(Program.capture(module, x))
    worker.save(file := f"{stack.enter_context(scratch_folder())}/program")
    command, outputs = [sys.executable, "-m", "paceline", "serve", file, "--threads", "1"], list[Any]()
    for _ in range(2):
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.terminate)
        outputs.append(process.stdout)
    workers = [output.readline().strip() for output in outputs]
    return x, {
        "eager, 1 thread": (module, 1),
        "eager, 2 threads in each operation": (module, 2),
        "1 worker of 1 thread": (partial(master, workers=workers[:1]), 1),
        "2 workers of 1 thread": (partial(master, workers=workers), 1),
    }


CASES: dict[str, dict[str, Callable[[contextlib.ExitStack], tuple[Tensor, Contenders]]]] = {
    "branches": {
        "Two towers of width 1,024, 256 rows": partial(_branches, 256, 1024),
        "Two towers of width 256, 64 rows": partial(_branches, 64, 256),
    },
    "chain": {
        "100 small operations on tensors": partial(_small, lambda: Chain(torch.rand(16))),
        "100 small operations, 25 with a number": partial(_small, lambda: Chain(0.5)),
        "A perceptron of 10 small layers": partial(_small, lambda: networks.mlp(*[16] * 11)),
    },
    "transpile": {"A vision transformer, 32 images": _transpiled},
}


def run(cases: Sequence[str], turns: int, seconds: float, console: Console) -> Iterator[dict[str, Any]]:
    """Print a table and yield a row for each model."""
    for title, make in (model for case in cases for model in CASES[case].items()):
        with contextlib.ExitStack() as stack, console.status(title):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            x, contenders = make(stack)
            stack.enter_context(torch.no_grad())
            expected, *others = (function(x) for function, _ in contenders.values())
            torch.testing.assert_close(others, [expected] * len(others))
            timers = {name: partial(_time, *contender, x) for name, contender in contenders.items()}
            timings = interleave(timers, turns, seconds)
        *_, last = timings
        speed = {name: timings[last].speed_over(timing) for name, timing in timings.items()}
        cells = [
            (name, f"{1e6 * timing.median:,.0f}", f"{timing.spread:.0%}", f"{speed[name]:.2f}x")
            for name, timing in timings.items()
        ]
        console.print(table(title, ("", "microseconds", "spread", "speed of the last"), cells))
        peers = [name for name in timings if name.startswith(("eager", "torch"))]
        comparisons = versus(title, timings, last, *peers)
        yield {"model": title, **summary(timings), "speed": speed, "comparisons": comparisons}


def _time(function: Callable[[Tensor], Tensor], threads: int, x: Tensor, repeats: int) -> float:
    torch.set_num_threads(threads)
    function(x)
    return seconds_each(partial(function, x), repeats)
