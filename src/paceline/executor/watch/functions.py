"""Follows what only the program's calls of PyTorch's Python API show: sizes, numbers, and whole layers."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.executor.watch import positions, sizes
from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Mixing, Reason, SamplesMix, Site
from paceline.executor.watch.numbers import COUNT, ShareNumber
from paceline.executor.watch.operation import tensors_among
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.state import WatchState
from paceline.executor.watch.tags import Content, Kind, Tag
from paceline.util import callsite
from paceline.util import operator_groups as groups

Pause = Callable[[], contextlib.AbstractContextManager[None]]

_SIZES = {Tensor.shape.__get__, Tensor.size}  # type: ignore[attr-defined]
_NUMELS = {Tensor.numel, Tensor.nelement, torch.numel}
_ITEMS = {Tensor.item, Tensor.tolist}
_CONVERSIONS = {Tensor.__float__, Tensor.__int__}
_EXPORTS = {Tensor.numpy, Tensor.__array__}
_BACKWARD = {Tensor.backward, torch.autograd.backward}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# Each with the position of its data.
_FROM_NUMBERS: dict[Any, int] = {
    **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray, torch.scalar_tensor], 0),
    **dict.fromkeys([Tensor.new_tensor, torch.full, torch.full_like], 1),
    Tensor.new_full: 2,
}
_RECURRENT = {getattr(torch, name) for name in groups.RECURRENT}
_HANDLER_DEPTH = 3  # The frames that lie above the mode's `__torch_function__`.
_COLLECTIVES = "torch.distributed"


class FunctionWatcher:
    """The handler of a watcher's function mode."""

    def __init__(self, state: WatchState, pause: Pause) -> None:
        self._state = state
        self._pause = pause
        self._special: dict[Any, Callable[[Any, Any, Any], Any]] = {
            **dict.fromkeys(_SIZES, self._size),
            **dict.fromkeys(_NUMELS, self._numel),
            **dict.fromkeys(_ITEMS, self._item),
            **dict.fromkeys(_CONVERSIONS, self._convert),
            **dict.fromkeys(_BACKWARD, self._run_paused),
            **dict.fromkeys(_FROM_NUMBERS, self._from_numbers),
            **dict.fromkeys(_RECURRENT, self._recurrent),
            Tensor.__getitem__: self._getitem,
            **dict.fromkeys(_EXPORTS, self._export),
            _SET_DATA: self._set_data,
            torch.autograd.grad: self._grad,
            F.cross_entropy: self._loss_with_own_count,
            torch.einsum: self._einsum,
            F.kl_div: self._loss_with_own_count,
        }

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call, and return its result."""
        if self._state.pauses:
            return function(*args, **kwargs)
        special = self._special.get(function)
        if special is not None:
            return special(function, args, kwargs)
        name = getattr(function, "__name__", "")
        if name == "cond":  # Under a dispatch mode its branches are not traced, and its backward pass fails.
            predicate, if_true, if_false, operands = args
            return (if_true if predicate else if_false)(*operands)
        if name == "_pad_packed_sequence":
            return self._pad_packed(function, args, kwargs)
        if (getattr(function, "__module__", None) or "").startswith(_COLLECTIVES):
            return self._collective(function, args, kwargs)
        return self._run(function, args, kwargs)

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        state = self._state
        numbers = _numbers_among((*args, *kwargs.values()) if kwargs else args, state.token)
        if not numbers:
            return function(*args, **kwargs)
        state.numbers = numbers
        try:
            result = function(*args, **kwargs)
        finally:
            state.numbers = ()
        if isinstance(result, Tensor):
            with self._pause():
                sizes.tag_by_size(state, getattr(function, "__name__", ""), args, kwargs, result)
        return result

    def _run_paused(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self._pause():
            return function(*args, **kwargs)

    def _size(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not _is_called_by_program():
            return result
        if isinstance(result, torch.Size):
            return sizes.shape_of(self._state, args[0], result)
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        return sizes.size_of(self._state, args[0], dim, result) if isinstance(dim, int) else result

    def _numel(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return (
            sizes.size_of(self._state, args[0], None, result) if args and _is_called_by_program() else result
        )

    def _item(self, function: Any, args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if type(value) not in (int, float):
            return value
        with self._pause():
            return sizes.item_of(self._state, args[0], value)

    def _convert(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`float(x)` and `int(x)` can give only plain numbers."""
        value = self._item(function, args, kwargs)
        return int(value) if function is Tensor.__int__ else float(value)

    def _getitem(self, function: Any, args: Any, kwargs: Any) -> Any:
        """No operator shows an index that is read as a number, or a slice that takes all the samples."""
        result = self._run(function, args, kwargs)
        state = self._state
        tensor, key = args
        first = key[0] if isinstance(key, tuple) and key else key
        is_number = isinstance(first, ShareNumber) or (isinstance(first, Tensor) and not first.dim())
        is_prefix = isinstance(first, slice) and type(first.stop) is int and first.step is None
        if is_number or is_prefix:
            with self._pause():
                source, tag = state.tags.get(tensor), state.tags.get(result)
                if source and source.rows and 0 in source.rows.axes and tag and tag.rows:
                    tag = (
                        _taken_by_number(state, first, tag)
                        if is_number
                        else _taken_whole(state, tensor, first, tag)
                    )
                    state.tags.set_view(result, tag, with_aliases=False)
        return result

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self._pause():
            tag = self._state.tags.get(args[0])
            if tag and tag.rows and tag.rows.axes == (0,):
                self._state.exported_sizes.add(args[0].shape[0])
            return function(*args, **kwargs)

    def _from_numbers(self, function: Any, args: Any, kwargs: Any) -> Any:
        position = _FROM_NUMBERS[function]
        data = args[position] if position < len(args) else kwargs.get("fill_value", kwargs.get("data"))
        result = self._run(function, args, kwargs)
        with self._pause():
            sizes.tag_by_value(self._state, data, result)
        return result

    def _loss_with_own_count(self, function: Any, args: Any, kwargs: Any) -> Any:
        """With probabilities as targets, and for `batchmean`, PyTorch divides a sum by a size itself."""
        state = self._state
        with self._pause():
            scores = args[0]
            tag = state.tags.get(scores)
            if tag and tag.rows and not tag.rows.is_single and scores.dim() > 1 and scores.shape[1]:
                count = scores.shape[0] if function is F.kl_div else scores.numel() // scores.shape[1]
                if function is F.kl_div or args[1].is_floating_point():
                    state.implied_numbers = [state.number(count, COUNT)]
        try:
            return self._run(function, args, kwargs)
        finally:
            state.implied_numbers = ()

    def _einsum(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Its own operators lose track of an axis of size 1, so in a share of one its letters decide."""
        state = self._state
        if not (state.is_share_of_one and isinstance(args[0], str) and "->" in args[0]):
            return function(*args, **kwargs)
        with self._pause():
            operands = tensors_among(args[1:])
            terms, result_term = groups.einsum_letters(args[0], [each.dim() for each in operands])
            tags = [
                (term, tag)
                for term, each in zip(terms, operands, strict=True)
                if (tag := state.tags.get(each))
            ]
            letters = {term[axis] for term, tag in tags if tag.rows for axis in tag.rows.axes}
            if len(letters) == 1 and letters <= set(result_term) and all(tag.rows for _, tag in tags):
                result = function(*args, **kwargs)
                owners = np.array(max(int(tag.rows.owners.max()) for _, tag in tags if tag.rows))
                rows = row_maps.along(result_term.index(letters.pop()), result.dim(), owners)
                state.tags.set_view(result, Tag(Kind.ROWS, rows))
                return result
        return function(*args, **kwargs)

    def _set_data(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self._pause():
            self._state.tags.note_site(args[1], "data")
            return function(*args, **kwargs)

    def _collective(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A single number is taken for a count even if it looks common: it may have come through Python."""
        store = self._state.tags
        with self._pause():
            result = function(*args, **kwargs)
            tensors = tensors_among((*args, *kwargs.values()))
            is_count = function.__name__ == "all_reduce" and tensors[0].numel() == 1
            if is_count or any(store.get(tensor) for tensor in tensors):
                site = Site.here(function.__name__)
                is_input_kept = "gather" in function.__name__ and function.__name__ != "gather"
                written = tensors[:-1] if is_input_kept else tensors
                for tensor in written:
                    store.set_written(tensor, Tag(Kind.MIXED, mixing=Mixing(Reason.COLLECTIVE, site)), site)
        return result

    def _grad(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A gradient has its input's rows. One with respect to a common tensor sums over the samples."""
        store = self._state.tags
        with self._pause():
            outputs = [tag for tensor in tensors_among([args[0]]) if (tag := store.get(tensor))]
        if not outputs:  # Under `torch.func`, only operators see the tensors that have tags.
            return function(*args, **kwargs)
        with self._pause():
            gradients = function(*args, **kwargs)
            mixed = next((tag for tag in outputs if tag.kind is Kind.MIXED), None)
            output = tensors_among([args[0]])[0]
            is_of_mean = outputs[0].kind is Kind.SUMMED and self._state.listener.degree_of_sum(output) != 1
            for source, gradient in zip(args[1], gradients, strict=False):
                if isinstance(source, Tensor) and gradient is not None and gradient.shape == source.shape:
                    tag = mixed or _gradient_tag(store.get(source), outputs[0], gradient.dim())
                    if tag.rows and is_of_mean:
                        scaling = Mixing(Reason.MEAN_GRADIENT, Site.here("grad"))
                        tag = tag._replace(content=Content.SCALED, mixing=scaling)
                    store.set_view(gradient, tag)
        return gradients

    def _whole_layer(
        self, function: Any, args: Any, kwargs: Any, rule: Callable[[RowMap, Any], Sequence[RowMap]]
    ) -> Any:
        """Run a layer that would fall apart into many operators, and tag its results by `rule`."""
        state = self._state
        with self._pause():
            results = function(*args, **kwargs)
            tags = [tag for tensor in tensors_among(args[:3]) if (tag := state.tags.get(tensor))]
            if not tags:
                return results
            state.has_seen_rows = True
            source = state.tags.get(args[0])
            mixing = next((tag.mixing for tag in tags if tag.kind is Kind.MIXED), None)
            uses = frozenset().union(*(tag.uses for tag in tags))
            if source and source.part:
                uses |= {state.part_uses.use(source.part, function.__name__, 0)}
            try:
                if any(tag.kind is Kind.SUMMED for tag in tags):
                    raise SamplesMix(Reason.STATISTIC)
                rows = rule(
                    source.rows if source and source.rows else row_maps.unknown(args[0].dim()), results
                )
            except SamplesMix as error:
                mixing = mixing or Mixing(error.reason, Site.here(function.__name__))
            for index, result in enumerate(results):
                tag = Tag(Kind.MIXED, mixing=mixing) if mixing else Tag(Kind.ROWS, rows[index], uses=uses)
                state.tags.set_result(result, tag)
        return results

    def _recurrent(self, function: Any, args: Any, kwargs: Any) -> Any:
        def padded(rows: RowMap, results: Any) -> list[RowMap]:
            batch_dim = 0 if args[-1] else 1
            if 1 - batch_dim in rows.axes:
                raise SamplesMix(Reason.SEQUENCE)
            hidden = rows.moved([1 if dim == batch_dim else None for dim in range(3)], 3)
            return [rows.without([1 - batch_dim, 2]), hidden, hidden]

        def packed(rows: RowMap, results: Any) -> list[RowMap]:
            first_step = RowMap(rows.owners[: int(args[1][0])], rows.axes).moved([1, None], 3)
            return [rows.without([1]), first_step, first_step]

        is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
        return self._whole_layer(function, args, kwargs, packed if is_packed else padded)

    def _pad_packed(self, function: Any, args: Any, kwargs: Any) -> Any:
        def rule(rows: RowMap, results: Any) -> list[RowMap]:
            padded, lengths = results
            if not rows.axes:
                return [row_maps.guess(rows, (), result.shape) for result in results]
            owners = np.ravel(rows.leading(1, 1).owners)[: len(lengths)]
            return [row_maps.along(0 if args[2] else 1, padded.dim(), owners), row_maps.along(0, 1, owners)]

        return self._whole_layer(function, args, kwargs, rule)


def _is_called_by_program() -> bool:
    """For a special handler: whether the call that it handles is not PyTorch's or Paceline's own."""
    frame = sys._getframe(_HANDLER_DEPTH)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":  # Of the program's own modes.
        frame = frame.f_back
    return not callsite.is_runtime(frame.f_code.co_filename)


def _taken_by_number(state: WatchState, index: Tensor | ShareNumber, tag: Tag) -> Tag:
    """The tag of `x[index]`, which is MIXED if a comparison of the samples has given the index."""
    if isinstance(index, Tensor):
        of_index = state.tags.get(index)
        return of_index if of_index and of_index.kind is Kind.MIXED else tag
    return Tag(Kind.MIXED, mixing=index.mixing) if index.mixing else tag


def _taken_whole(state: WatchState, tensor: Tensor, part: slice, tag: Tag) -> Tag:
    """The tag of `x[:stop]`. If that is all of `x`, a loop may go on to take parts in the same place."""
    assert tag.rows is not None
    size = len(tensor)
    if part.start or part.stop < size or not tag.rows.is_known or tag.part:
        return tag
    if part.stop == 1 and state.is_share_of_one:
        return tag._replace(rows=RowMap(tag.rows.owners, ()))
    return tag._replace(part=positions.whole(tag.rows.samples()))


def _gradient_tag(source: Tag | None, output: Tag, ndim: int) -> Tag:
    if source and source.rows and source.rows.is_known:
        return Tag(Kind.ROWS, source.rows, uses=output.uses)
    if output.rows and output.rows.is_single:
        return Tag(Kind.ROWS, row_maps.guess(output.rows, (), (1,) * ndim), uses=output.uses)
    if source and source.rows:
        return Tag(Kind.ROWS, source.rows, Content.COMPUTED, output.uses)
    if output.rows:  # Perhaps with respect to points that the step has made from Python's numbers.
        return Tag(Kind.ROWS, row_maps.unknown(ndim), uses=output.uses)
    return Tag(Kind.MIXED, mixing=Mixing(Reason.GRADIENT, Site.here("grad")))


def _numbers_among(values: Iterable[Any], token: object) -> list[ShareNumber]:
    """This step's `ShareNumber`s among arguments, in their tuples and slices too."""
    found = []
    for value in values:
        if isinstance(value, ShareNumber):
            if value.watch is token and value.sample is None:
                found.append(value)
        elif isinstance(value, tuple | list):
            found += _numbers_among(value[:8], token)
        elif type(value) is slice:
            found += _numbers_among((value.start, value.stop), token)
    return found
