"""Loss scaling for float16, with PyTorch's own `GradScaler`."""

from collections.abc import Sequence

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from paceline.executor.optimizers import parameters_of


class LossScaler:
    """Drives a `GradScaler`. It sees only the joint gradient, so all ranks skip the same steps."""

    def __init__(self, scaler: GradScaler, optimizers: Sequence[Optimizer], gpu: torch.device | None) -> None:
        self._scaler = scaler
        self._optimizers = optimizers
        self.scale = scaler.scale
        # The scaler starts at its first `scale`, and a rank may step before it has had a loss.
        scaler.scale(torch.zeros((), device=gpu or "cpu"))

    def unscale(self) -> None:
        """Divide the gradients by the scale, ahead of clipping."""
        for optimizer in self._optimizers_with_gradients():
            self._scaler.unscale_(optimizer)

    def step(self) -> None:
        """Step the optimizers unless a gradient has overflowed, and update the scale.

        The host waits to learn of an overflow, unless an optimizer is `fused` and skips by itself.
        """
        optimizers = self._optimizers_with_gradients()
        for optimizer in optimizers:
            self._scaler.step(optimizer)
        if optimizers:
            self._scaler.update()

    def _optimizers_with_gradients(self) -> list[Optimizer]:
        return [each for each in self._optimizers if any(p.grad is not None for p in parameters_of([each]))]
