"""Gives the program `ShareNumber`s for the sizes and values of tensors, and tags what it makes of them."""

import builtins
import functools
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline._torch.operators import dispatch
from paceline.executor.watch import batch, positions
from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.counts.numbers import COUNT, IRREGULAR, ShareNumber, ShareScaling
from paceline.executor.watch.mixing import Mixing, Reason, Site
from paceline.executor.watch.state import WatchState
from paceline.executor.watch.tags import Content, Kind, Tag
from paceline.util import callsite
from paceline.util import current_watcher as current
from paceline.util import operator_groups as groups

_RANGES = groups.name_set("arange linspace")


def _tag(state: WatchState, tensor: Any) -> Tag | None:
    with dispatch.torch_function_guard()():
        return state.tags.get(tensor)


def shape_of(state: WatchState, tensor: Tensor, shape: torch.Size) -> torch.Size:
    """A tensor's `shape`, with a `ShareNumber` for its sample axis."""
    tag = _tag(state, tensor)
    if tag is None:
        return shape
    return torch.Size([_size(state, tag, dim, size) for dim, size in enumerate(shape)])


def size_of(state: WatchState, tensor: Tensor, dim: int | None, size: int) -> int:
    """A tensor's `size` in a dimension, or with None its number of entries, as the program should get it."""
    tag = _tag(state, tensor)
    if tag is None or not tensor.dim():
        return size
    if dim is None:
        dim = tag.rows.axes[0] if tag.rows and tag.rows.axes else 0
    return _size(state, tag, dim % tensor.dim(), size)


def _size(state: WatchState, tag: Tag, dim: int, size: int) -> int:
    rows = tag.rows
    if type(size) is not int:
        return size
    if rows is None:
        is_distinct_count = dim == 0 and tag.mixing is not None and "unique" in tag.mixing.site.operator
        return state.number(size, IRREGULAR, tag.mixing) if is_distinct_count else size
    if rows.axes[:1] == (dim,):
        return state.number(size, COUNT)
    if dim == 0 and rows.is_single:
        return state.number(size, COUNT, sample=int(rows.owners.max()))
    return size


def item_of(state: WatchState, tensor: Tensor, value: int | float) -> int | float:
    """The `value` of a tensor's one entry, as the program should get it."""
    tag = state.tags.get(tensor)
    if tag is not None and tag.content is Content.PARTIAL_SUM:
        tag = state.settle(tensor, tag)
    if tag is None:
        return value
    if tag.kind is Kind.SUMMED:
        return state.number(value, tag.scaling or ShareScaling(state.listener.degree_of_sum(tensor)))
    if tag.kind is Kind.MIXED:
        return state.number(value, IRREGULAR, tag.mixing)
    if tag.rows and tag.rows.is_single:
        return state.number(value, COUNT, sample=int(tag.rows.owners.max()))
    return value


def length_of(state: WatchState, value: Any, length: int) -> int:
    """The `length` of a tensor, of one of a share's lists, or of a list with an item for each sample."""
    if isinstance(value, Tensor):
        return size_of(state, value, 0, length)
    if id(value) in state.sample_lists:
        return state.number(length, COUNT) if length in state.samples_by_size else length
    if type(value) not in (list, tuple) or not length or (length == 1 and not state.is_share_of_one):
        return length
    first = _sample_of(state, value[0])
    if first is None or (length > 1 and _sample_of(state, value[-1]) in (None, first)):
        return length
    return state.number(length, COUNT)


def _sample_of(state: WatchState, item: Any) -> int | None:
    if isinstance(item, ShareNumber):
        return item.sample
    if not isinstance(item, Tensor | dict | list | tuple):
        return None
    tensor = next(batch.tensors_in(item, depth=1), None)
    tag = None if tensor is None else _tag(state, tensor)
    return int(tag.rows.owners.max()) if tag and tag.rows and tag.rows.is_single else None


class LenReplacement:
    """Stands in for the built-in `len` while any watcher runs, since that can give only plain ints.

    It equals the original, so that compilers such as Numba find either in their tables.
    """

    def __init__(self) -> None:
        self._original: Callable[[Any], int] = builtins.len
        functools.update_wrapper(self, self._original)

    def __call__(self, value: Any, /) -> int:
        """The length of `value`."""
        length = self._original(value)
        if type(value) in (str, dict) or callsite.is_runtime(sys._getframe(1).f_code.co_filename):
            return length
        watcher = current.active()
        return length if watcher is None else watcher.length_of(value, length)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("builtins:len",)

    def update(self) -> None:
        """Put it in place or take it away, as `current.RUNNING` now requires."""
        if current.RUNNING and builtins.len is self._original:
            builtins.len = self
        elif not current.RUNNING and builtins.len is self:
            builtins.len = self._original
            dispatch.keep_known_to_dynamo(self._original)


