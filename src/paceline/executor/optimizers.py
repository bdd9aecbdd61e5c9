"""What the executor needs to know about the user's optimizers."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import optim
from torch.optim import optimizer as registry

from paceline.errors import PacelineError

_OURS = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)


class Guard:
    """A step hook that keeps ranks from each updating the state that they share."""

    def __init__(self, advice: str) -> None:
        self._advice, self._is_open = advice, False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._is_open = True
        try:
            yield
        finally:
            self._is_open = False

    def __call__(self, *_: object) -> None:
        if not self._is_open:
            raise PacelineError(f"This optimizer's state is shared by all ranks, and {self._advice}")


def parameters_of(optimizers: Iterable[optim.Optimizer]) -> list[torch.Tensor]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def obstacle(optimizer: optim.Optimizer, *more: type) -> str | None:
    """Why our update rules cannot stand in for this optimizer's `step`, if they cannot."""
    name, kinds = type(optimizer).__name__, _OURS + more
    if type(optimizer) not in kinds:
        return f"{name} is none of {', '.join(kind.__name__ for kind in kinds)} from torch.optim"
    return (
        f"this {name} has step hooks, a step of its own, or is differentiable"
        if is_altered(optimizer)
        else None
    )


def is_altered(optimizer: optim.Optimizer) -> bool:
    hooks = (
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
        *registry._global_optimizer_pre_hooks.values(),
        *registry._global_optimizer_post_hooks.values(),
    )
    return bool(
        ("step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"))
        or not all(isinstance(hook, Guard) for hook in hooks)
        or optimizer.defaults.get("differentiable")
    )


def mark_stepped(optimizer: optim.Optimizer) -> None:
    """Schedulers warn unless they see this."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


class Settings:
    """The hyperparameters of all parameter groups, as last read."""

    def __init__(self, optimizers: Sequence[optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._values: list[dict[str, Any]] = []
        self.digest = 0

    def read(self) -> bool:
        """Return whether any has changed."""
        values = [
            {name: value if type(value) in _PLAIN else _plain(name, value) for name, value in group.items()}
            for optimizer in self._optimizers
            for group in optimizer.param_groups
        ]
        if values == self._values:
            return False
        self._values, self.digest = values, zlib.crc32(repr(values).encode())
        return True

    def listed(self) -> dict[str, str]:
        return {
            f"{name} of parameter group {index}": repr(value)
            for index, group in enumerate(self._values)
            for name, value in group.items()
        }


_PLAIN = frozenset([float, int, bool, str, type(None)])


def _plain(name: str, value: Any) -> Any:
    """A setting in a form that ranks can compare: numbers as floats, and nothing of other objects."""
    if name == "params":
        return len(value)
    try:
        return tuple(map(float, value)) if isinstance(value, tuple | list) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None
