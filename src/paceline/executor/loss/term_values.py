"""Remembers the values of a loss's terms, which autograd forgets.

The joint loss that a step returns weights each term by its own count, so it needs them one by one. Gradients
do not. The kernels of the reductions are therefore wrapped, in the whole process, while an executor of
several ranks is open.
"""

import contextlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paceline._torch.training import autograd
from paceline.kernels.overrides import counted, replaced

logger = logging.getLogger(__name__)

_REDUCTIONS = (
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "mean",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss_forward",
    "nll_loss2d_forward",
    "nll_loss_forward",
    "smooth_l1_loss",
    "soft_margin_loss",
    "sum",
)
_MAX_VALUES = 4096

# By the sequence number of the autograd node, which is made just before its kernel runs.
_values: OrderedDict[int, float | torch.Tensor] = OrderedDict()


@counted
def remembering() -> contextlib.AbstractContextManager[None]:
    """A block in which the values of reductions on the CPU are remembered."""
    return _wrapped_kernels("CPU")


@counted
def remembering_on_gpus() -> contextlib.AbstractContextManager[None]:
    """A block in which the values of reductions on GPUs are remembered."""
    return _wrapped_kernels("CUDA")


def is_available() -> bool:
    """Whether this release of PyTorch lets any value be remembered."""
    return autograd.SEQUENCE_NUMBERS.is_available


def value_of(node: autograd.Node) -> float | None:
    """The value of a reduction, or None if it is not remembered."""
    value = _values.get(autograd.sequence_number(node)) if is_available() else None
    return None if value is None else float(value)


@contextlib.contextmanager
def _wrapped_kernels(device: str) -> Iterator[None]:
    if not is_available():
        yield
        return
    logger.debug("Wrapping %d %s kernels of reductions, to remember their values.", len(_REDUCTIONS), device)
    with replaced(dict.fromkeys(_REDUCTIONS, _remember), device):
        yield


def _remember(original: Callable[..., Any], tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    result = original(tensor, *arguments, **options)
    output = result[0] if isinstance(result, tuple) else result
    if tensor.requires_grad and torch.is_grad_enabled() and output.dim() == 0:
        # Reading a GPU's value would wait for it, so that is left until it is needed.
        _values[autograd.latest_sequence_number()] = (
            output.item() if output.is_cpu else output.detach().clone()
        )
        if len(_values) > _MAX_VALUES:
            _values.popitem(last=False)
    return result
