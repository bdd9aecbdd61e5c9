"""Runs each operator of a watched step, and tags its results."""

import logging
from builtins import len  # The original, which is faster than a watched step's.
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.executor.watch import history, pairs
from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.counts.numbers import ShareNumber
from paceline.executor.watch.mixing import Mixing, Reason, SamplesMix, Site
from paceline.executor.watch.operation import OperatorRun
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.rules.call import Answer, Outcome
from paceline.executor.watch.state import WatchState
from paceline.executor.watch.tags import PLAIN_HISTORY, Content, Kind, Tag
from paceline.util.operator_groups import name_set

logger = logging.getLogger(__name__)

_ADDITIONS = name_set("add sub")
_COPIES = name_set("_local_scalar_dense _to_copy clone")
_FUSED_LAYERS = name_set("_native_multi_head_attention _transformer_encoder_layer_fwd")
_KEEP_SCALING = _COPIES | name_set("clamp clamp_max clamp_min")


class OperatorWatcher:
    """The handler of a watcher's dispatch mode."""

    def __init__(self, state: WatchState) -> None:
        self._state = state
        self._store = state.tags

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and return its result."""
        state = self._state
        if state.pauses:
            return op(*args, **kwargs)
        state.pauses += 1
        try:
            operation = OperatorRun(op, args, kwargs, self._store)
            if state.fused_autocast and operation.facts.name in _FUSED_LAYERS:
                # A dispatch mode turns autocast off, also for the operators that these call.
                with torch.autocast("cpu", state.fused_autocast):
                    return self._run(operation)
            return self._run(operation)
        finally:
            state.pauses -= 1

    def _run(self, operation: OperatorRun) -> Any:
        facts = operation.facts
        numbers = self._numbers(operation) if self._state.numbers or self._state.converted else ()
        self._state.is_random |= facts.is_random
        if facts.indices:
            _leave_out_chosen_indices(operation)
        elif facts.name == "copy":
            _leave_out_mixed_up_sample(operation)
        if facts.reads_no_entry or not (operation.operands or numbers):
            returned = operation.op(*operation.args, **operation.kwargs)
            if facts.keeps_shape or facts.name == "lift_fresh":
                self._tag_new(operation, operation.results_in(returned))
            if facts.is_random:
                self._state.drawn_shapes.update(each.shape for each in operation.results_in(returned))
            return returned

        is_plain = not numbers and _has_plain_rows(operation)
        if is_plain and facts.is_pointwise and not operation.written and (tag := _only_tag(operation)):
            return self._run_pointwise(operation, tag)
        mixing = None
        if not is_plain:
            mixing = _earlier_mixing(operation, numbers)
            if not mixing:
                self._settle_partial_sums(operation, numbers)
            if not mixing and not any(tag.rows for _, tag in operation.operands):
                return self._run_on_sums(operation)

        returned = operation.op(*operation.args, **operation.kwargs)
        self._state.has_seen_rows = True
        results = operation.results_in(returned)
        if not results:
            return returned
        if not is_plain:
            mixing = mixing or _mixing_by_operands(operation, numbers, results[0])
        mixing = mixing or self._follow_rows(operation, returned, results, is_plain)
        if mixing:
            self._tag(operation, results, [self._mixed(operation, mixing, results)] * len(results))
        return returned

    def _run_pointwise(self, operation: OperatorRun, tag: Tag) -> Any:
        """The quick way for the most common operators, whose operands all have this tag."""
        assert tag.rows is not None
        returned = operation.op(*operation.args, **operation.kwargs)
        self._state.has_seen_rows = True
        store = self._store.set_view if operation.facts.is_view else self._store.set_result
        for result in operation.results_in(returned):
            rows = tag.rows.broadcast(result.dim())
            store(result, tag if rows is tag.rows else Tag(Kind.ROWS, rows))
        return returned

    def _mixed(self, operation: OperatorRun, mixing: Mixing, results: list[Tensor]) -> Tag:
        """The tag of results of mixed samples. Their diagonal has rows again."""
        owners = None
        if mixing.reason is Reason.PAIRS and len(results) == 1 and not self._state.numbers:
            try:
                owners = pairs.pairs_of(operation, results[0])
            except Exception:
                self._note_failure(operation, results)
        if owners and pairs.is_diagonal(operation, owners):
            return Tag(Kind.ROWS, owners)
        return Tag(Kind.MIXED, mixing=mixing, pairs=owners)

    def _numbers(self, operation: OperatorRun) -> list[ShareNumber]:
        """The `ShareNumber`s of the program's call with which this operator computes."""
        if not operation.facts.is_pointwise:
            return []
        scalars = [
            each for each in (*operation.args, *operation.kwargs.values()) if type(each) in (int, float)
        ]
        numbers = [number for number in self._state.numbers if number.plain in scalars]
        if any(tag.rows and tag.rows.axes for _, tag in operation.operands):
            numbers += self._state.converted_among(scalars)
        return numbers

    def _settle_partial_sums(self, operation: OperatorRun, numbers: Sequence[ShareNumber]) -> None:
        """A loop's sum is complete once it meets a sum or a size, or anything but another addition."""
        tags = [tag for _, tag in operation.operands]
        if not (numbers or any(tag.kind is Kind.SUMMED for tag in tags)):
            if not any(tag.content is Content.PARTIAL_SUM for tag in tags):
                return
            if operation.facts.is_view or operation.facts.name in _COPIES or _adds_samples(operation):
                return
        is_address = bool(numbers) and not all(each.is_floating_point() for each in operation.tensors)
        for index, (tensor, _) in enumerate(operation.operands):
            tag = self._store.get(tensor)  # It may be an operand twice.
            assert tag is not None
            if tag.content is Content.PARTIAL_SUM or (
                self._state.is_partial_sum(tensor, tag) and not is_address
            ):
                tag = self._state.settle(tensor, tag)
            operation.operands[index] = tensor, tag

    def _run_on_sums(self, operation: OperatorRun) -> Any:
        state, facts = self._state, operation.facts
        numbers = [*state.numbers, *state.implied_numbers]
        returned = state.listener.run_on_sums(operation.op, operation.args, operation.kwargs, numbers)
        tags = [tag for _, tag in operation.operands]
        keeps_scaling = len(tags) == 1 and (facts.is_view or facts.name in _KEEP_SCALING)
        tag = Tag(
            Kind.SUMMED,
            uses=frozenset().union(*(tag.uses for tag in tags)),
            is_selected=any(tag.is_selected for tag in tags),
            scaling=tags[0].scaling if keeps_scaling else None,
        )
        results = operation.results_in(returned)
        self._tag(operation, results, [tag] * len(results))
        return returned

    def _follow_rows(
        self, operation: OperatorRun, returned: Any, results: list[Tensor], is_plain: bool
    ) -> Mixing | None:
        """Tag the results by the operator's rule, or return how it mixes samples."""
        try:
            answer = self._apply_rule(operation, results, is_plain)
        except SamplesMix as error:
            return self._excuse(operation, error.reason, results)
        tag = operation.operands[0][1]
        if is_plain and type(answer) is RowMap and operation.facts.name not in history.NOTABLE_OPERATORS:
            tag = tag if answer is tag.rows else Tag(Kind.ROWS, answer)
            self._tag(operation, results, [tag] * len(results))
            return None
        tag = history.inherited(self._state, operation, results[0])
        if answer is Outcome.SUM and tag.content in (Content.SCALED, Content.TABLE):
            return tag.mixing
        if answer is Outcome.SUM:
            summed = Tag(Kind.SUMMED, uses=tag.uses, is_selected=tag.is_selected)
            self._tag(operation, results, [summed] * len(results))
            self._state.listener.on_sum(operation.op, operation.args, operation.kwargs, returned)
            return None
        each = answer if isinstance(answer, Sequence) else [answer] * len(results)
        tags = [
            history.placed(self._state, operation, tag, rows, results, index) if rows else None
            for index, rows in enumerate(each[: len(results)])
        ]
        self._tag(operation, results, tags)
        return None

    def _apply_rule(self, operation: OperatorRun, results: list[Tensor], is_plain: bool) -> Answer:
        if operation.facts.rule is not None:
            known = {id(tensor): tag.rows for tensor, tag in operation.operands if tag.rows}
            if not is_plain and len(known) > 1 and self._state.is_random:
                known |= _paired_at_random(operation)
            try:
                return operation.apply_rule(results, known, self._state.is_share_of_one)
            except SamplesMix:
                raise
            except Exception:
                self._note_failure(operation, results)
        return [_guess(operation, result) for result in results]

    def _note_failure(self, operation: OperatorRun, results: list[Tensor]) -> None:
        """Called while an error in a rule is handled. Rules are not written for sparse or nested tensors."""
        if self._state.is_strict and all(map(_is_dense, (*operation.tensors, *results))):
            raise
        logger.debug("The rule for %s failed, so its owners are unknown.", operation.op, exc_info=True)

    def _excuse(self, operation: OperatorRun, reason: Reason, results: list[Tensor]) -> Mixing | None:
        """Tag the result of a loop's addition or of running counts, harmless so far. Any other has mixed."""
        result = results[0]
        tag = history.inherited(self._state, operation, result)
        if operation.facts.name == "add" and _adds_samples(operation):
            tag = tag._replace(rows=row_maps.unknown(result.dim()), content=Content.PARTIAL_SUM)
        elif operation.facts.name == "cumsum" and tag.rows and not result.is_floating_point():
            tag = tag._replace(
                rows=tag.rows.anonymous(), content=Content.OFFSETS, mixing=operation.mixing(reason)
            )
        else:
            return operation.mixing(reason)
        self._tag(operation, results, [tag])
        return None

    def _tag_new(self, operation: OperatorRun, results: list[Tensor]) -> None:
        """Tag results into which no entry of the share has gone."""
        rows = (self._rows_of_new(operation, result) for result in results)
        self._tag(
            operation, results, [Tag(Kind.ROWS, each, Content.INPUT) if each else None for each in rows]
        )

    def _rows_of_new(self, operation: OperatorRun, result: Tensor) -> RowMap | None:
        """It has rows if it has the shape of a tensor that has, or is made of the batch's own data.

        Random numbers of a fixed size differ between ranks, but each rank's stand for one process's. So they
        are common, and a term that is computed from them alone is averaged over the ranks, not summed.
        """
        facts, ndim = operation.facts, result.dim()
        if facts.keeps_shape and operation.operands:
            source = operation.operands[0][1]
            if source.rows and source.rows.axes:
                return source.rows.anonymous()
            if source.kind is Kind.MIXED and ndim:
                return row_maps.unknown(ndim)
        if facts.name == "lift_fresh" and ndim:
            state, size = self._state, result.shape[0]
            if size in state.plain_sizes and ndim > 1:  # A vector may as well hold a weight for each class.
                return row_maps.along(0, ndim, np.array(state.samples_of(size)))
            if size in state.plain_sizes | state.exported_sizes:
                return row_maps.unknown(ndim, (0,))
        return None

    def _tag(self, operation: OperatorRun, results: list[Tensor], tags: Sequence[Tag | None]) -> None:
        store = self._store
        if operation.written:
            self._tag_written(operation, results, tags)
        for tensor, tag in zip(results, tags, strict=False):
            if tag is None or (operation.written and any(tensor is each for each, _ in operation.written)):
                continue
            if operation.facts.is_view:
                store.set_view(tensor, tag)
            else:
                store.set_result(tensor, tag)

    def _tag_written(self, operation: OperatorRun, results: list[Tensor], tags: Sequence[Tag | None]) -> None:
        by_id = {id(tensor): tag for tensor, tag in zip(results, tags, strict=False)}
        for tensor, old in operation.written:
            new = by_id.get(id(tensor), tags[0])
            if new is not None and not (old and old.says_as_much_as(new)):
                self._store.set_written(tensor, new, None if old else Site.here(operation.facts.name))


