"""Programs, beside `torch.export` and eager PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import paceline
from paceline.bench.workers.calls.pairs import WIDTH, Calls, Layers, case
from paceline.bench.workers.checkpoint import save_durably

_by_layers = partial(case, unit="layers", small=1, large=3)


def _captured(is_ours: bool, model: Layers, x: Tensor) -> Any:
    if is_ours:
        return paceline.Program.capture(model, x)
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def _save(is_ours: bool, program: Any) -> None:
    if is_ours:
        program.save("program.pt2")
    else:
        save_durably(program, "program.pt2", torch.export.save)


def _load(is_ours: bool) -> Any:
    return paceline.Program.load("program.pt2") if is_ours else torch.export.load("program.pt2").module()


@_by_layers("Program: capture and run once", "torch.export")
def _capture(is_ours: bool, layers: int) -> Calls:
    model, x = Layers(layers), torch.randn(13, WIDTH)
    yield lambda: (_captured(True, model, x) if is_ours else _captured(False, model, x).module())(x)


@_by_layers("Program: save", "torch.export.save")
def _saving(is_ours: bool, layers: int) -> Calls:
    program = _captured(is_ours, Layers(layers), x := torch.randn(13, WIDTH))
    yield partial(_save, is_ours, program), lambda: _load(is_ours)(x)


@_by_layers("Program: load and run once", "torch.export.load")
def _loading(is_ours: bool, layers: int) -> Calls:
    _save(is_ours, _captured(is_ours, Layers(layers), x := torch.randn(13, WIDTH)))
    yield lambda: _load(is_ours)(x)


@_by_layers("Program: forward and backward", "eager", large=11)
def _training(is_ours: bool, layers: int) -> Calls:
    model, x = Layers(layers), torch.randn(13, WIDTH)
    run, parameters = _captured(True, model, x) if is_ours else model, list(model.parameters())
    yield lambda: torch.autograd.grad(run(x).mean(), parameters)


@_by_layers("Program: transpile, serve and call once", "torch.export's module", large=7)
def _transpile(is_ours: bool, layers: int) -> Calls:
    program = _captured(is_ours, Layers(layers), x := torch.randn(13, WIDTH))

    def ours() -> Tensor:
        master, worker = paceline.transpile(program)
        with worker.serve() as service:
            return master(x, workers=[service.address])

    yield ours if is_ours else lambda: program.module()(x)
