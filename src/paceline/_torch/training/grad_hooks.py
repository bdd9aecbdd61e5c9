"""The gradient hooks that are registered on a parameter. PyTorch has no public way to list them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from paceline._torch.probe import PrivateApi

GRAD_HOOKS = PrivateApi(
    "Showing a parameter's hooks the joint gradient in place of this rank's",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
)


def find_hooked(parameters: Sequence[Tensor]) -> list[int]:
    """The indices of the parameters that have hooks. The other functions take only such parameters."""
    if not GRAD_HOOKS.is_available:
        return []
    return [i for i, p in enumerate(parameters) if p._backward_hooks or p._post_accumulate_grad_hooks]


def tensor_hooks(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """The hooks of `register_hook`, in their order."""
    return list((parameter._backward_hooks or {}).values())


def post_accumulate_hooks(parameter: Tensor) -> list[Callable[[Tensor], Any]]:
    """The hooks of `register_post_accumulate_grad_hook`, in their order."""
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def suspend(parameter: Tensor, stack: ExitStack) -> None:
    """Keep autograd from calling a parameter's hooks until `stack` closes."""
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        if hooks:
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
