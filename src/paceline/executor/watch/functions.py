"""Follows what only the program's calls of PyTorch's Python API show: sizes, numbers and indices."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline._torch.operators import dispatch
from paceline.executor.watch import composites, positions, sizes
from paceline.executor.watch.counts import comparisons
from paceline.executor.watch.counts.numbers import COUNT, ShareNumber
from paceline.executor.watch.mixing import Mixing, Reason, Site
from paceline.executor.watch.operation import tensors_among
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.rules.shortcuts import SHORTCUTS
from paceline.executor.watch.state import WatchState
from paceline.executor.watch.tags import PLAIN_HISTORY, Kind, Tag
from paceline.util import callsite
from paceline.util import operator_groups as groups

# Each with the position of its data.
_FROM_NUMBERS: dict[Any, int] = {
    **dict.fromkeys([torch.tensor, torch.as_tensor, torch.asarray, torch.scalar_tensor], 0),
    **dict.fromkeys([Tensor.new_tensor, torch.full, torch.full_like], 1),
    Tensor.new_full: 2,
}
_ARITHMETIC = groups.name_set(
    "add sub rsub mul div true_divide truediv rdiv rtruediv pow rpow clamp clamp_min clamp_max"
)
_NO_NUMBERS = frozenset([Tensor, torch.nn.Parameter, int, float, bool, type(None)])
_HANDLER_DEPTH = 3  # The frames that lie above the mode's `__torch_function__`.


class FunctionWatcher:
    """The handler of a watcher's function mode."""

    def __init__(self, state: WatchState) -> None:
        self._state = state
        self._special: dict[Any, Callable[[Any, Any, Any], Any]] = {
            **dict.fromkeys([Tensor.shape.__get__, Tensor.size], self._size),  # type: ignore[attr-defined]
            **dict.fromkeys([Tensor.numel, Tensor.nelement, torch.numel], self._numel),
            **dict.fromkeys([Tensor.item, Tensor.tolist], self._item),
            **dict.fromkeys([Tensor.__float__, Tensor.__int__], self._convert),
            **dict.fromkeys([Tensor.numpy, Tensor.__array__], self._export),
            **dict.fromkeys([F.cross_entropy, F.kl_div], self._loss_with_own_count),
            **dict.fromkeys(_FROM_NUMBERS, self._from_numbers),
            **dict.fromkeys([Tensor.squeeze, torch.squeeze], self._squeeze),
            **dict.fromkeys(SHORTCUTS, self._shortcut),
            Tensor.__getitem__: self._getitem,
            Tensor.data.__set__: self._set_data,  # type: ignore[attr-defined]
        }

    def __call__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call, and return its result."""
        if self._state.pauses:
            return function(*args, **kwargs)
        if special := self._special.get(function):
            return special(function, args, kwargs)
        if composite := composites.handler_of(function):
            return composite(self._state, function, args, kwargs)
        return self._run(function, args, kwargs)

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run a call, and let its operators know the `ShareNumber`s among its arguments."""
        state = self._state
        name = getattr(function, "__name__", "")
        arguments = (*args, *kwargs.values()) if kwargs else args
        if name.strip("_") in _ARITHMETIC:
            with state.tagging():
                arguments = tuple(map(state.conversions.recover, arguments))
                if state.chosen_factors and any(getattr(each, "requires_grad", False) for each in args):
                    self._note_chosen_factor()
        numbers = _numbers_among(arguments, state.token)
        if not numbers:
            return function(*args, **kwargs)
        state.numbers = numbers
        try:
            result = function(*args, **kwargs)
        finally:
            state.numbers = ()
        if isinstance(result, Tensor):
            with state.tagging():
                sizes.tag_by_size(state, name, args, kwargs, result)
        return result

    def _note_chosen_factor(self) -> None:
        """If a branch has chosen the number by which this call scales a tensor, it decides the loss."""
        place = comparisons.running_place()
        if place in self._state.chosen_factors:
            self._state.note_threshold(self._state.chosen_factors[place])

    def _shortcut(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Run a layer unwatched, if its operands have no history and a rule for the whole call applies."""
        state = self._state
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        with dispatch.torch_function_guard()():
            tags = [state.tags.get(tensor) for tensor in tensors]
            is_plain = bool(args and tags) and tensors[0].dim() == max(each.dim() for each in tensors)
        is_plain = is_plain and all(not tag or (tag.rows and tag[2:] == PLAIN_HISTORY) for tag in tags)
        found = SHORTCUTS[function]([tag and tag.rows for tag in tags]) if is_plain else None
        if not found:
            return self._run(function, args, kwargs)
        with state.paused():
            returned = function(*args, **kwargs)
        with dispatch.torch_function_guard()():
            for result, rows in zip(tensors_among([returned]), found, strict=False):
                if result is not tensors[0]:
                    state.tags.set_result(
                        result, Tag(Kind.ROWS, rows.leading(rows.axes[0] + 1, result.dim()))
                    )
        return returned

    def _size(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not _is_called_by_program():
            return result
        if isinstance(result, torch.Size):
            result = sizes.shape_of(self._state, args[0], result)
        elif isinstance(dim := args[1] if len(args) > 1 else kwargs.get("dim"), int):
            result = sizes.size_of(self._state, args[0], dim, result)
        return self._state.conversions.given.note(result)

    def _numel(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if args and _is_called_by_program():
            return self._state.conversions.given.note(sizes.size_of(self._state, args[0], None, result))
        return result

    def _item(self, function: Any, args: Any, kwargs: Any) -> Any:
        value = function(*args, **kwargs)
        if type(value) in (int, float):
            with self._state.paused(), self._state.tagging():
                value = self._state.conversions.given.note(sizes.item_of(self._state, args[0], value))
        return value

    def _convert(self, function: Any, args: Any, kwargs: Any) -> Any:
        """`float(x)` and `int(x)` can give only plain numbers."""
        value = self._item(function, args, kwargs)
        return int(value) if function is Tensor.__int__ else float(value)

    def _export(self, function: Any, args: Any, kwargs: Any) -> Any:
        state = self._state
        with state.paused():
            tag = state.tags.get(args[0])
            if tag and tag.rows and tag.rows.axes == (0,):
                state.exported_sizes.add(args[0].shape[0])
            return function(*args, **kwargs)

    def _from_numbers(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = self._run(function, args, kwargs)
        position = _FROM_NUMBERS[function]
        data = args[position] if position < len(args) else kwargs.get("fill_value", kwargs.get("data"))
        with self._state.tagging():
            sizes.tag_by_value(self._state, self._state.conversions.recover(data), result)
        return result

    def _loss_with_own_count(self, function: Any, args: Any, kwargs: Any) -> Any:
        """With probabilities as targets, and for `batchmean`, PyTorch divides a sum by a size itself."""
        state = self._state
        with state.tagging():
            scores, target = args[:2]
            tag = state.tags.get(scores)
            if tag and tag.rows and not tag.rows.is_single and scores.dim():
                if function is F.kl_div:
                    state.implied_numbers = [state.number(scores.shape[0], COUNT)]
                elif target.is_floating_point() and scores.dim() > 1:
                    state.implied_numbers = [state.number(scores.numel() // scores.shape[1], COUNT)]
        try:
            return self._run(function, args, kwargs)
        finally:
            state.implied_numbers = ()

    def _squeeze(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A bare `squeeze()` keeps the sample axis of a share of one, as it does that of the joint batch."""
        state = self._state
        with state.tagging():
            tag = state.tags.get(args[0]) if len(args) == 1 and not kwargs else None
        if not (tag and tag.rows and tag.rows.axes) or tag.is_selected:
            return self._run(function, args, kwargs)
        state.has_squeezed_rows = True
        if state.joint_sizes.get(1, 1) == 1:
            return self._run(function, args, kwargs)
        others = [dim for dim in range(tag.rows.ndim) if dim not in tag.rows.axes]
        return self._run(function, (args[0], others), {}) if others else args[0]

    def _getitem(self, function: Any, args: Any, kwargs: Any) -> Any:
        """No operator shows an index that is read as a number, or a slice that takes all the samples."""
        result = self._run(function, args, kwargs)
        state = self._state
        tensor, key = args
        with state.tagging():
            if _is_taken_by_literal(state, tensor, key):
                state.tags.set_view(
                    result, Tag(Kind.MIXED, mixing=Mixing(Reason.POSITION, Site.here("index")))
                )
                return result
        first = key[0] if isinstance(key, tuple) and key else key
        if isinstance(first, ShareNumber) or (isinstance(first, Tensor) and not first.dim()):
            retag = functools.partial(_taken_by_number, state, first)
        elif isinstance(first, slice) and type(first.stop) is int and first.step is None:
            retag = functools.partial(_taken_whole, state, tensor, first)
        else:
            return result
        with state.tagging():
            source, tag = state.tags.get(tensor), state.tags.get(result)
            if source and source.rows and 0 in source.rows.axes and tag and tag.rows:
                state.tags.set_view(result, retag(tag))
        return result

    def _set_data(self, function: Any, args: Any, kwargs: Any) -> Any:
        with self._state.paused():
            function(*args, **kwargs)
        with self._state.tagging():
            self._state.tags.note_site(args[1], "data")


def _is_called_by_program() -> bool:
    """For a special handler: whether the call that it handles is not PyTorch's or Paceline's own."""
    frame = sys._getframe(_HANDLER_DEPTH)
    while frame.f_back and frame.f_code.co_name == "__torch_function__":  # Of the program's own modes.
        frame = frame.f_back
    return not callsite.is_runtime(frame.f_code.co_filename)


def _is_taken_by_literal(state: WatchState, tensor: Tensor, key: Any) -> bool:
    """Whether `tensor[key]` picks samples of a whole share by positions that its source writes out."""
    tag = state.tags.get(tensor)
    if not (tag and tag.rows and tag.rows.is_known) or tag.part or tag.is_selected or state.has_pieces:
        return False
    for subscript in positions.subscripts(key, tensor.dim()):
        if subscript.dim in tag.rows.axes and (size := tensor.shape[subscript.dim]) == len(
            tag.rows.samples()
        ):
            return positions.is_literal_part(subscript, size, state.joint_sizes.get(size, 0))
    return False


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


def _numbers_among(values: Iterable[Any], token: object) -> list[ShareNumber]:
    """This step's `ShareNumber`s among arguments, in their tuples and slices too."""
    found = []
    for value in values:
        if type(value) in _NO_NUMBERS:
            continue
        if isinstance(value, ShareNumber):
            if value.watch is token and value.sample is None:
                found.append(value)
        elif isinstance(value, tuple | list):
            found += _numbers_among(value[:8], token)
        elif type(value) is slice:
            found += _numbers_among((value.start, value.stop), token)
    return found
