"""The gradient hooks that are registered on a parameter. PyTorch has no public way to list them.

A hook that went unseen would run on this rank's gradient in place of the joint one. So without the private
attributes the hooks are reached through a new hook's handle.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from paceline._torch.probe import PrivateApi

GRAD_HOOKS = PrivateApi(
    "Reading a parameter's hooks directly",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
)

_Hooks = dict[int, Callable[[Tensor], Any]] | None


def find_hooked(parameters: Sequence[Tensor]) -> list[int]:
    """The indices of the parameters that have hooks. The other functions take only such parameters."""
    if GRAD_HOOKS.is_available:
        return [i for i, p in enumerate(parameters) if p._backward_hooks or p._post_accumulate_grad_hooks]
    return [i for i, p in enumerate(parameters) if any(_hook_dicts(p))]


def tensor_hooks(parameter: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """The hooks of `register_hook`, in their order."""
    hooks, _ = _hook_dicts(parameter)
    return list((hooks or {}).values())


def post_accumulate_hooks(parameter: Tensor) -> list[Callable[[Tensor], Any]]:
    """The hooks of `register_post_accumulate_grad_hook`, in their order."""
    _, hooks = _hook_dicts(parameter)
    return list((hooks or {}).values())


def suspend(parameter: Tensor, stack: ExitStack) -> None:
    """Keep autograd from calling a parameter's hooks until `stack` closes."""
    for hooks in _hook_dicts(parameter):
        if hooks:
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()


def _hook_dicts(parameter: Tensor) -> tuple[_Hooks, _Hooks]:
    """The very dicts from which autograd calls the tensor hooks and the post-accumulate hooks."""
    if GRAD_HOOKS.is_available:
        return parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    if not parameter.requires_grad:
        return None, None
    with (
        parameter.register_hook(lambda _: None) as tensor_handle,
        parameter.register_post_accumulate_grad_hook(lambda _: None) as accumulate_handle,
    ):
        return tensor_handle.hooks_dict_ref(), accumulate_handle.hooks_dict_ref()
