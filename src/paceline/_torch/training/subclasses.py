"""What a tensor subclass with `__torch_function__` needs."""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch

from paceline._torch.probe import PrivateApi

logger = logging.getLogger(__name__)

SUBCLASS_DISPATCH = PrivateApi(
    "Tracking batches that are read ahead", "torch._C:DisableTorchFunctionSubclass"
)
MODE_STACK = PrivateApi(
    "Recording a loss in steps that are not watched",
    "torch._C:_push_on_torch_dispatch_stack",
    "torch._C:_pop_torch_dispatch_stack",
)
FRAME_STRATEGY = PrivateApi(
    "Tracking batches through torch.compile's graph breaks",
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_dynamo.eval_frame._FrameAction.SKIP",
)


class DispatchCallback:
    """A dispatch mode that passes each ATen operator of one call to a function. Needs `MODE_STACK`.

    It costs a tenth of what entering a `TorchDispatchMode` does.
    """

    supports_higher_order_operators = True

    def __init__(self, callback: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        self._callback = callback

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function`. The callback runs each of its operators."""
        torch._C._push_on_torch_dispatch_stack(self)  # type: ignore[arg-type]
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._callback(op, args, kwargs or {})


def dispatch_disabled() -> contextlib.AbstractContextManager[None]:
    """A block in which subclasses behave as plain tensors. Needs `SUBCLASS_DISPATCH`."""
    return torch._C.DisableTorchFunctionSubclass()


@functools.cache
def compile_only_inline(code: CodeType) -> None:
    """Let `torch.compile` trace a `__torch_function__` as part of a graph, but never as a graph of its own.

    It would try that where a compiled model runs eagerly, and the graph for `x.shape` would call itself.
    """
    if FRAME_STRATEGY.is_available:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


@functools.cache
def allow_in_compiled_graphs() -> None:
    """Turn off a diagnostic of custom operators, with which a compiled graph fails on any subclass input.

    It runs at a graph's first call. A release that lacks the setting lacks the diagnostic too.
    """
    with contextlib.suppress(ImportError, AttributeError):
        config = importlib.import_module("torch._functorch.config")
        if config.check_custom_op_aliasing:
            config.check_custom_op_aliasing = False  # type: ignore[attr-defined]
            logger.debug("Turned off torch.compile's check of custom operators for aliasing.")


def is_asked_by_vmap() -> bool:
    """In a function that `__torch_function__` calls: whether `vmap` is looking at one of its arguments.

    A subclass hears nothing else of `vmap`, whose results are plain tensors.
    """
    frame: FrameType | None = sys._getframe(3)
    while frame and frame.f_globals.get("__name__", "").startswith("paceline."):  # A mode has passed it on.
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch._functorch.vmap"
