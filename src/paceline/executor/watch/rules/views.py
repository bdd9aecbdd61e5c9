"""Rules for operators that rearrange entries by their positions alone: views, and their copying kin."""

import itertools
import math
import operator
from builtins import len  # The original, which is faster than a watched step's.
from collections.abc import Sequence

import numpy as np

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Reason, SamplesMix
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.rules import reductions  # noqa: F401  Its wider groups are registered first.
from paceline.executor.watch.rules.call import Answer, RuleCall, rule
from paceline.util import operator_groups as groups


@rule(groups.RESHAPES, "_reshape_alias _reshape_copy view_copy")
def _reshape(call: RuleCall) -> Answer:
    source = call.args[0]
    rows = call.rows(source)
    size = call.get("size") or ()
    key = (source.shape, call.results[0].shape, call.is_share_of_one, size.index(-1) if -1 in size else None)
    if key not in rows.reshaped:
        rows.reshaped[key] = _reshaped(rows, *key)
    return rows.reshaped[key]


def _reshaped(
    rows: RowMap, old: Sequence[int], new: Sequence[int], is_share_of_one: bool, inferred: int | None
) -> RowMap:
    if old == new:
        return rows
    if math.prod(old) != math.prod(new) or not new or (rows.is_single and rows.owners.size == 1):
        return (
            row_maps.guess(rows, old, new)
            if new or not rows.is_known
            else row_maps.single(rows.owners.max(), 0)
        )
    if 0 in new:
        return (
            row_maps.guess(rows, old, new) if rows.is_single else row_maps.unknown(len(new), (new.index(0),))
        )
    old_starts, new_starts = _starts(old), _starts(new)
    # Between two neighbouring bounds lie the same entries in both shapes.
    bounds = sorted({*old_starts} & {*new_starts})
    spread: list[int] = []
    shape = [1] * len(new)
    for low, high in itertools.pairwise(bounds):
        dims = [dim for dim in range(len(old)) if low <= old_starts[dim] < high]
        if any(rows.owners.shape[dim] > 1 for dim in dims):
            spread += dims
            for dim in range(len(new)):
                if low <= new_starts[dim] < high:
                    shape[dim] = new[dim]
    owners = rows.spread(old, spread).reshape(shape)
    if spread and (found := row_maps.from_owners(owners)).axes:
        return found
    axes = [_axis_after_reshape(axis, old, new, is_share_of_one, inferred) for axis in rows.axes]
    if None in axes:
        return row_maps.unknown(len(new))
    return row_maps.from_owners(owners, [axis for axis in axes if axis is not None])


def _starts(shape: Sequence[int]) -> list[int]:
    """For each dimension, and for the end, the product of the sizes before it."""
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def _axis_after_reshape(
    axis: int, old: Sequence[int], new: Sequence[int], is_share_of_one: bool, inferred: int | None
) -> int | None:
    """The place of a sample axis along which no owners differ, or None if the shapes do not tell.

    `inferred` is the new dimension whose size was given as -1.
    """
    old_starts, starts = _starts(old), _starts(new)
    start = old_starts[axis]
    ones = [dim for dim, size in enumerate(new) if size == 1 and starts[dim] == start]
    if old[axis] > 1:
        if ones and is_share_of_one:
            return ones[0]
        dim = next(dim for dim in range(len(new)) if starts[dim + 1] > start)
        return None if is_share_of_one and start > 1 and new[dim] != old[axis] else dim
    old_ones = [dim for dim, size in enumerate(old) if size == 1 and old_starts[dim] == start]
    if len(ones) == len(old_ones):
        return ones[old_ones.index(axis)]
    if inferred in ones:
        return inferred
    return 0 if axis == 0 else None


@rule("permute")
def _permute(call: RuleCall) -> Answer:
    order = call.dims("dims")
    return call.rows(call.args[0]).moved([order.index(dim) for dim in range(call.ndim)], call.ndim)


@rule("t transpose")
def _transpose(call: RuleCall) -> Answer:
    targets = list(range(call.ndim))
    if call.ndim > 1:
        first, second = call.get("dim0", 0), call.get("dim1", 1)
        targets[first], targets[second] = targets[second], targets[first]
    return call.rows(call.args[0]).moved(targets, call.ndim)


