"""Loss scaling for float16, with PyTorch's own `GradScaler`.

It looks only at the joint gradient, so all ranks skip the same steps and keep the same scale.
"""

from collections.abc import Sequence

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from paceline.executor.optimizers import parameters_of


class Scaling:
    def __init__(self, scaler: GradScaler, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._scaler, self._optimizers, self.scale = scaler, optimizers, scaler.scale
        scaler.scale(torch.zeros((), device=device))  # A rank may step before it has had a loss to scale.

    def unscale(self) -> None:
        for optimizer in self._with_gradients():
            self._scaler.unscale_(optimizer)

    def step(self) -> None:
        """The host waits to learn of an overflow, unless an optimizer is `fused` and skips by itself."""
        for optimizer in (optimizers := self._with_gradients()):
            self._scaler.step(optimizer)
        if optimizers:
            self._scaler.update()

    def _with_gradients(self) -> list[Optimizer]:
        return [each for each in self._optimizers if any(p.grad is not None for p in parameters_of([each]))]
