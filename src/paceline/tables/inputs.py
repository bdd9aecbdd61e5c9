"""Checks what a table is called with, and says how its rows make the output."""

from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from paceline.values.arguments import as_integers
from paceline.values.memory import plain
from paceline.values.ragged import Ragged


class TrackedIds(Protocol):
    """Ids that know which batch they are from, as those do that a program reads ahead of an executor."""

    @property
    def is_filler(self) -> bool:
        """Whether they only stand in where this rank has no samples, and must not train the table."""

    def track_output(self, output: Tensor) -> None:
        """Record that a layer has made `output` from these ids."""


class LookupInput(NamedTuple):
    """A call's checked arguments.

    Id i's row is added to row `bags[i]` of the output, times `scales[i]`. Without `bags`, it is row i.
    """

    ids: np.ndarray
    device: torch.device
    shape: tuple[int, ...]  # The output's, without its last dimension.
    levels: tuple[Tensor, ...] = ()  # The offsets of an output that is a `Ragged`.
    tracked: TrackedIds | None = None
    bags: np.ndarray | None = None
    scales: Tensor | None = None


def of_ids(given: Any) -> LookupInput:
    """The input of an `Embedding`.

    Raises:
        TypeError: It is no dense tensor or `Ragged` of integers.
    """
    tensor = given
    levels: tuple[Tensor, ...] = ()
    if isinstance(given, Ragged):
        tensor = given.values
        levels = given.levels
    if not isinstance(tensor, Tensor):
        raise TypeError(f"Ids are a tensor of integers or a Ragged, not {type(given).__name__}.")
    if tensor.is_nested:
        raise TypeError("A table takes no nested tensor. Pass paceline.Ragged.from_nested(ids).")
    if tensor.layout is not torch.strided:
        raise TypeError(f"Ids are a dense tensor or a Ragged, not a {tensor.layout} one.")
    if tensor.is_floating_point():
        raise TypeError(f"Ids must be integers, not {tensor.dtype}, which cannot tell large ones apart.")
    tracked = None
    if type(tensor) is not Tensor and hasattr(tensor, "track_output"):
        tracked = cast(TrackedIds, tensor)
        tensor = tensor.as_subclass(Tensor)
    ids = plain(as_integers(tensor.reshape(-1), "ids")).numpy()
    return LookupInput(ids, tensor.device, tensor.shape, levels, tracked)


def of_bags(given: Any, offsets: Any, weights: Any, is_mean: bool, has_last_offset: bool) -> LookupInput:
    """The input of an `EmbeddingBag`.

    Raises:
        TypeError, ValueError: The ids, offsets and weights do not make bags.
    """
    flat = of_ids(given)
    lengths = _bag_lengths(flat, offsets, has_last_offset)
    scales = None if weights is None else _checked_weights(weights, flat.shape, is_mean)
    bags = None
    has_one_id_each = len(lengths) == len(flat.ids) and lengths.all()
    if scales is not None or not has_one_id_each:
        bags = np.repeat(np.arange(len(lengths)), lengths)
        if is_mean:
            scales = torch.from_numpy(1 / lengths[bags])
    return LookupInput(flat.ids, flat.device, (len(lengths),), flat.levels[:-1], flat.tracked, bags, scales)


def _bag_lengths(flat: LookupInput, offsets: Any, has_last_offset: bool) -> np.ndarray:
    """How many ids each bag has."""
    dimensions = len(flat.shape)
    if flat.levels:
        if dimensions == 1 and offsets is None:
            return _lengths_between(flat.levels[-1], len(flat.ids), has_last=True)
    elif dimensions == 1 and offsets is not None:
        return _lengths_between(offsets, len(flat.ids), has_last_offset)
    elif dimensions == 2 and offsets is None:
        return np.full(flat.shape[0], flat.shape[1])
    found = f"{'a Ragged of ' if flat.levels else ''}shape {list(flat.shape)}"
    raise ValueError(
        "A bag takes ids of one dimension with offsets, ids of two dimensions, or a Ragged of ids; not "
        f"{found} {'without' if offsets is None else 'with'} offsets."
    )


def _lengths_between(offsets: Any, count: int, has_last: bool) -> np.ndarray:
    bounds = plain(as_integers(offsets, "offsets")).numpy()
    if not has_last:
        bounds = np.append(bounds, count)
    if not len(bounds) or bounds[0] != 0:
        raise ValueError(f"offsets must start at 0, and have a bag for the {count} ids.")
    if bounds[-1] != count:
        raise ValueError(
            f"With include_last_offset, offsets must end at the {count} ids, not at {bounds[-1]}."
        )
    if (bounds[1:] < bounds[:-1]).any():
        raise ValueError(f"offsets must not decrease, nor pass the {count} ids.")
    return bounds[1:] - bounds[:-1]


def _checked_weights(weights: Any, shape: tuple[int, ...], is_mean: bool) -> Tensor:
    if is_mean:
        raise ValueError('per_sample_weights need mode="sum", as in torch.nn.EmbeddingBag.')
    if isinstance(weights, Ragged):
        weights = weights.values
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise TypeError(
            f"per_sample_weights must be a tensor of floats, not {getattr(weights, 'dtype', weights)}."
        )
    if weights.shape != shape:
        raise ValueError(
            f"per_sample_weights must have the ids' shape {list(shape)}, not {list(weights.shape)}."
        )
    return weights.reshape(-1)
