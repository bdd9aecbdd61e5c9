"""Checks of tensor arguments, whose errors name the argument."""

from typing import Any

import torch
from torch import Tensor


def as_integers(given: Any, name: str) -> Tensor:
    """A tensor, array or sequence of whole numbers as a 1-D int64 tensor."""
    try:
        tensor = given if isinstance(given, Tensor) else torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, array or list of 64-bit integers: {error}.") from None
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(tensor.shape)}.")
    dtype = require_dense(tensor, name).dtype
    if dtype is torch.int64:
        return tensor
    if tensor.numel() and (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool):
        raise TypeError(f"{name} must be integers, not {dtype}.")
    return tensor.long()


def require_dense(given: Any, name: str) -> Tensor:
    """`given`, if it is a dense tensor of one dimension or more."""
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(given).__name__}.")
    if given.layout is not torch.strided or given.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one.")
    if not given.dim():
        raise ValueError(f"{name} must have at least one dimension.")
    return given
