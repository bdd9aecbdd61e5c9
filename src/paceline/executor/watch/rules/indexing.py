"""Rules for operators that read or write entries at indices. They apply the same indices to the owners.

An index along a sample axis only says where a sample lies, so there the entry's owner counts and the index's
does not. Along any other dimension, the entry and the index must be of the same sample.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Reason, SamplesMix
from paceline.executor.watch.rows import NOBODY, OWNER_TYPE, RowMap
from paceline.executor.watch.rules.call import Answer, Outcome, RuleCall, rule


class _Indices(NamedTuple):
    """The indices of `x[...]`, with masks turned into integers.

    Attributes:
        by_dim: The index of each dimension that has one. They broadcast to a block of the result.
        rows: The indices' own rows, in that block.
        targets: For each dimension of `x`, its place in the result, or None if it is indexed.
        start: The place of the block.
    """

    by_dim: dict[int, Tensor]
    rows: RowMap
    targets: list[int | None]
    start: int

    @property
    def block(self) -> range:
        """The result's dimensions that the indices give."""
        return range(self.start, self.start + self.rows.ndim)

    @property
    def ndim(self) -> int:
        """The result's number of dimensions."""
        return len(self.targets) - len(self.by_dim) + self.rows.ndim

    def key(self, shape: Sequence[int]) -> tuple[Any, ...]:
        """The same indices for owners of this shape."""
        key: list[Any] = [slice(None)] * len(shape)
        for dim, index in self.by_dim.items():
            key[dim] = _array(index) if shape[dim] > 1 else np.zeros((1,) * index.dim(), np.intp)
        return tuple(key)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _parse(call: RuleCall, ndim: int, indices: Sequence[Tensor | None]) -> _Indices:
    by_dim: dict[int, Tensor] = {}
    operands = []
    dim = 0
    for index in indices:
        if index is None:
            dim += 1
        elif index.dtype in (torch.bool, torch.uint8):
            operands.append(_masked(call.rows(index), index))
            by_dim.update(enumerate(index.nonzero().unbind(1), dim))
            dim += index.dim()
        else:
            operands.append(call.rows(index))
            by_dim[dim] = index
            dim += 1
    block_ndim = max(each.ndim for each in operands)
    start = min(by_dim) if max(by_dim) - min(by_dim) < len(by_dim) else 0
    others = [dim for dim in range(ndim) if dim not in by_dim]
    places = {dim: place + block_ndim * (place >= start) for place, dim in enumerate(others)}
    return _Indices(
        by_dim, row_maps.merge(operands, block_ndim), [places.get(dim) for dim in range(ndim)], start
    )


def _masked(rows: RowMap, mask: Tensor) -> RowMap:
    """The rows of the entries that a mask selects, in one dimension."""
    if rows.owners.size == 1:
        return RowMap(rows.owners.reshape(1), (0,) if rows.axes else ())
    selected = np.broadcast_to(rows.owners, mask.shape)[_array(mask != 0)]
    return row_maps.from_owners(selected, (0,) if rows.axes else ())


def _read(call: RuleCall, source: Tensor, given: Sequence[Tensor | None]) -> RowMap:
    rows = call.rows(source)
    indices = _parse(call, rows.ndim, given)
    index_rows = indices.rows.moved(indices.block, indices.ndim)
    if not any(dim in rows.axes or rows.owners.shape[dim] > 1 for dim in indices.by_dim):
        return row_maps.merge([rows.moved(indices.targets, indices.ndim), index_rows], indices.ndim)
    if not rows.is_known and index_rows.is_known:
        return index_rows
    owners = np.asarray(rows.owners[indices.key(rows.owners.shape)])
    axes = {target for axis in rows.axes if (target := indices.targets[axis]) is not None}
    found = row_maps.from_owners(owners, axes.union(index_rows.axes))
    if index_rows.axes and row_maps.conflict(found.owners, index_rows.owners):
        return found.anonymous()  # The index's owners are in doubt: a table of targets may have any length.
    if found.axes or not rows.axes or index_rows.is_single:
        return found
    return RowMap(found.owners, tuple(indices.block[:1]))


@rule("index _unsafe_index")
def _index(call: RuleCall) -> Answer:
    return _read(call, call.args[0], call.args[1])


@rule("index_select")
def _index_select(call: RuleCall) -> Answer:
    source, _, index = call.args
    if not source.dim():
        return row_maps.guess(next(iter(call.known.values())), (), ())
    dim = call.dims()[0]
    rows = _read(call, source, [None] * dim + [index])
    return rows if index.dim() else rows.moved([each + (each >= dim) for each in range(rows.ndim)], call.ndim)


