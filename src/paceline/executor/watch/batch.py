"""Tags the tensors of a share, whatever its form."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.state import WatchState
from paceline.executor.watch.tags import Content, Kind, Tag
from paceline.values.ragged import Ragged

_MAX_DEPTH = 6  # Objects may refer to each other.
_MAX_KEYS = 256  # A larger mapping is something that a batch refers to, such as a vocabulary.
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, type(None))


def mark(state: WatchState, batch: Any, samples: int | None, dim: int) -> None:
    """Give a share's tensors their rows."""
    _Marker(state, samples or 0, dim).mark(batch)


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """The tensors in containers and objects."""
    if isinstance(value, Tensor):
        yield value
    elif depth:
        for child in _children(value):
            yield from tensors_in(child, depth - 1)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return () if len(value) > _MAX_KEYS and isinstance(value[0], _PLAIN) else value
    if isinstance(value, (nn.Module, type, *_PLAIN)):
        return ()
    if isinstance(value, Mapping):
        return list(value.values()) if len(value) <= _MAX_KEYS else ()
    if isinstance(value, Ragged):
        return (value.values, *value.levels)
    return list(getattr(value, "__dict__", {}).values())


class _Marker:
    """Goes through one share."""

    def __init__(self, state: WatchState, size: int, dim: int) -> None:
        self._state = state
        self._size = size
        self._dim = dim
        self._samples = np.array(state.samples_of(size))
        self._fields: list[Tensor] = []  # The tensors that hold all the samples.
        self._seen: set[int] = set()

    def mark(self, batch: Any) -> None:
        self._visit(batch, 0)
        matrices = [tensor for tensor in self._fields if tensor.dim() > 1]
        dim = self._dim
        if not any(self._fits(each, dim) for each in matrices) and all(
            self._fits(each, 1) for each in matrices
        ):
            dim = 1  # A collate function has made them time-major.
        is_regular = all(self._fits(tensor, dim) for tensor in matrices)
        for tensor in self._fields:
            self._tag(tensor, self._rows_of(tensor, dim if tensor.dim() > 1 else 0, is_regular))

    def _fits(self, tensor: Tensor, dim: int) -> bool:
        return (
            not tensor.is_nested and -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == self._size
        )

    def _rows_of(self, tensor: Tensor, dim: int, is_regular: bool) -> RowMap:
        ndim = tensor.dim()
        if tensor.is_nested:
            return row_maps.unknown(ndim)
        is_edge_list = ndim == 2 and tensor.shape[0] == 2 and not (is_regular or tensor.is_floating_point())
        if is_edge_list:
            return row_maps.unknown(ndim, (1,))
        if self._size and self._fits(tensor, dim):
            return row_maps.along(dim % ndim, ndim, self._samples)
        may_lie_elsewhere = self._size > 1 and self._size in tensor.shape
        return row_maps.unknown(ndim, () if may_lie_elsewhere else (dim % ndim,))

    def _tag(self, tensor: Tensor, rows: RowMap) -> None:
        if not isinstance(tensor, nn.Parameter):
            self._state.tags.set_input(tensor, Tag(Kind.ROWS, rows, Content.INPUT))

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor) and value.dim():
            self._fields.append(value)
        elif isinstance(value, Tensor | int | float | np.number):
            if not isinstance(value, bool) and not getattr(value, "is_complex", bool)():
                self._state.listener.on_escape(float(value))
        elif isinstance(value, np.ndarray):
            self._state.plain_sizes.add(self._size)
        elif isinstance(value, Ragged) and len(value) == self._size:
            self._mark_ragged(value)
        elif depth < _MAX_DEPTH and id(value) not in self._seen:
            self._seen.add(id(value))
            if self._is_list_of_samples(value, depth):
                self._mark_samples(value)
                return
            if hasattr(value, "__dict__") and not isinstance(value, Mapping | tuple):
                self._state.sample_lists[id(value)] = value
            for child in _children(value):
                self._visit(child, depth + 1)

    def _is_list_of_samples(self, value: Any, depth: int) -> bool:
        """As opposed to a batch's fields, of which there may happen to be as many."""
        if not (isinstance(value, list | tuple) and len(value) == self._size > 0):
            return False
        if len({(type(item), getattr(item, "ndim", 0), getattr(item, "dtype", 0)) for item in value}) > 1:
            return False
        return depth > 0 or not any(map(self._is_field, value))

    def _is_field(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return self._fits(value, self._dim)
        if isinstance(value, list | tuple) and len(value) == self._size:
            return True
        children = list(_children(value))
        return bool(children) and all(map(self._is_field, children))

    def _mark_samples(self, items: list[Any] | tuple[Any, ...]) -> None:
        found = [list(tensors_in(item)) for item in items]
        tensors = [tensor for each in found for tensor in each]
        if not tensors:
            self._state.plain_sizes.add(self._size)
        elif self._size > 1 and all(self._fits(tensor, self._dim) for tensor in tensors):
            for tensor in tensors:  # As many views of the batch as it has samples would look the same.
                self._tag(tensor, row_maps.unknown(tensor.dim()))
            return
        self._state.sample_lists[id(items)] = items
        for sample, own in zip(self._samples, found, strict=True):
            for tensor in own:
                self._tag(tensor, row_maps.single(sample, tensor.dim()))

    def _mark_ragged(self, ragged: Ragged) -> None:
        self._state.sample_lists[id(ragged)] = ragged
        owners = self._samples
        for level in ragged.levels:
            self._tag(level, row_maps.unknown(1, (0,)))
            owners = np.repeat(owners, np.diff(level.cpu().numpy()))
        self._tag(ragged.values, row_maps.along(0, ragged.values.dim(), owners))
