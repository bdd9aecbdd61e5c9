"""How the result of each ATen reduction over samples adds up over ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.executor.loss.recording.nodes import Reduction

# The values of ATen's `reduction` argument.
_NONE, _MEAN, _SUM = range(3)

# For each loss, the position of its `reduction` argument.
_ELEMENTWISE_LOSSES = {
    "binary_cross_entropy": 3,
    "binary_cross_entropy_with_logits": 4,
    "huber_loss": 2,
    "mse_loss": 2,
    "smooth_l1_loss": 2,
    "soft_margin_loss": 2,
}
_CLASS_LOSSES = {"cross_entropy_loss": 3, "multi_margin_loss": 5, "multilabel_margin_loss_forward": 2}
LABEL_LOSSES = {"nll_loss_forward": 3, "nll_loss2d_forward": 3}  # Their second result counts the labels.
LOSSES = _ELEMENTWISE_LOSSES | _CLASS_LOSSES | LABEL_LOSSES

_SUMS = frozenset(
    {"sum", "nansum", "count_nonzero", "any", "dot", "vdot", "mv", "mm", "bmm", "bincount", "histc"}
)
_NORMS = frozenset({"linalg_vector_norm", "norm"})
# These are sums only if the bins were zero. Anything else in them would count once for each rank.
INTO_BINS = frozenset({"index_add", "index_add_", "scatter_add", "scatter_add_"})


def describe(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor, labels: Tensor | None
) -> Reduction | None:
    """How a call's result adds up over ranks, or None if it does not.

    Args:
        name: The operator's, without its overload.
        labels: The count that a loss over labels has returned.
    """
    shape = args[0].shape
    if name in LOSSES:
        return _describe_loss(name, args, kwargs, labels)
    if name == "mean":
        return Reduction(args[0].numel() // max(result.numel(), 1), summed_shape=shape)
    if name in _SUMS:
        return Reduction(summed_shape=shape)
    if name in _NORMS:
        power = args[1] if len(args) > 1 else None
        return Reduction(power=2.0 if power is None else float(power), summed_shape=shape)
    if name in INTO_BINS:
        return Reduction(summed_shape=args[3].shape)
    return None


def has_zeros(name: str, args: Sequence[Any]) -> bool:
    """Whether a mask may have left values out of a reduction: by zeros, or as ignored labels."""
    if name in LABEL_LOSSES or name in _CLASS_LOSSES or not args[0].numel():
        return True
    factors = args[:3:2] if name in LOSSES else args  # A loss's target is no factor, but its weight is.
    dense = [each for each in factors if isinstance(each, Tensor) and each.layout is torch.strided]
    return not (dense and all(each.all() for each in dense))


def _describe_loss(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], labels: Tensor | None
) -> Reduction | None:
    position = LOSSES[name]
    reduction = args[position] if len(args) > position else kwargs.get("reduction", _MEAN)
    shape = tuple(args[0].shape)
    if name not in _ELEMENTWISE_LOSSES:  # Without the classes.
        shape = shape[:1] + shape[2:] if len(shape) > 1 else (1,)
    if reduction == _SUM:
        return Reduction(summed_shape=shape, labels=labels)
    if reduction == _MEAN:
        return Reduction(math.prod(shape) if labels is None else labels, summed_shape=shape)
    return None


def started_from_zero(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> bool:
    """After a call of one of `INTO_BINS`: whether the bins hold only what it has added."""
    added = getattr(torch, name.rstrip("_"))(torch.zeros_like(result), *args[1:], **kwargs)
    return torch.allclose(added, result)