@rule("embedding")
def _embedding(call: RuleCall) -> Answer:
    return _read(call, call.args[0], [call.args[1]])


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(call: RuleCall) -> Answer:
    _, ids, offsets = call.args[:3]
    rows = call.rows(ids)
    bags = row_maps.guess(rows, (), call.results[0].shape) if rows.is_single else row_maps.unknown(2, (0,))
    if rows.axes and rows.is_known:
        owners = rows.spread(ids.shape, [0])
        bag_of_id = np.searchsorted(_array(offsets), np.arange(len(owners)), side="right") - 1
        table = np.full(len(offsets), NOBODY, OWNER_TYPE)
        table[bag_of_id] = owners
        if not row_maps.conflict(table[bag_of_id], owners):  # Or there are as many ids as samples, by chance.
            bags = row_maps.along(0, 2, table[: len(call.results[0])])
    return [bags, None, None, None]


@rule("masked_select")
def _masked_select(call: RuleCall) -> Answer:
    source, mask = call.args
    mask = mask.expand(torch.broadcast_shapes(source.shape, mask.shape))
    return _masked(row_maps.merge(list(call.known.values()), mask.dim()), mask)


@rule("nonzero")
def _nonzero(call: RuleCall) -> Answer:
    return _masked(call.rows(call.args[0]), call.args[0]).moved([0], 2)


@rule("repeat_interleave")
def _repeat_interleave(call: RuleCall) -> Answer:
    """The overload that reaches the dispatcher gives indices: each position, as often as its count says."""
    rows = call.rows(call.args[0])
    if call.ndim != 1 or rows.owners.size == 1:
        return row_maps.guess(rows, call.results[0].shape, call.results[0].shape)
    return row_maps.from_owners(rows.owners[_array(call.results[0])], rows.axes)


def _cropped(rows: RowMap, shape: Sequence[int], dim: int) -> RowMap:
    """`gather` and `scatter` use only as much of an operand as the index is large."""
    key = tuple(slice(None if each == dim else max(size, 1)) for each, size in enumerate(shape))
    owners = rows.owners[key] if key else rows.owners
    return rows if owners.shape == rows.owners.shape else row_maps.from_owners(owners, rows.axes)


def _compact(index: Tensor) -> np.ndarray:
    """An index without the dimensions along which it was expanded."""
    return _array(index[tuple(slice(None if stride else 1) for stride in index.stride())])


@rule("gather")
def _gather(call: RuleCall) -> Answer:
    source, _, index = call.args[:3]
    dim = (call.dims() or [0])[0]
    rows = _cropped(call.rows(source), index.shape, dim)
    if dim not in rows.axes or not rows.is_known:
        return row_maps.merge(
            [rows if dim in rows.axes else rows.without([dim]), call.rows(index)], call.ndim
        )
    owners = np.take_along_axis(rows.spread(source.shape, [dim]), _compact(index), dim)
    return row_maps.from_owners(owners, rows.axes)


def _place(table: np.ndarray, key: tuple[Any, ...], incoming: np.ndarray, accumulates: bool) -> None:
    """Write owners into a table, and raise `SamplesMix` if two samples meet in an entry."""
    before = table[key]
    if accumulates and row_maps.conflict(before, incoming):
        raise SamplesMix(Reason.PAIRS)
    if not accumulates:
        table[key] = np.where(incoming == NOBODY, before, NOBODY)
    np.maximum.at(table, key, incoming)
    if row_maps.conflict(table[key], incoming):
        raise SamplesMix(Reason.PAIRS)


def _fills_common_bins(call: RuleCall, index: Tensor) -> bool:
    """Whether samples are added into a tensor that has no sample axis, at places that their data gives."""
    if call.has_rows(call.args[0]) or not call.rows(index).is_known:
        return False
    return call.name.endswith("_add") or bool(call.get("accumulate")) or call.get("reduce") in ("add", "sum")


def _accumulates(call: RuleCall) -> bool:
    return call.name.endswith(("_add", "_reduce")) or bool(call.get("accumulate") or call.get("reduce"))


def _is_table_of_targets(indices: _Indices, rows: RowMap, target: Tensor) -> bool:
    """Whether indices that seem to be one for each sample name other samples, as YOLO's can by chance."""
    owners = indices.rows.owners
    axis = next(axis for axis in rows.axes if axis in indices.by_dim)
    if owners.shape != (target.shape[axis],) or (np.diff(owners) != 1).any():
        return False
    return bool((_array(indices.by_dim[axis]) != np.arange(len(owners))).any())


