"""Calls that run unwatched and are tagged as a whole, since their own operators would mislead or not show."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Mixing, Reason, SamplesMix, Site
from paceline.executor.watch.operation import tensors_among
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.state import BackwardPass, WatchState
from paceline.executor.watch.tags import Content, Kind, Tag
from paceline.util import operator_groups as groups

# It gets the state, the function, and that function's positional and keyword arguments.
Handler = Callable[[WatchState, Any, Any, Any], Any]
# It gets a layer's input's rows, its arguments and its results, and gives the rows of each result.
LayerRule = Callable[[RowMap, Any, Any], Sequence[RowMap]]

# Under a dispatch mode they would compute the vectors too, by an algorithm that rounds differently.
_SPECTRA = groups.name_set("linalg_eigvals linalg_eigvalsh linalg_svdvals")


@functools.lru_cache(maxsize=4096)
def handler_of(function: Any) -> Handler | None:
    """What runs a call of `function` and tags its results, if it is such a call."""
    name = getattr(function, "__name__", "")
    if function in (Tensor.backward, torch.autograd.backward):
        return _backward
    if function == Tensor.grad.__get__:  # type: ignore[union-attr]
        return _read_grad
    if function is torch.autograd.grad:
        return _grad
    if function is torch.einsum:
        return _einsum
    if name in groups.RECURRENT:
        return functools.partial(_layer, _recurrent_rows)
    if name == "_pad_packed_sequence":
        return functools.partial(_layer, _padded_rows)
    if name in _SPECTRA:
        return functools.partial(_layer, _spectrum_rows)
    if name == "cond":
        return _cond
    if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        return _collective
    return None


def _unwatched(state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    with state.paused():
        return function(*args, **kwargs)


def _tags(state: WatchState, values: Sequence[Any]) -> list[Tag]:
    with state.paused():
        return [tag for tensor in tensors_among(values) if (tag := state.tags.get(tensor))]


def _cond(state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    """Under a dispatch mode, `torch.cond` does not trace its branches, and its backward pass then fails."""
    predicate, if_true, if_false, operands = args
    branch = if_true if predicate else if_false
    return branch(*operands)


def _collective(state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    """A single number is taken for a count even if it looks common: it may have come through Python."""
    result = _unwatched(state, function, args, kwargs)
    with state.tagging():
        name = function.__name__
        tensors = tensors_among((*args, *kwargs.values()))
        if _tags(state, tensors) or (name == "all_reduce" and tensors[0].numel() == 1):
            site = Site.here(name)
            written = tensors[:-1] if name.startswith("all_gather") else tensors
            for tensor in written:
                state.tags.set_written(tensor, Tag(Kind.MIXED, mixing=Mixing(Reason.COLLECTIVE, site)), site)
    return result


def _grad(state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    """A gradient has its input's rows. One with respect to a common tensor sums over the samples."""
    outputs, sources = args[:2]
    tags = _tags(state, outputs)
    if not tags:  # Under `torch.func`, only operators see the tensors that have tags.
        return function(*args, **kwargs)
    gradients = _unwatched(state, function, args, kwargs)
    with state.paused(), state.tagging():
        backward = _backward_pass(state, tags, outputs[0], "grad")
        for source, gradient in zip(sources, gradients, strict=False):
            if isinstance(source, Tensor) and gradient is not None and gradient.shape == source.shape:
                _tag_gradient(state, backward, source, gradient)
    return gradients