def _is_count(state: WatchState, value: Any) -> bool:
    if not isinstance(value, ShareNumber):
        return False
    return value.watch is state.token and value.sample is None and value.scaling.degree == 1


def tag_by_size(state: WatchState, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
    """Give a sample axis to a result whose size in it was given as a `ShareNumber`, if owners show none."""
    tag = state.tags.get(result)
    if result.is_nested or (tag is not None and (tag.rows is None or tag.rows.owners.size > 1)):
        return
    axis = _sized_axis(state, name, [*args, *kwargs.values()], result)
    if axis is None:
        return
    if tag is None:
        content = Content.POSITIONS if name in _RANGES else Content.INPUT
        if name == "__getitem__" and _is_table(state, *args):
            content = Content.TABLE if result.is_floating_point() else Content.POSITIONS
        mixing = Mixing(Reason.POSITION, Site.here("slice")) if content is Content.TABLE else None
        tag = Tag(Kind.ROWS, row_maps.unknown(result.dim()), content, mixing=mixing)
    assert tag.rows is not None
    is_picked = name == "__getitem__" and (tag.rows.axes or tag.rows.is_known)
    if not is_picked and (name in groups.RESHAPES or not tag.rows.axes):
        rows = row_maps.RowMap(tag.rows.owners, (axis,))
        state.tags.set_view(result, tag._replace(rows=rows))


def _is_table(state: WatchState, source: Tensor, key: Any) -> bool:
    """Whether `source[key]` takes the first of a constant's unequal rows, as many as the share has samples.

    Noise is no constant, and neither is the state that an RNN's last step has left.
    """
    if source.shape in state.drawn_shapes or not (state.is_first or isinstance(source, nn.Parameter)):
        return False
    for _, dim, part in positions.subscripts(key, source.dim()):
        if isinstance(part, slice) and part.start is None and _is_count(state, part.stop):
            return bool(source.shape[dim] > part.stop and (source != source.narrow(dim, 0, 1)).any())
    return False


def _sized_axis(state: WatchState, name: str, arguments: list[Any], result: Tensor) -> int | None:
    if name in _RANGES or name in ("eye", "randperm"):
        return 0 if any(_is_count(state, each) for each in arguments[: 3 if name in _RANGES else 1]) else None
    if name == "__getitem__":
        key = arguments[1] if isinstance(arguments[1], tuple) else (arguments[1],)
        parts = [each for each in key if isinstance(each, slice) and _is_count(state, each.stop)]
        wanted = [each.stop.plain - operator.index(each.start or 0) for each in parts]
        return next((dim for dim, size in enumerate(result.shape) if size in wanted), None)
    sequences = [each for each in arguments if isinstance(each, list | tuple)]
    for given in (*sequences, [each for each in arguments if isinstance(each, int)]):
        if len(given) == result.dim():
            for dim, size in enumerate(given):
                if _is_count(state, size) and (result.shape[dim] == size or name in ("repeat", "tile")):
                    return dim
    if name == "repeat_interleave" and _is_count(state, arguments[1]) and result.dim():
        return (arguments[2] if len(arguments) > 2 and isinstance(arguments[2], int) else 0) % result.dim()
    return None


def tag_by_value(state: WatchState, data: Any, result: Tensor) -> None:
    """Tag a tensor that was made of Python's numbers, if those are `ShareNumber`s."""
    values = list(data) if isinstance(data, list | tuple) else [data]
    numbers = [each for each in values if isinstance(each, ShareNumber) and each.watch is state.token]
    if not numbers:
        return
    owners = [number.sample for number in numbers]
    if None not in owners:
        if len(set(owners)) == len(values) > 1:
            state.tags.set_result(result, Tag(Kind.ROWS, row_maps.along(0, 1, np.array(owners))))
    elif len(values) > 1:  # As in `torch.tensor(x.shape)`, whose other entries are constants.
        for number in numbers:
            float(number)
    elif numbers[0].mixing:
        state.tags.set_result(result, Tag(Kind.MIXED, mixing=numbers[0].mixing))
    elif result.numel() == 1:
        state.tags.set_result(result, Tag(Kind.SUMMED, scaling=numbers[0].scaling))
    else:
        float(numbers[0])
