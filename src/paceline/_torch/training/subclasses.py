"""What a tensor subclass with `__torch_function__` needs."""

import contextlib
import functools
import importlib
import logging

import torch

from paceline._torch.probe import PrivateApi

logger = logging.getLogger(__name__)

SUBCLASS_DISPATCH = PrivateApi(
    "Tracking batches that are read ahead", "torch._C:DisableTorchFunctionSubclass"
)


def dispatch_disabled() -> contextlib.AbstractContextManager[None]:
    """A block in which subclasses behave as plain tensors. Needs `SUBCLASS_DISPATCH`."""
    return torch._C.DisableTorchFunctionSubclass()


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
