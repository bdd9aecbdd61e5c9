"""Fast kernels for a training loop, which give an operator back to PyTorch while its calls are too small.

A rerouted operator costs microseconds of Python even when its kernel passes the call on to PyTorch's.
Only an operator whose every call was passed on is given back, so no result changes.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.overrides import Kernel, replaced

QUIET_STEPS = 8  # An operator is given back after this many steps in which it met no new shapes.
RECHECK_STEPS = 256  # After this many more, it is watched again for one step.
_TINY_ELEMENTS = 1024  # Calls on tensors up to this size count as one shape.
_MAX_SHAPES = 256  # An operator that meets more stays rerouted.


class AdaptiveKernels:
    """Reroutes operators to `kernels` until it is closed, except those that turn out not to gain."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self._routes = [_AdaptiveRoute(name, kernel) for name, kernel in kernels.items()]
        self._undecided = self._routes

    def end_step(self) -> None:
        """Note the end of a training step, and reroute or give back operators accordingly."""
        self._undecided = [route for route in self._undecided if route.end_step()]

    def close(self) -> None:
        """Give all operators back to PyTorch."""
        self._undecided = []
        for route in self._routes:
            route.close()


class _AdaptiveRoute:
    """One operator's fast kernel. Its calls are watched until it first handles one itself."""

    def __init__(self, name: str, kernel: Kernel) -> None:
        self._name = name
        self._kernel = kernel
        self._shapes: set[tuple[torch.Size, ...]] = set()  # Of the calls that were passed on.
        self._quiet_steps = 0
        self._is_needed = False
        self._registration = contextlib.ExitStack()
        self._register(self._watch)

    def end_step(self) -> bool:
        """Note the end of a step. Returns False once the operator is rerouted for good."""
        if self._is_needed:
            self._register(self._kernel)
            return False
        if not self._shapes:
            return True
        self._quiet_steps += 1
        if self._quiet_steps == QUIET_STEPS:
            self.close()
        elif self._quiet_steps == QUIET_STEPS + RECHECK_STEPS:
            self._quiet_steps = QUIET_STEPS - 1
            self._register(self._watch)
        return True

    def close(self) -> None:
        """Give the operator back to PyTorch."""
        self._registration.close()

    def _register(self, kernel: Kernel) -> None:
        """Install a kernel before removing the earlier one, so that other threads always find one of them."""
        with self._registration.pop_all():
            self._registration.enter_context(replaced({self._name: kernel}))

    def _watch(self, original: Kernel, *arguments: Any, **options: Any) -> Any:
        """Run the kernel, and note whether it only returned the result of PyTorch's."""
        original_results = []

        def run_original(*given: Any, **named: Any) -> Any:
            original_results.append(original(*given, **named))
            return original_results[-1]

        result = self._kernel(run_original, *arguments, **options)
        was_passed_on = original_results and result is original_results[-1]
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        is_tiny = all(tensor.numel() <= _TINY_ELEMENTS for tensor in tensors)
        shapes = () if is_tiny else tuple(tensor.shape for tensor in tensors)
        if not was_passed_on or len(self._shapes) > _MAX_SHAPES:
            self._is_needed = True
        elif shapes not in self._shapes:
            self._shapes.add(shapes)
            self._quiet_steps = 0
        return result
