"""What `torch.optim` keeps private: an optimizer's step hooks, and what its schedulers do to it."""

import importlib
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from paceline._torch.probe import PrivateApi


def _hook_dicts(optimizer: Optimizer) -> tuple[dict[int, Callable[..., Any]], ...]:
    return (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _module._global_optimizer_pre_hooks,
        _module._global_optimizer_post_hooks,
    )


def _probe() -> None:
    optimizer = Optimizer.__new__(Optimizer)
    optimizer.__setstate__({"defaults": {}})  # Unlike the constructor, this does not import Dynamo.
    _hook_dicts(optimizer)


# `torch.optim` deletes its attribute of this name.
_module: Any = importlib.import_module("torch.optim.optimizer")
STEP_HOOKS = PrivateApi("Updating parameters in place of an optimizer's own step", probe=_probe)


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]] | None:
    """The hooks around an optimizer's step, global ones included. None if that cannot be told."""
    if not STEP_HOOKS.is_available:
        return None
    return [hook for hooks in _hook_dicts(optimizer) for hook in hooks.values()]


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has replaced this instance's `step`."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


def mark_stepped(optimizer: Optimizer) -> None:
    """Tell the optimizer's schedulers that it has stepped, or they warn."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
