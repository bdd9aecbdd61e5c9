"""What `paceline bench program` times: models, and the ways to run each. Paceline's best way comes last."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import paceline
from paceline.bench.harness.pool import scratch_folder
from paceline.bench.harness.timing import Timer
from paceline.bench.harness.worker import seconds_per_call
from paceline.bench.models import networks


class Inference(NamedTuple):
    """One way to run a model: a function of its input, and the threads that PyTorch has in this process."""

    function: Callable[[Tensor], Tensor]
    threads: int = 1

    def time(self, x: Tensor, calls: int) -> float:
        """The seconds of one call on `x`, after one that is not timed."""
        torch.set_num_threads(self.threads)
        self.function(x)
        return seconds_per_call(partial(self.function, x), calls)


Prepared = tuple[Tensor, dict[str, Inference]]  # A model's input, and its candidates by name.
PrepareModel = Callable[[contextlib.ExitStack], Prepared]  # Its clean-up goes on the stack.


@contextlib.contextmanager
def timers(prepare: PrepareModel) -> Iterator[dict[str, Timer]]:
    """Prepare a model, check that all its candidates give one result, and give a timer for each."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        x, candidates = prepare(stack)
        stack.enter_context(torch.no_grad())
        expected, *others = (candidate.function(x) for candidate in candidates.values())
        torch.testing.assert_close(others, [expected] * len(others))
        yield {name: partial(candidate.time, x) for name, candidate in candidates.items()}


class _Towers(nn.Module):
    """Two perceptrons that can run side by side."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.left = networks.mlp(*[width] * 5)
        self.right = networks.mlp(*[width] * 5)

    def forward(self, x: Tensor) -> Tensor:
        """The dot products of their outputs."""
        return (self.left(x) * self.right(x)).sum(1)


class _SmallOperations(nn.Module):
    """A chain of 100 operations. It has no submodules, whose calls a program would save."""

    def __init__(self, operand: Tensor | float) -> None:
        super().__init__()
        self.operand = operand

    def forward(self, x: Tensor) -> Tensor:
        """Run the chain."""
        operand = self.operand
        for _ in range(25):
            x = torch.tanh(x * operand + x).relu()
        return x


def _branches(rows: int, width: int, _stack: contextlib.ExitStack) -> Prepared:
    module = _Towers(width)
    x = torch.randn(rows, width)
    return x, {
        "eager, 1 thread": Inference(module),
        "eager, 2 threads in each operation": Inference(module, threads=2),
        "program, 1 scheduler thread": Inference(paceline.Program.capture(module, x, threads=1)),
        "program, 2 scheduler threads": Inference(paceline.Program.capture(module, x, threads=2)),
    }


def _small(make: Callable[[], nn.Module], _stack: contextlib.ExitStack) -> Prepared:
    module = make()
    x = torch.randn(4, 16)
    return x, {
        "eager": Inference(module),
        "torch.export's module": Inference(torch.export.export(module, (x,)).module()),
        "program": Inference(paceline.Program.capture(module, x, threads=2)),
    }


def _transpiled(stack: contextlib.ExitStack) -> Prepared:
    module = networks.ViT(size=32, patch=4, width=192, heads=3, depth=6, classes=10).eval()
    x = torch.randn(32, 3, 32, 32)
    master, worker = paceline.transpile(paceline.Program.capture(module, x))
    path = f"{stack.enter_context(scratch_folder())}/program"
    worker.save(path)
    command = [sys.executable, "-m", "paceline", "serve", path, "--threads", "1"]
    outputs = []
    for _ in range(2):
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.terminate)
        assert process.stdout
        outputs.append(process.stdout)
    addresses = [output.readline().strip() for output in outputs]
    return x, {
        "eager, 1 thread": Inference(module),
        "eager, 2 threads in each operation": Inference(module, threads=2),
        "1 worker of 1 thread": Inference(partial(master, workers=addresses[:1])),
        "2 workers of 1 thread": Inference(partial(master, workers=addresses)),
    }


# By the command's argument, and then by title.
MODELS: dict[str, dict[str, PrepareModel]] = {
    "branches": {
        "Two towers of width 1,024, 256 rows": partial(_branches, 256, 1024),
        "Two towers of width 256, 64 rows": partial(_branches, 64, 256),
    },
    "chain": {
        "100 small operations on tensors": partial(_small, lambda: _SmallOperations(torch.rand(16))),
        "100 small operations, 25 with a number": partial(_small, lambda: _SmallOperations(0.5)),
        "A perceptron of 10 small layers": partial(_small, lambda: networks.mlp(*[16] * 11)),
    },
    "transpile": {"A vision transformer, 32 images": _transpiled},
}
