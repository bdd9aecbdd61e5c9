"""Checks what a table is called with, and says how its rows make the output."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.values.arguments import as_integers
from paceline.values.memory import plain
from paceline.values.ragged import Ragged


class Inputs(NamedTuple):
    """Id i goes to row `bags[i]` of the output, times `scales[i]`; without `bags`, to row i as it is.

    The rows then take `shape`, and the `levels` of a `Ragged` if there are any.
    """

    ids: np.ndarray
    device: torch.device
    shape: tuple[int, ...]
    levels: tuple[Tensor, ...] = ()
    bags: np.ndarray | None = None
    scales: Tensor | None = None


def of_ids(given: Any) -> Inputs:
    if isinstance(given, Tensor) and given.is_nested:
        raise TypeError("A table takes no nested tensor. Pass paceline.Ragged.from_nested(ids).")
    tensor, levels = (given.values, given.levels) if isinstance(given, Ragged) else (given, ())
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Ids are a tensor of integers or a Ragged, not {type(given).__name__}.")
    if tensor.layout is not torch.strided:
        raise TypeError(f"Ids are a dense tensor or a Ragged, not a {tensor.layout} one.")
    if tensor.is_floating_point():
        raise TypeError(f"Ids must be integers, not {tensor.dtype}, which cannot tell large ones apart.")
    return Inputs(plain(as_integers(tensor.reshape(-1), "ids")).numpy(), tensor.device, tensor.shape, levels)


def of_bags(given: Any, offsets: Any, weights: Any, is_mean: bool, has_last_offset: bool) -> Inputs:
    ids, device, shape, levels, _, _ = of_ids(given)
    if (len(shape) == 1 and not levels) == (offsets is None) or len(shape) not in (
        (1,) if levels else (1, 2)
    ):
        raise ValueError(
            "A bag takes ids of one dimension with offsets, ids of two dimensions, or a Ragged of ids; not "
            f"{'a Ragged of ' if levels else ''}shape {list(shape)} with{'out' * (offsets is None)} offsets."
        )
    if len(shape) == 2:
        lengths = np.full(shape[0], shape[1])
    else:
        lengths = _lengths(levels[-1] if levels else offsets, len(ids), has_last_offset or bool(levels))
    scales = None if weights is None else _weights(weights, shape, is_mean)
    if scales is None and len(lengths) == len(ids) and lengths.all():
        return Inputs(ids, device, (len(lengths),), levels[:-1])
    bags = np.repeat(np.arange(len(lengths)), lengths)
    if is_mean:
        scales = torch.from_numpy(1 / lengths[bags])
    return Inputs(ids, device, (len(lengths),), levels[:-1], bags, scales)


def _lengths(offsets: Any, count: int, has_last: bool) -> np.ndarray:
    bounds = plain(as_integers(offsets, "offsets")).numpy()
    bounds = bounds if has_last else np.append(bounds, count)
    if not len(bounds) or bounds[0] != 0:
        raise ValueError(f"offsets must start at 0, and have a bag for the {count} ids.")
    if bounds[-1] != count:
        raise ValueError(
            f"With include_last_offset, offsets must end at the {count} ids, not at {bounds[-1]}."
        )
    if (bounds[1:] < bounds[:-1]).any():
        raise ValueError(f"offsets must not decrease, nor pass the {count} ids.")
    return bounds[1:] - bounds[:-1]


def _weights(weights: Any, shape: tuple[int, ...], is_mean: bool) -> Tensor:
    if is_mean:
        raise ValueError('per_sample_weights need mode="sum", as in torch.nn.EmbeddingBag.')
    weights = weights.values if isinstance(weights, Ragged) else weights
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise TypeError(
            f"per_sample_weights must be a tensor of floats, not {getattr(weights, 'dtype', weights)}."
        )
    if weights.shape != shape:
        raise ValueError(
            f"per_sample_weights must have the ids' shape {list(shape)}, not {list(weights.shape)}."
        )
    return weights.reshape(-1)
