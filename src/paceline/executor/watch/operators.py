"""Runs each operator of a watched step, and tags its results."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.executor.watch import positions
from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.mixing import Mixing, Reason, SamplesMix, Site
from paceline.executor.watch.numbers import ShareNumber
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.rules.call import Answer, Call, Outcome
from paceline.executor.watch.signatures import Signature, signature_of
from paceline.executor.watch.state import WatchState
from paceline.executor.watch.tags import Content, Kind, Tag
from paceline.util.operator_groups import name_set

logger = logging.getLogger(__name__)

Operands = list[tuple[Tensor, Tag]]

_ADDITIONS = name_set("add sub")
_COPIES = name_set("_local_scalar_dense _to_copy clone")
_KEEP_SCALING = _COPIES | name_set("clamp clamp_max clamp_min")
_PERMUTATIONS = name_set("flip index index_select roll")
_PARTS = name_set("select slice split split_with_sizes unbind unsafe_split")
_INPUTS = (Content.INPUT, Content.SHUFFLED)
_ADDRESSES = (Content.POSITIONS, Content.OFFSETS)
_LAYERS = name_set("addmm bmm convolution embedding mm")


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among arguments or results, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            found += tensors_among(value)
    return found


class OperatorWatcher:
    """The handler of a watcher's dispatch mode."""

    def __init__(self, state: WatchState) -> None:
        self._state = state

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and return its result."""
        state = self._state
        if state.pauses:
            return op(*args, **kwargs)
        state.pauses += 1
        try:
            return _Operation(state, op, args, kwargs).run()
        finally:
            state.pauses -= 1


class _Operation:
    """One call of an operator."""

    __slots__ = ("_args", "_kwargs", "_op", "_operands", "_signature", "_state", "_tensors", "_written")

    def __init__(self, state: WatchState, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._state = state
        self._op = op
        self._args = args
        self._kwargs = kwargs
        self._signature: Signature = signature_of(op)
        self._tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
        tag_of = state.tags.get
        self._operands: Operands = [(tensor, tag) for tensor in self._tensors if (tag := tag_of(tensor))]
        self._written: Operands | list[tuple[Tensor, Tag | None]] = []

    def run(self) -> Any:
        """Run it, tag its results, and return them."""
        signature = self._signature
        numbers = self._numbers() if self._state.numbers else ()
        if signature.written:
            self._note_written()
        if signature.takes_only_shape or not (self._operands or numbers):
            result = self._op(*self._args, **self._kwargs)
            if signature.is_random or signature.keeps_shape or signature.name == "lift_fresh":
                self._tag_new(result)
            return result
        if signature.offsets:
            offsets = self._passed(signature.offsets)
            self._operands = [each for each in self._operands if id(each[0]) not in offsets]
        if signature.indices:
            self._drop_chosen_indices()
        mixing = self._mixing_of_operands(numbers)
        has_rows = any(tag.rows for _, tag in self._operands)
        if not mixing and not has_rows and (self._operands or numbers):
            return self._run_on_sums()
        result = self._op(*self._args, **self._kwargs)
        results = self._results(result)
        self._state.has_seen_rows |= has_rows
        if not mixing and has_rows and results:
            mixing = self._mixing_of_rows(numbers, results[0]) or self._follow_rows(result, results)
        if mixing:
            self._store(results, [Tag(Kind.MIXED, mixing=mixing)] * len(results))
        return result

    def _passed(self, names: Sequence[str]) -> dict[int, Tensor]:
        """The tensors given for these parameters, by `id`."""
        values = (self._signature.argument(name, self._args, self._kwargs) for name in names)
        return {id(tensor): tensor for tensor in tensors_among(values)}

    def _drop_chosen_indices(self) -> None:
        """One index that sums have chosen is control flow, as in a loop over the experts that have tokens."""
        indices = self._passed(self._signature.indices)
        self._operands = [
            (tensor, tag)
            for tensor, tag in self._operands
            if not (tag.kind is Kind.SUMMED and id(tensor) in indices and tensor.numel() == 1)
        ]

    def _note_written(self) -> None:
        """Remember the tags of what will be overwritten. An `out` argument is no operand."""
        signature = self._signature
        tags = {id(tensor): tag for tensor, tag in self._operands}
        self._written = [(tensor, tags.get(key)) for key, tensor in self._passed(signature.written).items()]
        outputs = self._passed([name for name in signature.written if name in self._kwargs])
        if signature.name == "copy" and id(self._args[1]) in tags and tags[id(self._args[1])].rows is None:
            target = tags.get(id(self._args[0]))
            if target is not None and target.kind is Kind.MIXED:
                outputs = {id(self._args[0]): self._args[0]}
        if outputs:
            inputs = {id(tensor) for tensor in tensors_among(self._args[signature.name == "copy" :])}
            self._operands = [each for each in self._operands if id(each[0]) not in outputs.keys() - inputs]

    def _numbers(self) -> list[ShareNumber]:
        """The call's `ShareNumber`s with which this operator computes."""
        if not self._signature.is_pointwise or self._signature.takes_only_shape:
            return []
        scalars = [each for each in (*self._args, *self._kwargs.values()) if isinstance(each, int | float)]
        return [number for number in self._state.numbers if number in scalars]

    def _mixing(self, reason: Reason) -> Mixing:
        return Mixing(reason, Site.here(self._signature.name))

    def _results(self, result: Any) -> list[Tensor]:
        if isinstance(result, Tensor):
            return [result]
        return tensors_among([result]) or [tensor for tensor, _ in self._written]

    def _mixing_of_operands(self, numbers: Sequence[ShareNumber]) -> Mixing | None:
        """Mixing that has happened before. Partial sums that this operator ends are settled."""
        meets_sum = bool(numbers)
        may_end_sum = False
        for _, tag in self._operands:
            if tag.kind is Kind.MIXED:
                return tag.mixing
            meets_sum |= tag.kind is Kind.SUMMED
            may_end_sum |= tag.content is Content.PARTIAL_SUM
        if may_end_sum and not meets_sum:
            signature = self._signature
            meets_sum = not (signature.is_view or signature.name in _COPIES or self._adds_samples())
        if meets_sum:
            state = self._state
            for index, (tensor, _) in enumerate(self._operands):
                tag = state.tags.get(tensor)  # It may be an operand twice.
                assert tag is not None
                is_fraction = all(each.is_floating_point() for each in self._tensors) or not numbers
                if state.is_partial_sum(tensor, tag) and (is_fraction or tag.content is Content.PARTIAL_SUM):
                    tag = state.settle(tensor, tag)
                self._operands[index] = tensor, tag
        if not any(tag.rows for _, tag in self._operands):
            return next((number.mixing for number in numbers if number.mixing), None)
        return None

    def _adds_samples(self) -> bool:
        """Whether it adds two values that are each a single sample's, or a partial sum."""
        if self._signature.name not in _ADDITIONS or len(self._operands) != 2:
            return False
        return all(
            tag.content is Content.PARTIAL_SUM or (tag.rows and tag.rows.is_single)
            for _, tag in self._operands
        )

    def _run_on_sums(self) -> Any:
        state = self._state
        numbers = [*state.numbers, *state.implied_numbers]
        result = state.listener.run_on_sums(self._op, self._args, self._kwargs, numbers)
        tags = [tag for _, tag in self._operands]
        keeps_scaling = len(tags) == 1 and (self._signature.is_view or self._signature.name in _KEEP_SCALING)
        tag = Tag(
            Kind.SUMMED,
            uses=frozenset().union(*(tag.uses for tag in tags)),
            is_selected=any(tag.is_selected for tag in tags),
            scaling=tags[0].scaling if keeps_scaling else None,
        )
        results = self._results(result)
        self._store(results, [tag] * len(results))
        return result

    def _mixing_of_rows(self, numbers: Sequence[ShareNumber], result: Tensor) -> Mixing | None:
        """Mixing by what the rows meet, wherever their samples lie."""
        is_float = result.is_floating_point()
        for number in numbers:
            if is_float or (number.mixing and result.dtype is torch.bool):
                return number.mixing or self._mixing(Reason.SIZE)
        for tensor, tag in self._operands:
            if tag.kind is Kind.SUMMED:
                return self._mixing(Reason.STATISTIC)
            if tag.content not in _ADDRESSES or id(tensor) in self._passed(self._signature.indices):
                continue
            if tag.content is Content.OFFSETS and (is_float or result.dtype is torch.bool):
                return tag.mixing
            is_weight = any(other.rows and other.rows.is_known for _, other in self._operands)
            if is_float and is_weight and self._signature.is_pointwise:
                return self._mixing(Reason.POSITION)
        return None

    def _follow_rows(self, result: Any, results: list[Tensor]) -> Mixing | None:
        """Tag the results by the operator's rule, or return how it mixes samples."""
        try:
            answer = self._answer(results)
        except SamplesMix as error:
            return self._excuse(error.reason, results)
        tag = self._inherited(results[0])
        if answer is Outcome.SUM:
            self._store(
                results, [Tag(Kind.SUMMED, uses=tag.uses, is_selected=tag.is_selected)] * len(results)
            )
            self._state.listener.on_sum(self._op, self._args, self._kwargs, result)
            return None
        if isinstance(answer, RowMap) and len(results) == 1:
            self._store(results, [self._with_rows(tag, answer, results, 0)])
            return None
        each = answer if isinstance(answer, Sequence) else [answer] * len(results)
        self._store(
            results, [rows and self._with_rows(tag, rows, results, index) for index, rows in enumerate(each)]
        )
        return None

    def _answer(self, results: list[Tensor]) -> Answer:
        signature = self._signature
        known = {id(tensor): tag.rows for tensor, tag in self._operands if tag.rows}
        if len(known) > 1 and any(tag.content is Content.SHUFFLED for _, tag in self._operands):
            known |= self._paired_at_random()
        if signature.rule is not None:
            is_one = self._state.is_share_of_one
            call = Call(
                signature.name, signature.parameters, self._args, self._kwargs, results, known, is_one
            )
            try:
                return signature.rule(call)
            except SamplesMix:
                raise
            except Exception:
                if self._state.is_strict:
                    raise
                logger.debug("The rule for %s failed, so its owners are unknown.", self._op, exc_info=True)
        return [self._guess(result) for result in results]

    def _paired_at_random(self) -> dict[int, RowMap]:
        """Permuted data that meets other rows is augmentation, and counts as theirs."""
        shuffled = {id(tensor): tag.rows for tensor, tag in self._operands if tag.content is Content.SHUFFLED}
        if not any(
            tag.rows and tag.rows.is_known and id(each) not in shuffled for each, tag in self._operands
        ):
            return {}
        return {key: rows.anonymous() for key, rows in shuffled.items() if rows}

    def _guess(self, result: Tensor) -> RowMap:
        """For an operator without a rule."""
        if result.is_nested or any(tensor.is_nested for tensor in self._tensors):
            return row_maps.unknown(result.dim())
        tensor, tag = self._operands[0]
        if tag.rows is None or (tag.rows.is_single and len(self._samples_of_operands()) > 1):
            return row_maps.unknown(result.dim())
        return row_maps.guess(tag.rows, tensor.shape, result.shape)

    def _samples_of_operands(self) -> frozenset[int]:
        return frozenset().union(*(tag.rows.samples() for _, tag in self._operands if tag.rows))

    def _excuse(self, reason: Reason, results: list[Tensor]) -> Mixing | None:
        """Tag the results of two operators that mix samples harmlessly so far. Return any other's mixing."""
        first = results[0]
        tag = self._inherited(first)
        if self._adds_samples() and self._signature.name == "add":
            tag = tag._replace(rows=row_maps.unknown(first.dim()), content=Content.PARTIAL_SUM)
        elif self._signature.name == "cumsum" and not first.is_floating_point():
            rows = self._operands[0][1].rows
            tag = tag._replace(
                rows=rows and rows.anonymous(), content=Content.OFFSETS, mixing=self._mixing(reason)
            )
        else:
            return self._mixing(reason)
        self._store(results, [tag])
        return None

    def _inherited(self, result: Tensor) -> Tag:
        """What results take over from the operands, wherever their samples lie."""
        signature = self._signature
        first = self._operands[0][1]
        if signature.is_view:
            return first
        uses = first.uses
        is_selected = signature.name in ("masked_select", "nonzero")
        is_sorted = signature.name == "sort"
        for index, (_, tag) in enumerate(self._operands):
            if tag.uses is not uses:
                uses |= tag.uses
            if tag.part:
                uses |= {self._state.part_uses.use(tag.part, signature.name, index)}
            is_selected |= tag.is_selected
            is_sorted |= tag.is_sorted
        if signature.name == "index":
            is_selected |= any(each.dtype is torch.bool for each in self._tensors[1:])
        content, mixing = self._content(result)
        return Tag(Kind.ROWS, first.rows, content, uses, None, is_selected, is_sorted, mixing)

    def _content(self, result: Tensor) -> tuple[Content, Mixing | None]:
        tags = [tag for _, tag in self._operands]
        if all(tag.content is Content.COMPUTED for tag in tags):
            return Content.COMPUTED, None
        if self._signature.indices:
            indices = self._passed(self._signature.indices)
            values = [tag for tensor, tag in self._operands if id(tensor) not in indices]
            tags = values or [tag for tag in tags if tag.content not in _ADDRESSES]
        for content in (Content.PARTIAL_SUM, Content.OFFSETS, Content.POSITIONS):
            for tag in tags:
                if tag.content is content and result.dtype is not torch.bool:
                    is_kept = (
                        content is not Content.POSITIONS or len(tags) == 1 or not result.is_floating_point()
                    )
                    return (content, tag.mixing) if is_kept else (Content.COMPUTED, None)
        meets_model = self._signature.name in _LAYERS or any(tensor.requires_grad for tensor in self._tensors)
        if meets_model or not all(tag.content in _INPUTS for tag in tags):
            return Content.COMPUTED, None
        known = {tag.content for _, tag in self._operands if tag.rows and tag.rows.is_known}
        return Content.SHUFFLED if known == {Content.SHUFFLED} else Content.INPUT, None

    def _with_rows(self, tag: Tag, rows: RowMap, results: list[Tensor], index: int) -> Tag:
        """The tag of one result."""
        name = self._signature.name
        if rows.ndim != results[index].dim():
            rows = row_maps.guess(rows, (0,) * rows.ndim, results[index].shape)
        source = self._operands[0][1].rows
        if rows is source:
            return (
                tag
                if tag.rows is rows and not (tag.is_sorted and name == "sort")
                else self._sorted(tag, rows)
            )
        assert source is not None
        tag = (
            self._sorted(tag, rows)
            if tag.is_sorted and not self._signature.is_view
            else tag._replace(rows=rows)
        )
        if tag.part and not rows.is_known:
            return tag._replace(part=None)
        if name in _PARTS and source.is_known and source.axes:
            return tag._replace(part=self._part(source, rows, results, index) or tag.part)
        if name in _PERMUTATIONS and tag.content is Content.INPUT and self._permutes(source, rows):
            return tag._replace(content=Content.SHUFFLED)
        return tag

    def _sorted(self, tag: Tag, rows: RowMap) -> Tag:
        """Rows stay sorted until they are back in the samples' order."""
        is_sorted = tag.is_sorted and any((np.diff(rows.owners, axis=axis) < 0).any() for axis in rows.axes)
        return tag._replace(rows=rows, is_sorted=is_sorted)

    def _permutes(self, source: RowMap, rows: RowMap) -> bool:
        """Whether the samples change places, in a way that their data has no say in."""
        if any(tag.rows and tag.rows.is_known for _, tag in self._operands[1:]):
            return False
        return source.owners.size == rows.owners.size and source.owners.tobytes() != rows.owners.tobytes()

    def _part(self, source: RowMap, rows: RowMap, results: list[Tensor], index: int) -> positions.Part | None:
        """The part that a view takes, if it leaves out any of the samples."""
        signature, state = self._signature, self._state
        tensor, tag = self._operands[0]
        dim = signature.argument("dim", self._args, self._kwargs) % tensor.dim()
        size = tensor.shape[dim]
        if dim not in source.axes or not size:
            return None
        position = index if signature.name in ("split_with_sizes", "unbind") else None
        if signature.name == "select":
            position = self._args[2]
            taken = range(size)[position : position + 1 or None]
        elif signature.name == "slice":
            bounds = [signature.argument(name, self._args, self._kwargs) for name in ("start", "end", "step")]
            taken = range(size)[slice(*bounds)]
            position = (bounds[0] or 0) if rows.is_single and taken.step == 1 else None
        else:
            lengths = [
                1 if signature.name == "unbind" else piece.shape[dim] for piece in results[: index + 1]
            ]
            taken = range(sum(lengths[:-1]), sum(lengths))
        if tag.is_sorted and tensor.shape[dim] > 1:
            ends = {positions.FIRST: 0, positions.LAST: size - 1}
            chosen = frozenset(end for end, place in ends.items() if place in taken)
            return positions.Part(
                chosen, frozenset(ends), may_be_loop=position is not None and len(taken) == 1
            )
        chosen = rows.samples()
        shares = [share for share in state.samples_by_size.values() if not chosen.isdisjoint(share)]
        among = frozenset(sample for sample in source.samples() if any(sample in share for share in shares))
        if chosen >= among:
            return None
        is_by_size = signature.name in ("select", "slice") and bool(state.numbers)
        return state.part_uses.choose(
            chosen, tag.part.among if tag.part else among, None if is_by_size else position
        )

    def _tag_new(self, result: Any) -> None:
        """Tag what no operand's values have gone into: it has rows if it is random or has a share's shape."""
        signature, state = self._signature, self._state
        source = self._operands[0][1] if self._operands and signature.keeps_shape else None
        for tensor in self._results(result):
            ndim = tensor.dim()
            if source and source.rows and source.rows.axes:
                rows = source.rows.anonymous()
            elif source and source.kind is Kind.MIXED and ndim:
                rows = row_maps.unknown(ndim)
            elif signature.name == "lift_fresh" and ndim and tensor.shape[0] in state.plain_sizes:
                rows = row_maps.unknown(ndim, (0,))
                if ndim > 1:
                    rows = row_maps.along(0, ndim, np.array(state.samples_of(tensor.shape[0])))
            elif (
                signature.is_random
                and tensor.numel() > 1
                and not _is_certain(self._signature, self._args, self._kwargs)
            ):
                rows = row_maps.unknown(ndim)
            else:
                continue
            self._store([tensor], [Tag(Kind.ROWS, rows, Content.INPUT)])

    def _store(self, results: list[Tensor], tags: Sequence[Tag | None]) -> None:
        store = self._state.tags
        if self._written:
            by_id = {id(tensor): tag for tensor, tag in zip(results, tags, strict=False)}
            for tensor, old in self._written:
                new = by_id.pop(
                    id(tensor),
                    tags[0] and tags[0]._replace(rows=tags[0].rows and row_maps.unknown(tensor.dim())),
                )
                if new is not None and not _are_alike(old, new):
                    store.set_written(tensor, new, None if old else Site.here(self._signature.name))
            results = [tensor for tensor in results if id(tensor) in by_id]
            tags = [by_id[id(tensor)] for tensor in results]
        is_view = self._signature.is_view and self._signature.name != "lift_fresh"
        for tensor, tag in zip(results, tags, strict=False):
            if tag is None:
                continue
            if is_view:
                store.set_view(tensor, tag)
            else:
                store.set_result(tensor, tag)


def _is_certain(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an operator that can draw random numbers has drawn none."""
    for name in ("dropout_p", "train", "training"):
        if name in signature.parameters:
            return not signature.argument(name, args, kwargs)
    return False


def _are_alike(old: Tag | None, new: Tag) -> bool:
    if old is None or old.kind is not new.kind:
        return False
    if old.rows and new.rows and not old.rows.same_as(new.rows):
        return False
    return old[2:] == new[2:]
