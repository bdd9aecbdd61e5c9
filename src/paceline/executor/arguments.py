"""Checks an executor's arguments before any other rank hears of them."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from paceline.executor.optimizers import obstacle
from paceline.tables.modules import tables_in


def check_arguments(
    model: object,
    optimizers: list[Any],
    strategy: str,
    max_grad_norm: object,
    gradient_scale: str,
    batch_norm: str,
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("Pass the model itself: the executor takes the place of DistributedDataParallel.")
    if not (optimizers or tables_in(model)) or not all(
        isinstance(optimizer, Optimizer) for optimizer in optimizers
    ):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizers!r}.")
    for name, value, choices in (
        ("strategy", strategy, ("auto", "reduce", "all_reduce", "parameter_server")),
        ("gradient_scale", gradient_scale, ("mean", "sum")),
        ("batch_norm", batch_norm, ("global", "local")),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    if max_grad_norm is not None and not (isinstance(max_grad_norm, int | float) and max_grad_norm > 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {max_grad_norm!r}.")
    if strategy == "reduce" and (reason := next(filter(None, map(obstacle, optimizers)), None)):
        raise ValueError(f'strategy="reduce" cannot be used, because {reason}. Use "auto" or "all_reduce".')


def check_timing(strategy: str, synchronous: object, staleness: object) -> None:
    if not isinstance(synchronous, bool):
        raise TypeError(f"synchronous must be True or False, not {synchronous!r}.")
    if not synchronous and strategy != "parameter_server":
        raise ValueError(f'synchronous=False needs strategy="parameter_server", not {strategy!r}.')
    if staleness is not None and synchronous:
        raise ValueError("staleness bounds asynchronous steps, and needs synchronous=False.")
    if staleness is not None and not (type(staleness) is int and staleness >= 0):
        raise ValueError(f"staleness must be a number of steps from 0, or None, not {staleness!r}.")