def _has_plain_rows(operation: OperatorRun) -> bool:
    """Whether all the operands have rows and no history, as in most layers."""
    return all(tag.rows and tag[2:] == PLAIN_HISTORY for _, tag in operation.operands)


def _only_tag(operation: OperatorRun) -> Tag | None:
    """The first operand's tag, if all have the very same rows."""
    first = operation.operands[0][1]
    for _, tag in operation.operands:
        if tag.rows is not first.rows:
            return None
    return first


def _leave_out_chosen_indices(operation: OperatorRun) -> None:
    """One index that sums have chosen is control flow, as in a loop over the experts that have tokens."""
    indices = operation.passed(operation.facts.indices)
    summed = [tensor for tensor, tag in operation.operands if tag.kind is Kind.SUMMED]
    operation.leave_out(id(tensor) for tensor in summed if id(tensor) in indices and tensor.numel() == 1)


def _leave_out_mixed_up_sample(operation: OperatorRun) -> None:
    """Data that is written into one sample of the batch's data is augmentation, as in Mixup by element."""
    if len(operation.operands) == 2 and not operation.args[1].requires_grad:
        target, source = (tag for _, tag in operation.operands)
        is_sample = target.content is Content.INPUT and target.rows is not None and target.rows.is_single
        if is_sample and source.content in (Content.INPUT, Content.PARTIAL_SUM):
            operation.leave_out([id(operation.args[1])])


