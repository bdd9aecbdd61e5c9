"""Gives a later run the first run's parameters between iterations, so that rounding errors cannot build up.

In a network with ReLUs and batch norm they would otherwise make the gradients unrelated within ten steps.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from paceline.executor.data.tracked_tensor import untracked

_MAX_BYTES = 2 << 30  # For one executor, over all steps. A larger model is aligned less often, or never.


class ParameterAlignment:
    """Stores one executor's parameters in the first run, and loads them in the others.

    Args:
        prefix: How the files' paths begin. It is the same in all runs.
        steps: How many steps the run has at most.
    """

    def __init__(self, prefix: Path, is_first_run: bool, steps: int) -> None:
        self._prefix = prefix
        self._is_first_run = is_first_run
        self._max_steps = steps
        self._steps = 0
        self._aligned_at = 0

    def count_step(self) -> None:
        """Note a step of the executor."""
        self._steps += 1

    def is_due(self, parameters: Mapping[str, Tensor]) -> bool:
        """Whether enough steps have passed for `align`."""
        nbytes = sum(parameter.nbytes for parameter in parameters.values())
        return self._steps - self._aligned_at >= max(1, math.ceil(nbytes * self._max_steps / _MAX_BYTES))

    def align(self, parameters: Mapping[str, Tensor]) -> None:
        """Store or load. All ranks call it."""
        self._aligned_at = self._steps
        path = Path(f"{self._prefix}-{self._steps}.pt")
        if self._is_first_run:
            # A copy, since a view would bring all the memory that it shares.
            torch.save({name: untracked(each).detach().clone() for name, each in parameters.items()}, path)
        elif path.exists():
            with torch.no_grad():
                for name, stored in torch.load(path, "cpu", weights_only=True, mmap=True).items():
                    if name in parameters and parameters[name].shape == stored.shape:
                        parameters[name].copy_(stored)