@rule("expand")
def _expand(call: RuleCall) -> Answer:
    return call.rows(call.args[0]).broadcast(call.ndim)


@rule("unsqueeze")
def _unsqueeze(call: RuleCall) -> Answer:
    return _with_new_dim(call.rows(call.args[0]), call.args[1] % call.ndim)


def _with_new_dim(rows: RowMap, new: int) -> RowMap:
    return rows.moved([dim + (dim >= new) for dim in range(rows.ndim)], rows.ndim + 1)


@rule("squeeze")
def _squeeze(call: RuleCall) -> Answer:
    source = call.args[0]
    rows = call.rows(source)
    if rows.ndim == call.ndim:
        return rows
    if source.dim() != rows.ndim:  # In place: the old shape is gone.
        return row_maps.unknown(call.ndim)
    dims = [dim for dim in call.dims() if source.shape[dim] == 1]
    if any(axis in dims for axis in rows.axes):  # With more samples, the axis would have stayed.
        return row_maps.from_owners(rows.owners.squeeze(tuple(dims)), [0] if call.ndim else [])
    return rows.without(dims, keepdim=False)


@rule("select")
def _select(call: RuleCall) -> Answer:
    return _selected(call.rows(call.args[0]), call.dims()[0], call.args[2])


@rule("unbind")
def _unbind(call: RuleCall) -> Answer:
    rows, dim = call.rows(call.args[0]), call.dims()[0]
    return [_selected(rows, dim, index) for index in range(len(call.results))]


def _selected(rows: RowMap, dim: int, index: int) -> RowMap:
    if rows.owners.shape[dim] == 1 and dim not in rows.axes:
        return rows.without([dim], keepdim=False)
    owners = rows.owners.take(index if rows.owners.shape[dim] > 1 else 0, dim)
    return row_maps.from_owners(owners, [axis - (axis > dim) for axis in rows.axes if axis != dim])


@rule("slice")
def _slice(call: RuleCall) -> Answer:
    return _sliced(call, slice(call.get("start"), call.get("end"), call.get("step")))


@rule("narrow narrow_copy")
def _narrow(call: RuleCall) -> Answer:
    start = call.get("start") % max(call.args[0].shape[call.get("dim")], 1)
    return _sliced(call, slice(start, start + call.get("length")))


@rule("chunk split split_with_sizes unsafe_chunk unsafe_split unsafe_split_with_sizes tensor_split")
def _split(call: RuleCall) -> Answer:
    dim = call.get("dim")
    ends = itertools.accumulate((piece.shape[dim] for piece in call.results), initial=0)
    return [_sliced(call, slice(start, end)) for start, end in itertools.pairwise(ends)]


def _sliced(call: RuleCall, part: slice) -> RowMap:
    source = call.args[0]
    rows, dim = call.rows(source), call.dims()[0]
    size = source.shape[dim]
    if (rows.owners.shape[dim] == 1 and dim not in rows.axes) or len(range(size)[part]) == size:
        return rows
    if size == 1:
        return rows.anonymous()
    if rows.owners.shape[dim] == 1:  # Without owners, the part may be one sample's.
        return rows if rows.is_known else row_maps.unknown(rows.ndim)
    sliced = row_maps.from_owners(rows.owners[(slice(None),) * dim + (part,)], rows.axes)
    if dim in rows.axes and len(sliced.samples()) == 1 < len(rows.samples()):
        return RowMap(sliced.owners, ())
    return sliced


@rule("unfold")
def _unfold(call: RuleCall) -> Answer:
    rows, dim = call.rows(call.args[0]), call.dims("dimension")[0]
    if rows.owners.shape[dim] == 1:
        return rows.leading(rows.ndim, call.ndim)
    windows = np.lib.stride_tricks.sliding_window_view(rows.owners, call.get("size"), dim)
    return row_maps.from_owners(
        windows[(slice(None),) * dim + (slice(None, None, call.get("step")),)], rows.axes
    )