def _earlier_mixing(operation: OperatorRun, numbers: Sequence[ShareNumber]) -> Mixing | None:
    """The mixing that an operand comes from. Integer rows may use such a number as a length."""
    for _, tag in operation.operands:
        if tag.kind is Kind.MIXED:
            return tag.mixing
    if any(tag.rows and tag.rows.axes for _, tag in operation.operands):
        return None
    return next((number.mixing for number in numbers if number.mixing), None)


def _mixing_by_operands(
    operation: OperatorRun, numbers: Sequence[ShareNumber], result: Tensor
) -> Mixing | None:
    """Mixing by what the rows meet, wherever their samples lie."""
    is_float = result.is_floating_point()
    is_value = is_float or result.dtype is torch.bool
    for number in numbers:
        if is_float or (number.mixing and is_value):
            return number.mixing or operation.mixing(Reason.SIZE)
    with_owners = [tag.rows for _, tag in operation.operands if tag.rows and tag.rows.is_known]
    for tensor, tag in operation.operands:
        if tag.kind is Kind.SUMMED:
            if tensor.numel() == 1 and operation.facts.name in ("div", "mul") and not tensor.requires_grad:
                return operation.mixing(Reason.SIZE)
            is_recurrent = any(rows.is_single for rows in with_owners) and tensor.dim() > 1
            return operation.mixing(Reason.SEQUENCE if is_recurrent else Reason.STATISTIC)
        if tag.content is Content.TABLE and with_owners:
            return tag.mixing
        if tag.content not in history.ADDRESSES or id(tensor) in operation.passed(operation.facts.indices):
            continue
        if tag.content is Content.OFFSETS and is_value:
            return tag.mixing
        is_mask = result.dtype is torch.bool and len(operation.tensors) == 1 and not with_owners
        if operation.facts.is_pointwise and (is_mask or (is_float and with_owners)):
            return operation.mixing(Reason.POSITION)
    return None


