"""An executor's options, and the checks of them that need no other rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from paceline import gpu
from paceline.executor.optimizers import parameters_of
from paceline.kernels.compress import Compression
from paceline.tables.modules import tables_in


@dataclass(frozen=True, kw_only=True)
class ExecutorConfig:
    """The arguments of `ParallelExecutor`, which describes them.

    Raises:
        TypeError, ValueError: An argument is wrong for any strategy. `Strategy.validate` checks the rest.
    """

    model: nn.Module
    optimizers: Sequence[Optimizer]
    strategy: str
    strategy_options: Mapping[str, Any]
    max_grad_norm: float | None
    gradient_scale: str
    batch_norm: str
    exact: bool
    compression: Mapping[str, Any] | None
    synchronous: bool
    staleness: int | None
    scaler: GradScaler | None

    def __post_init__(self) -> None:
        self._check_model()
        require_choice("gradient_scale", self.gradient_scale, ["mean", "sum"])
        require_choice("batch_norm", self.batch_norm, ["global", "local"])
        if not isinstance(self.exact, bool):
            raise TypeError(f"exact must be True or False, not {self.exact!r}.")
        if not isinstance(self.strategy_options, Mapping):
            raise TypeError(f"strategy_options must be a dict or None, not {self.strategy_options!r}.")
        limit = self.max_grad_norm
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ValueError(f"max_grad_norm must be a positive number or None, not {limit!r}.")
        self._check_staleness()
        self._check_scaler(self.parsed_compression)

    @property
    def sums_losses(self) -> bool:
        """Whether the joint loss is the sum of the ranks' losses, and not their weighted mean."""
        return self.gradient_scale == "sum"

    @property
    def parsed_compression(self) -> Compression | None:
        """`compression`, as the kernels take it."""
        return None if self.compression is None else Compression.parse(self.compression)

    @property
    def enabled_scaler(self) -> GradScaler | None:
        """`scaler`, unless it is disabled."""
        return self.scaler if self.scaler and self.scaler.is_enabled() else None

    def find_gpu(self) -> torch.device | None:
        """The GPU that the trained parameters are on, or None if they are on the CPU."""
        parameters = parameters_of(self.optimizers)
        if not any(map(gpu.holds, parameters)):
            return None
        devices = {parameter.device for parameter in parameters}
        if len(devices) > 1:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"A rank trains on one device, not on {names}.")
        return devices.pop()

    def describe(self) -> dict[str, str]:
        """What must be the same on all ranks, as text by its name."""
        scaler = self.enabled_scaler
        names = ["strategy", "max_grad_norm", "gradient_scale", "batch_norm", "exact"]
        names += ["synchronous", "staleness"]
        return {name: repr(getattr(self, name)) for name in names} | {
            "strategy_options": repr(sorted(self.strategy_options.items())),
            "compression": repr(self.parsed_compression),
            "Training on a GPU": str(self.find_gpu() is not None),
            "The loss scale": str(scaler and scaler.get_scale()),
        }

    def _check_model(self) -> None:
        model = self.model
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise TypeError("Pass the model itself: the executor takes the place of DistributedDataParallel.")
        has_work = self.optimizers or tables_in(model)
        if not has_work or not all(isinstance(optimizer, Optimizer) for optimizer in self.optimizers):
            raise TypeError(
                f"optimizer must be a torch.optim.Optimizer or a list of them, not {self.optimizers!r}."
            )

    def _check_staleness(self) -> None:
        if not isinstance(self.synchronous, bool):
            raise TypeError(f"synchronous must be True or False, not {self.synchronous!r}.")
        if self.staleness is None:
            return
        if self.synchronous:
            raise ValueError("staleness bounds asynchronous steps, and needs synchronous=False.")
        if type(self.staleness) is not int or self.staleness < 0:
            raise ValueError(f"staleness must be a number of steps from 0, or None, not {self.staleness!r}.")

    def _check_scaler(self, compression: Compression | None) -> None:
        if self.scaler is not None and not isinstance(self.scaler, GradScaler):
            raise TypeError(
                f"scaler must be a torch.amp.GradScaler or None, not {type(self.scaler).__name__}."
            )
        if compression and compression.dtype is None:
            self.refuse_scaler("two-bit compression")
        if tables_in(self.model):
            self.refuse_scaler("embedding tables")

    def refuse_scaler(self, feature: str) -> None:
        """Raise a `ValueError` if there is a scaler, which `feature` cannot work with."""
        if self.enabled_scaler:
            raise ValueError(f"A scaler cannot be used with {feature}. Autocast to bfloat16 needs none.")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    """Raise a `ValueError` unless the argument `name` has one of these values."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
