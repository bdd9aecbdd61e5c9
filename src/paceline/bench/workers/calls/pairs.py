"""What a case is, and how its two sides are held to one result."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

JOB = 0  # As a case's ranks: as many as were asked for.
WIDTH = 47
_TOLERANCE = 2e-5  # Results are integers, or floats of about 1.

# The call to time, whose result is checked; or that call, and what reads its effect.
Call = Callable[[], Any] | tuple[Callable[[], Any], Callable[[], Any]]
Calls = Iterator[Call]
Prepare = Callable[[bool, int], Calls]


class Case(NamedTuple):
    """`prepare(is_ours, size)` yields once. It starts from seed 0, in a folder that all its ranks share."""

    prepare: Prepare
    peer: str
    unit: str
    sizes: tuple[int, int, int]
    ranks: int


CASES: dict[str, Case] = {}


def case(
    name: str, peer: str, unit: str, small: int, large: int, ranks: int = 1
) -> Callable[[Prepare], Prepare]:
    def add(prepare: Prepare) -> Prepare:
        CASES[name] = Case(prepare, peer, unit, (small, large, 10 * large), ranks)
        return prepare

    return add


def flattened(result: Any) -> np.ndarray:
    """All the numbers and letters in a result."""
    return np.concatenate([np.zeros(0), *_leaves(result)])


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(len(ours) == len(theirs) > 0 and np.abs(ours - theirs).max() <= _TOLERANCE)


def _leaves(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    elif isinstance(value, str):
        yield np.frombuffer(value.encode(), np.uint8)
    else:
        yield np.ravel(value.detach().to_dense() if isinstance(value, Tensor) else value)


class Layers(nn.Module):
    """Residual, so that at any depth its values neither vanish nor explode."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x.add(layer(x).tanh(), alpha=1 / len(self.layers))
        return x


def adam(parameters: Any) -> torch.optim.Optimizer:
    """With this `eps`, a step shows the gradient's size, and not its rounding."""
    return torch.optim.Adam(parameters, lr=0.01, eps=1e-3, fused=True)


def records(count: int) -> list[dict[str, Any]]:
    return [{"id": n, "name": f"item {n}", "score": n / 7, "tags": [n, (True, "x")]} for n in range(count)]


def small_tensors(count: int) -> list[Tensor]:
    return [torch.rand(3, WIDTH) for _ in range(count)]
