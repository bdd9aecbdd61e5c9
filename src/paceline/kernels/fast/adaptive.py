"""Fast kernels for a training loop, which give an operator back to PyTorch while its calls are too small.

A rerouted operator costs microseconds of Python even when its kernel passes the call on to PyTorch's.
Only an operator whose every call was passed on is given back, so no result changes.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from paceline.kernels.overrides import Kernel, replaced

QUIET_STEPS = 8  # An operator is given back after this many steps in which it met no new shapes.
RECHECK_STEPS = 256  # After this many more, it is watched again for one step.
_TINY_ELEMENTS = 1024  # Calls on tensors up to this size count as one shape.
_MAX_SHAPES = 256  # An operator that meets more stays rerouted.


class _Route:
    """One operator's kernel, which is watched until it first takes a call."""

    def __init__(self, name: str, kernel: Kernel) -> None:
        self._name = name
        self._kernel = kernel
        self._shapes: set[tuple[Any, ...]] = set()
        self._quiet_steps = 0
        self._is_needed = False
        self._registration = contextlib.ExitStack()
        self._register(self._watch)

    def end_step(self) -> bool:
        """Returns whether the operator still has to hear of steps."""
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
        self._registration.close()

    def _register(self, kernel: Kernel) -> None:
        """The earlier kernel goes only then, so that other threads never find the operator without one."""
        with self._registration.pop_all():
            self._registration.enter_context(replaced({self._name: kernel}))

    def _watch(self, original: Kernel, *arguments: Any, **options: Any) -> Any:
        passed_on = []

        def pass_on(*given: Any, **named: Any) -> Any:
            passed_on.append(original(*given, **named))
            return passed_on[-1]

        result = self._kernel(pass_on, *arguments, **options)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        is_tiny = all(tensor.numel() <= _TINY_ELEMENTS for tensor in tensors)
        shapes = () if is_tiny else tuple(tensor.shape for tensor in tensors)
        if not passed_on or result is not passed_on[-1] or len(self._shapes) > _MAX_SHAPES:
            self._is_needed = True
        elif shapes not in self._shapes:
            self._shapes.add(shapes)
            self._quiet_steps = 0
        return result


class AdaptiveKernels:
    """Reroutes operators to `kernels` until it is closed. The training loop calls `end_step`."""

    def __init__(self, kernels: Mapping[str, Kernel]) -> None:
        self._routes = [_Route(name, kernel) for name, kernel in kernels.items()]
        self._watched = self._routes

    def end_step(self) -> None:
        self._watched = [route for route in self._watched if route.end_step()]

    def close(self) -> None:
        self._watched = []
        for route in self._routes:
            route.close()