def _write(call: RuleCall, given: Sequence[Tensor | None], values: RowMap) -> Answer:
    target = call.args[0]
    rows = call.rows(target)
    indices = _parse(call, rows.ndim, given)
    values = values.broadcast(indices.ndim)
    index_rows = indices.rows.moved(indices.block, indices.ndim)
    is_along_samples = any(axis in indices.by_dim for axis in rows.axes)
    if is_along_samples and not values.is_known and rows.is_known:
        return rows
    if is_along_samples and not rows.is_known and _is_table_of_targets(indices, rows, target):
        return rows
    incoming = (
        values if is_along_samples and values.is_known else row_maps.merge([values, index_rows], indices.ndim)
    )
    back: list[int | None] = [
        indices.targets.index(dim) if dim in indices.targets else None for dim in range(indices.ndim)
    ]
    is_block_of_samples = any(axis in indices.block for axis in incoming.axes)
    if not (is_along_samples or is_block_of_samples):
        return row_maps.merge([rows, incoming.moved(back, rows.ndim)], rows.ndim)
    first = min(indices.by_dim)
    if len(indices.by_dim) == 1 and _fills_common_bins(call, given[first]):  # type: ignore[arg-type]
        return Outcome.SUM
    varying = [back[dim] for dim, size in enumerate(incoming.owners.shape) if size > 1]
    table = rows.spread(target.shape, [*indices.by_dim, *(dim for dim in varying if dim is not None)]).copy()
    key = [_array(indices.by_dim[dim]) if dim in indices.by_dim else slice(None) for dim in range(rows.ndim)]
    _place(table, tuple(key), incoming.owners, _accumulates(call))
    found = row_maps.from_owners(table, rows.axes)
    return found if found.axes else row_maps.from_owners(table, [first])


@rule("index_put _index_put_impl _unsafe_index_put")
def _index_put(call: RuleCall) -> Answer:
    values = call.rows(call.args[2])
    indices = _parse(call, call.args[0].dim(), call.args[1])
    extra = values.ndim - indices.ndim
    if extra > 0:
        values = values.moved([None] * extra + list(range(indices.ndim)), indices.ndim)
    return _write(call, call.args[1], values)


@rule("index_add index_copy index_fill index_reduce")
def _index_write(call: RuleCall) -> Answer:
    return _write(call, [None] * call.dims()[0] + [call.args[2]], call.rows(call.args[3]))


@rule("scatter scatter_add scatter_reduce")
def _scatter(call: RuleCall) -> Answer:
    target, _, index, source = call.args[:4]
    ndim, dim = call.ndim, (call.dims() or [0])[0]
    rows = call.rows(target)
    values = _cropped(call.rows(source).broadcast(ndim), index.shape, dim=-1)
    is_placed = dim in rows.axes and values.is_known
    incoming = values if is_placed else row_maps.merge([values, call.rows(index)], ndim)
    if dim not in rows.axes and dim not in incoming.axes:
        return row_maps.merge([rows, incoming.without([dim])], ndim)
    if not incoming.is_known:
        return rows if rows.axes else row_maps.unknown(ndim, incoming.axes)
    if _fills_common_bins(call, index):
        return Outcome.SUM
    places = _compact(index)
    sizes = zip(places.shape, incoming.owners.shape, rows.owners.shape, strict=True)
    varying = [each for each, shape in enumerate(sizes) if each == dim or max(shape) > 1]
    key = list(
        np.indices([size if each in varying else 1 for each, size in enumerate(index.shape)], sparse=True)
    )
    key[dim] = np.broadcast_to(
        places, [index.shape[dim] if each == dim else size for each, size in enumerate(places.shape)]
    )
    table = rows.spread(target.shape, varying).copy()
    _place(table, tuple(key), incoming.owners, _accumulates(call))
    return row_maps.from_owners(table, rows.axes or incoming.axes)


@rule("masked_scatter")
def _masked_scatter(call: RuleCall) -> Answer:
    target, mask, source = call.args
    rows = row_maps.merge([call.rows(target), call.rows(mask)], call.ndim)
    values = call.rows(source)
    if not values.is_known:
        return rows
    chosen = _array(mask.expand(call.results[0].shape))
    table = np.broadcast_to(rows.owners, chosen.shape).copy()
    table[chosen] = np.broadcast_to(values.owners, source.shape).ravel()[: chosen.sum()]
    return row_maps.from_owners(table, rows.axes)
