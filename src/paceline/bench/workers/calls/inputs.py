"""Data and an optimizer that several pairs use."""

from typing import Any

import torch
from torch import Tensor

from paceline.bench.models.networks import TINY_WIDTH


def adam(parameters: Any) -> torch.optim.Optimizer:
    """Fused Adam, with an `eps` so large that a step shows the gradient's size and not its rounding."""
    return torch.optim.Adam(parameters, lr=0.01, eps=1e-3, fused=True)


def records(count: int) -> list[dict[str, Any]]:
    """Nested plain values, as a program's bookkeeping has."""
    return [{"id": n, "name": f"item {n}", "score": n / 7, "tags": [n, (True, "x")]} for n in range(count)]


def small_tensors(count: int) -> list[Tensor]:
    """Random tensors of a few hundred bytes each."""
    return [torch.rand(3, TINY_WIDTH) for _ in range(count)]