def _backward(state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    """Its gradients are tagged when they are read."""
    state.backward = None
    if tags := _tags(state, args[:1]):
        with state.paused(), state.tagging():
            state.backward = _backward_pass(state, tags, tensors_among(args[:1])[0], "backward")
    return _unwatched(state, function, args, kwargs)


def _read_grad(state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    """A parameter's is mixed if it sums over the share, until the executor's own backward pass may run."""
    gradient = function(*args, **kwargs)
    backward = state.backward
    if backward and gradient is not None and id(args[0]) not in backward.tagged:
        with state.tagging():
            source = state.tags.get(args[0])
            if source and source.rows:
                _tag_gradient(state, backward, args[0], gradient)
            elif source is None and backward.output.kind is Kind.SUMMED:
                state.tags.set_view(
                    gradient, Tag(Kind.MIXED, mixing=Mixing(Reason.OWN_BACKWARD, backward.site))
                )
                state.parameter_gradients.append(gradient)
                state.gradient_shapes.add(gradient.shape)
            backward.tagged.add(id(args[0]))
    return gradient


def _backward_pass(state: WatchState, tags: list[Tag], first: Tensor, name: str) -> BackwardPass:
    output = next((tag for tag in tags if tag.kind is Kind.MIXED), tags[0])
    is_of_mean = output.kind is Kind.SUMMED and state.listener.degree_of_sum(first) != 1
    return BackwardPass(output, is_of_mean, Site.here(name), set())


def _tag_gradient(state: WatchState, backward: BackwardPass, source: Tensor, gradient: Tensor) -> None:
    tag = _gradient_tag(state.tags.get(source), backward.output, gradient.dim())
    if tag.rows and backward.is_of_mean:
        tag = tag._replace(content=Content.SCALED, mixing=Mixing(Reason.MEAN_GRADIENT, backward.site))
    state.tags.set_view(gradient, tag)


def _gradient_tag(source: Tag | None, output: Tag, ndim: int) -> Tag:
    if output.kind is Kind.MIXED:
        return Tag(Kind.MIXED, mixing=output.mixing)
    rows = source.rows if source else None
    if output.rows and not (rows and rows.is_known):  # A sample's own, or of points made of Python's numbers.
        rows = (
            row_maps.guess(output.rows, (), (1,) * ndim)
            if output.rows.is_single
            else rows or row_maps.unknown(ndim)
        )
    if rows is None:
        return Tag(Kind.MIXED, mixing=Mixing(Reason.GRADIENT, Site.here("grad")))
    return Tag(Kind.ROWS, rows, uses=output.uses)


def _einsum(state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    """Its own operators lose track of an axis of size 1, so in a share of one its letters decide."""
    rows = None
    if state.is_share_of_one and isinstance(args[0], str) and "->" in args[0]:
        with state.tagging():
            rows = _einsum_rows(state, args[0], tensors_among(args[1:]))
    if rows is None:
        return function(*args, **kwargs)
    result = _unwatched(state, function, args, kwargs)
    with state.tagging():
        state.tags.set_view(result, Tag(Kind.ROWS, rows))
    return result


def _einsum_rows(state: WatchState, equation: str, operands: list[Tensor]) -> RowMap | None:
    """The result's rows, if the samples lie along one letter, which it keeps."""
    terms, result_term = groups.einsum_letters(equation, [each.dim() for each in operands])
    letters: set[str] = set()
    owner = row_maps.NOBODY
    for term, tag in zip(terms, map(state.tags.get, operands), strict=True):
        if tag and (tag.rows is None or tag.mixing):
            return None
        if tag and tag.rows:
            letters.update(term[axis] for axis in tag.rows.axes)
            owner = max(owner, int(tag.rows.owners.max()))
    if len(letters) != 1 or not letters <= set(result_term):
        return None
    return row_maps.along(result_term.index(letters.pop()), len(result_term), np.array(owner))


def _layer(rule: LayerRule, state: WatchState, function: Any, args: Any, kwargs: Any) -> Any:
    """Run a layer unwatched, and tag its results by `rule`."""
    returned = _unwatched(state, function, args, kwargs)
    results = tensors_among([returned])
    args = args or tuple(kwargs.values())
    if operands := _tags(state, args[:3]):
        state.has_seen_rows = True
        with state.tagging():
            for result in results:  # In case the rule fails.
                state.tags.set_result(result, Tag(Kind.ROWS, row_maps.unknown(result.dim())))
            tags = _layer_tags(
                state, function.__name__, operands, args, lambda rows: rule(rows, args, results)
            )
            for index, result in enumerate(results):
                state.tags.set_result(result, tags[index % len(tags)])
    return returned


def _layer_tags(
    state: WatchState, name: str, operands: list[Tag], args: Any, rule: Callable[[RowMap], Sequence[RowMap]]
) -> list[Tag]:
    """A tag for each result, or one for all."""
    if mixing := next((tag.mixing for tag in operands if tag.mixing), None):
        return [Tag(Kind.MIXED, mixing=mixing)]
    source = state.tags.get(args[0])
    uses = frozenset().union(*(tag.uses for tag in operands))
    if source and source.part:
        uses |= {state.part_uses.use(source.part, name, 0)}
    try:
        if any(tag.kind is Kind.SUMMED for tag in operands):
            raise SamplesMix(Reason.STATISTIC)
        found = rule(source.rows if source and source.rows else row_maps.unknown(args[0].dim()))
    except SamplesMix as error:
        return [Tag(Kind.MIXED, mixing=Mixing(error.reason, Site.here(name)))]
    return [Tag(Kind.ROWS, rows, uses=uses) for rows in found]


def _recurrent_rows(rows: RowMap, args: Any, results: Any) -> list[RowMap]:
    """Those of the outputs, and of the last hidden and cell states."""
    if isinstance(args[1], Tensor) and not args[1].is_floating_point():  # A packed sequence's batch sizes.
        first_step = RowMap(rows.owners[: int(args[1][0])], rows.axes).moved([1, None], 3)
        return [rows.without([1]), first_step, first_step]
    batch_dim = 0 if args[-1] else 1
    if 1 - batch_dim in rows.axes:
        raise SamplesMix(Reason.SEQUENCE)
    hidden = rows.moved([1 if dim == batch_dim else None for dim in range(3)], 3)
    return [rows.without([1 - batch_dim, 2]), hidden, hidden]


def _spectrum_rows(rows: RowMap, args: Any, results: Any) -> list[RowMap]:
    return [rows.leading(rows.ndim - 2, rows.ndim - 1)]


def _padded_rows(rows: RowMap, args: Any, results: Any) -> list[RowMap]:
    """Those of a packed sequence once it is padded, and of its lengths."""
    padded, lengths = results
    if not rows.axes:
        return [row_maps.guess(rows, (), result.shape) for result in results]
    owners = rows.leading(1, 1).owners[: len(lengths)]
    return [row_maps.along(0 if args[2] else 1, padded.dim(), owners), row_maps.along(0, 1, owners)]