@rule("diagonal diagonal_copy")
def _diagonal(call: RuleCall) -> Answer:
    source = call.args[0]
    rows = call.rows(source)
    dims = call.dims("dim1") + call.dims("dim2")
    owners = np.diagonal(rows.spread(source.shape, dims), call.get("offset"), *dims)
    others = [dim for dim in range(rows.ndim) if dim not in dims]
    return row_maps.from_owners(
        owners, [others.index(axis) if axis in others else len(others) for axis in rows.axes]
    )


@rule("cat stack")
def _join(call: RuleCall) -> Answer:
    ndim = call.ndim
    dim = call.get("dim") % ndim
    is_stack = call.name == "stack"
    tensors = [tensor for tensor in call.args[0] if is_stack or tensor.dim() == ndim]
    pieces = [_with_new_dim(call.rows(each), dim) if is_stack else call.rows(each) for each in tensors]
    singles = {int(piece.owners.max()) for piece in pieces if piece.is_single}
    is_loop = len(singles) > 1 or (call.is_share_of_one and len(singles) == len(pieces) == 1)
    known = [piece for piece in pieces if piece.is_known and piece.axes]
    axes = {axis for piece in known or pieces for axis in piece.axes} | ({dim} if is_loop else set())
    if dim not in axes and all(piece.same_as(pieces[0]) for piece in pieces):
        return pieces[0]
    shape = list(np.broadcast_shapes(*(piece.owners.max(dim, keepdims=True).shape for piece in pieces)))
    owners = []
    for tensor, piece in zip(tensors, pieces, strict=True):
        shape[dim] = 1 if is_stack else tensor.shape[dim]
        owners.append(np.broadcast_to(piece.owners, shape))
    return row_maps.from_owners(np.concatenate(owners, dim), axes)


@rule("repeat")
def _repeat(call: RuleCall) -> Answer:
    rows = call.rows(call.args[0]).broadcast(call.ndim)
    repeats = [count if size > 1 else 1 for count, size in zip(call.args[1], rows.owners.shape, strict=True)]
    return row_maps.from_owners(np.tile(rows.owners, repeats), rows.axes)


@rule("flip")
def _flip(call: RuleCall) -> Answer:
    rows = call.rows(call.args[0])
    return (
        RowMap(np.flip(rows.owners, tuple(call.dims("dims"))), rows.axes)
        if call.args[1] and rows.ndim
        else rows
    )


@rule("roll")
def _roll(call: RuleCall) -> Answer:
    source = call.args[0]
    rows = call.rows(source)
    if not call.get("dims"):
        return row_maps.from_owners(
            np.roll(rows.spread(source.shape, range(rows.ndim)), call.args[1]), rows.axes
        )
    return RowMap(np.roll(rows.owners, call.args[1], call.dims("dims")), rows.axes)


@rule("constant_pad_nd")
def _pad(call: RuleCall) -> Answer:
    source, amounts = call.args[:2]
    rows = call.rows(source)
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = rows.ndim - 1 - index
        if (before or after) and (dim in rows.axes or rows.owners.shape[dim] > 1):
            owners = np.moveaxis(rows.spread(source.shape, [dim]), dim, 0)
            owners = owners[max(-before, 0) : len(owners) + min(after, 0)]
            widths = [(max(before, 0), max(after, 0))] + [(0, 0)] * (rows.ndim - 1)
            owners = np.pad(owners, widths, constant_values=row_maps.NOBODY)
            rows = row_maps.from_owners(np.moveaxis(owners, 0, dim), rows.axes)
    return rows


@rule("_pack_padded_sequence")
def _pack(call: RuleCall) -> Answer:
    source, _, batch_first = call.args
    batch_dim = 0 if batch_first else 1
    rows = call.rows(source)
    if 1 - batch_dim in rows.axes:
        raise SamplesMix(Reason.SEQUENCE)
    if rows.axes != (batch_dim,):
        return [row_maps.guess(rows, source.shape, call.results[0].shape), None]
    samples = rows.moved([0 if dim == batch_dim else None for dim in range(rows.ndim)], 1).owners
    owners = np.concatenate([np.resize(samples, size) for size in call.results[1].tolist()])
    return [row_maps.along(0, call.ndim, owners), None]
