"""The values of a loss's terms. Autograd forgets them, yet the joint loss weights each by its own count."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paceline.kernels.overrides import counted, replaced

_REDUCTIONS = (
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "huber_loss", "mean", "mse_loss"),
    *("multi_margin_loss", "multilabel_margin_loss_forward", "nll_loss2d_forward", "nll_loss_forward"),
    *("smooth_l1_loss", "soft_margin_loss", "sum"),
)
_KEPT = 4096

# By the sequence number of the autograd node, which is made just before its kernel runs.
_values: OrderedDict[int, float | torch.Tensor] = OrderedDict()


@counted
@contextlib.contextmanager
def remembering() -> Iterator[None]:
    with replaced(dict.fromkeys(_REDUCTIONS, _remember)):
        yield


@counted
@contextlib.contextmanager
def remembering_on_gpus() -> Iterator[None]:
    with replaced(dict.fromkeys(_REDUCTIONS, _remember), "CUDA"):
        yield


def value_of(node: Any) -> float | None:
    value = _values.get(node._sequence_nr())
    return None if value is None else float(value)


def _remember(original: Callable[..., Any], tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    result = original(tensor, *arguments, **options)
    output = result[0] if isinstance(result, tuple) else result
    if tensor.requires_grad and torch.is_grad_enabled() and output.dim() == 0:
        number = torch.autograd._get_sequence_nr() - 1
        _values[number] = output.item() if output.is_cpu else output.detach().clone()  # Read only if needed.
        if len(_values) > _KEPT:
            _values.popitem(last=False)
    return result
