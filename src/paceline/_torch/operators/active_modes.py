"""Which of PyTorch's thread-local modes are on. Where that cannot be told, the answer is the cautious one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline._torch.probe import PrivateApi

TRANSFORMS = PrivateApi(
    "Reusing a program's temporaries",
    "torch._C:_is_any_autocast_enabled",
    "torch._C:_are_functorch_transforms_active",
)
MODE_STACKS = PrivateApi(
    "Running a program's branches on threads",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_len_torch_function_stack",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_autograd._top_saved_tensors_default_hooks",
)
ANY_REQUIRES_GRAD = PrivateApi("Asking many tensors for requires_grad at once", "torch._C:_any_requires_grad")


def is_autocast_or_functorch_active() -> bool:
    """Whether autocast, or a `torch.func` transform such as `vmap`, may change what an operation returns."""
    if not TRANSFORMS.is_available:
        return True
    return torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active()


def are_operations_intercepted() -> bool:
    """Whether something that only this thread has must see every operation.

    That is a dispatch or function mode, such as a FLOP counter; a `torch.func` transform; or hooks on saved
    tensors, as in activation checkpointing.
    """
    if not MODE_STACKS.is_available:
        return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
    )


def any_requires_grad(tensors: Sequence[Tensor]) -> bool:
    """Whether any of the tensors requires a gradient."""
    if ANY_REQUIRES_GRAD.is_available:
        return torch._C._any_requires_grad(tensors)
    return any(tensor.requires_grad for tensor in tensors)
