"""What the executor reads from the program's optimizers, and its hook on their `step`."""

import itertools
import operator
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline._torch.training.optim import has_own_step, step_hooks
from paceline.kernels.optim.registry import why_no_rule

_PLAIN_TYPES = frozenset([float, int, bool, str, type(None)])


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """The parameters of all their groups, in order and with any repeats."""
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def why_unsupported(optimizer: Optimizer, allow_sparse_only: bool = False) -> str | None:
    """Why none of our update rules can take the place of this optimizer's `step`, or None if one can.

    Args:
        allow_sparse_only: Whether the caller can run a rule that takes only sparse gradients.
    """
    if reason := why_no_rule(optimizer, allow_sparse_only):
        return reason
    hooks = step_hooks(optimizer)
    if hooks is None:
        return "this release of PyTorch does not show an optimizer's step hooks"
    if has_own_step(optimizer) or not all(isinstance(hook, StepHook) for hook in hooks):
        return f"this {type(optimizer).__name__} has step hooks or a step of its own"
    return None


class StepHook:
    """A pre-hook of `optimizer.step` that calls `method(optimizer)` just before the update.

    With a closure that is after the closure has run. It does not keep the method's object alive.
    """

    def __init__(self, method: Callable[[Optimizer], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def register(self, optimizer: Optimizer, stack: ExitStack) -> bool:
        """Hook an optimizer until `stack` closes. Return False if it takes no hooks."""
        try:
            stack.enter_context(optimizer.register_step_pre_hook(self))
        except AttributeError:  # Wrappers, such as Accelerate's, often skip `Optimizer.__init__`.
            return False
        return True

    def __call__(
        self, optimizer: Optimizer, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict] | None:
        # The first of `args` is the optimizer.
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._after(args[1], optimizer), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._after(kwargs["closure"], optimizer)}
        self._notify(optimizer)
        return None

    def _after(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._notify(optimizer)
            return loss

        return run

    def _notify(self, optimizer: Optimizer) -> None:
        method = self._method()
        if method is not None:
            method(optimizer)


class Hyperparameters:
    """The hyperparameters of all parameter groups as last read, and their `digest`, for ranks to compare."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._groups: list[dict[str, Any]] = []
        self._values: list[Any] | None = None  # Those of all groups, if none of them can change in place.
        self._counts: list[int] = []
        self.digest = 0

    def refresh(self) -> bool:
        """Read them again, and return whether any has changed."""
        given = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        values = list(itertools.chain.from_iterable(map(dict.values, given)))
        counts = [len(values), *(len(group["params"]) for group in given)]
        if (
            self._values is not None
            and counts == self._counts
            and all(map(operator.is_, values, self._values))
        ):
            return False
        self._counts = counts
        self._values = values if all(map(_is_immutable, given)) else None
        groups = [
            {
                name: value if type(value) in _PLAIN_TYPES else _comparable(name, value)
                for name, value in group.items()
            }
            for group in given
        ]
        if groups == self._groups:
            return False
        self._groups = groups
        self.digest = zlib.crc32(repr(groups).encode())
        return True

    def describe(self) -> dict[str, str]:
        """Each hyperparameter as text, by its name and group."""
        return {
            f"{name} of parameter group {index}": repr(value)
            for index, group in enumerate(self._groups)
            for name, value in group.items()
        }


def _is_immutable(group: dict[str, Any]) -> bool:
    """Whether a group's hyperparameters are plain values or tuples of them, and so no tensors."""
    values = (value for name, value in group.items() if name not in ("params", "param_names"))
    flat = itertools.chain.from_iterable(value if type(value) is tuple else (value,) for value in values)
    return _PLAIN_TYPES.issuperset(map(type, flat))


def _comparable(name: str, value: Any) -> Any:
    """A group's entry in a form that ranks can compare: numbers as floats, and nothing of other objects."""
    if name == "params":
        return len(value)
    try:
        return tuple(map(float, value)) if isinstance(value, tuple | list) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