def _adds_samples(operation: OperatorRun) -> bool:
    """Whether it adds two values that are each a single sample's, or a partial sum."""
    if operation.facts.name not in _ADDITIONS or len(operation.operands) != 2:
        return False
    tags = [tag for _, tag in operation.operands]
    return all(tag.content is Content.PARTIAL_SUM or (tag.rows and tag.rows.is_single) for tag in tags)


def _paired_at_random(operation: OperatorRun) -> dict[int, RowMap]:
    """Permuted data that meets other rows is augmentation, and counts as theirs."""
    with_owners = [(tensor, tag) for tensor, tag in operation.operands if tag.rows and tag.rows.is_known]
    shuffled = {id(tensor): tag.rows for tensor, tag in with_owners if tag.content is Content.SHUFFLED}
    if len(shuffled) == len(with_owners):
        return {}
    return {key: rows.anonymous() for key, rows in shuffled.items() if rows}


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _guess(operation: OperatorRun, result: Tensor) -> RowMap:
    """The rows of a result of an operator without a rule."""
    if not any(tensor.is_nested for tensor in (result, *operation.tensors)):
        tensor, tag = next(
            (each for each in operation.operands if each[1].rows and each[1].rows.is_known),
            operation.operands[0],
        )
        samples = frozenset().union(*(tag.rows.samples() for _, tag in operation.operands if tag.rows))
        if tag.rows and (tag.rows.axes or len(samples) == 1):
            return row_maps.guess(tag.rows, tensor.shape, result.shape)
    return row_maps.unknown(result.dim())
