"""Programs, beside `torch.export` and eager PyTorch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import paceline
from paceline.bench.models.networks import TINY_WIDTH, TinyLayers
from paceline.bench.workers.calls.pairs import Calls, CallWithEffect, pair
from paceline.bench.workers.checkpoint import save_durably

_by_layers = partial(pair, unit="layers", small=1, large=3)


def _captured(is_ours: bool, model: TinyLayers, x: Tensor) -> Any:
    if is_ours:
        return paceline.Program.capture(model, x)
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def _program_and_input(is_ours: bool, layers: int) -> tuple[Any, Tensor]:
    model = TinyLayers(layers)
    x = torch.randn(13, TINY_WIDTH)
    return _captured(is_ours, model, x), x


def _save(is_ours: bool, program: Any) -> None:
    if is_ours:
        program.save("program.pt2")
    else:
        save_durably(program, "program.pt2", torch.export.save)


def _load(is_ours: bool) -> Any:
    return paceline.Program.load("program.pt2") if is_ours else torch.export.load("program.pt2").module()


@_by_layers("Program: capture and run once", peer="torch.export")
def _capture(is_ours: bool, layers: int) -> Calls:
    model = TinyLayers(layers)
    x = torch.randn(13, TINY_WIDTH)
    if is_ours:
        yield lambda: _captured(is_ours, model, x)(x)
    else:
        yield lambda: _captured(is_ours, model, x).module()(x)


@_by_layers("Program: save", peer="torch.export.save")
def _saving(is_ours: bool, layers: int) -> Calls:
    program, x = _program_and_input(is_ours, layers)
    yield CallWithEffect(partial(_save, is_ours, program), read=lambda: _load(is_ours)(x))


@_by_layers("Program: load and run once", peer="torch.export.load")
def _loading(is_ours: bool, layers: int) -> Calls:
    program, x = _program_and_input(is_ours, layers)
    _save(is_ours, program)
    yield lambda: _load(is_ours)(x)


@_by_layers("Program: forward and backward", peer="eager", large=11)
def _training(is_ours: bool, layers: int) -> Calls:
    model = TinyLayers(layers)
    x = torch.randn(13, TINY_WIDTH)
    run = _captured(is_ours, model, x) if is_ours else model
    parameters = list(model.parameters())
    yield lambda: torch.autograd.grad(run(x).mean(), parameters)


@_by_layers("Program: transpile, serve and call once", peer="torch.export's module", large=7)
def _transpile(is_ours: bool, layers: int) -> Calls:
    program, x = _program_and_input(is_ours, layers)

    def ours() -> Tensor:
        master, worker = paceline.transpile(program)
        with worker.serve() as service:
            return master(x, workers=[service.address])

    yield ours if is_ours else lambda: program.module()(x)
