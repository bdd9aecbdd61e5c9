"""What a tensor subclass with `__torch_function__` needs."""

import contextlib
import functools
import importlib
import logging
from types import CodeType
from typing import Any

import torch

from paceline._torch.probe import PrivateApi

logger = logging.getLogger(__name__)

SUBCLASS_DISPATCH = PrivateApi(
    "Tracking batches that are read ahead", "torch._C:DisableTorchFunctionSubclass"
)
FRAME_STRATEGY = PrivateApi(
    "Tracking batches through torch.compile's graph breaks",
    "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "torch._C:_dynamo.eval_frame._FrameAction.SKIP",
)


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
