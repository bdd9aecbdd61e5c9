"""Checks an executor's arguments before any other rank hears of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from paceline import gpu
from paceline.executor.optimizers import obstacle, parameters_of
from paceline.kernels.compress import Compression
from paceline.tables.modules import tables_in


class Options(NamedTuple):
    """Those that must be the same on all ranks."""

    strategy: str
    max_grad_norm: float | None
    gradient_scale: str
    batch_norm: str
    compression: Mapping[str, Any] | None
    synchronous: bool
    staleness: int | None

    def compressed(self) -> Compression | None:
        return None if self.compression is None else Compression.parse(self.compression)


def check_arguments(model: object, optimizers: list[Any], options: Options, scaler: object) -> None:
    strategy, max_grad_norm, gradient_scale, batch_norm, _, synchronous, staleness = options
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
    _check_timing(strategy, synchronous, staleness)
    compression = options.compressed()
    if scaler is not None:
        _check_scaler(scaler, model, strategy, compression)


def gpu_of(optimizers: list[Any], strategy: str) -> torch.device | None:
    """The GPU that the trained parameters are on, if they are on one."""
    parameters = parameters_of(optimizers)
    if not any(map(gpu.holds, parameters)):
        return None
    if len(devices := {parameter.device for parameter in parameters}) > 1:
        raise ValueError(f"A rank trains on one device, not on {' and '.join(sorted(map(str, devices)))}.")
    if strategy in ("reduce", "parameter_server"):
        raise ValueError(f'strategy="{strategy}" is for CPUs. On a GPU use "auto" or "all_reduce".')
    return devices.pop()


def _check_scaler(scaler: object, model: nn.Module, strategy: str, compression: Compression | None) -> None:
    if not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, not {type(scaler).__name__}.")
    for has_it, feature in (
        (strategy in ("reduce", "parameter_server"), f'strategy="{strategy}"'),
        (compression and compression.dtype is None, "two-bit compression"),
        (tables_in(model), "embedding tables"),
    ):
        if has_it and scaler.is_enabled():
            raise ValueError(f"A scaler cannot be used with {feature}. Autocast to bfloat16 needs none.")


def _check_timing(strategy: str, synchronous: object, staleness: object) -> None:
    if not isinstance(synchronous, bool):
        raise TypeError(f"synchronous must be True or False, not {synchronous!r}.")
    if not synchronous and strategy != "parameter_server":
        raise ValueError(f'synchronous=False needs strategy="parameter_server", not {strategy!r}.')
    if staleness is not None and synchronous:
        raise ValueError("staleness bounds asynchronous steps, and needs synchronous=False.")
    if staleness is not None and not (type(staleness) is int and staleness >= 0):
        raise ValueError(f"staleness must be a number of steps from 0, or None, not {staleness!r}.")
