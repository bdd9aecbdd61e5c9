"""What it takes to put a Python function in the place of a kernel in PyTorch's dispatcher."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from paceline._torch.probe import PrivateApi

KERNEL_OVERRIDES = PrivateApi(
    "Replacing PyTorch's kernels",
    "torch:_C.DisableTorchFunction",
    "torch:_C._SafeKernelFunction.call_boxed",
    "torch:library.Library._destroy",
    probe=lambda: hide_from_dynamo((lambda: None).__code__),
)
DYNAMO_BUILTINS = PrivateApi(
    "Importing torch.compile in a watched step", "torch._dynamo.trace_rules:_builtin_function_ids.add"
)


def registration(name: str, device: str) -> Any:
    """A handle that keeps the kernel that an ATen overload has for a device now alive."""
    return torch.library.get_kernel(f"aten::{name}", device)


def registered_kernel(name: str, device: str) -> Callable[..., Any]:
    """The kernel that an ATen overload has for a device now. It stays callable after it is replaced."""
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
    return functools.partial(registration(name, device).call_boxed, keys)


def unregister(library: torch.library.Library) -> None:
    """Remove a library's kernels at once, without waiting for it to be collected."""
    library._destroy()


def torch_function_guard() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """The class of a context in which `__torch_function__` subclasses and modes see no calls."""
    return torch._C.DisableTorchFunction


def hide_from_dynamo(code: CodeType) -> None:
    """Keep `torch.compile` from tracing a function and all that it calls.

    Unlike `torch.compiler.disable`, this costs a call nothing, and does not import Dynamo.
    """
    eval_frame = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


def keep_known_to_dynamo(builtin: object) -> None:
    """Tell Dynamo of a built-in function that was replaced for a while. It lists them when it is imported."""
    rules = sys.modules.get("torch._dynamo.trace_rules")
    if rules is not None and DYNAMO_BUILTINS.is_available:
        rules._builtin_function_ids.add(id(builtin))
