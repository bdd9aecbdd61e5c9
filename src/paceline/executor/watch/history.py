"""What an operator's results take over from its operands, apart from where their samples lie.

That is what tells the uses of other samples that are harmless from those that are not: see `tags.Content`.
"""

from builtins import len  # The original, which is faster than a watched step's.
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.executor.watch import positions
from paceline.executor.watch.mixing import Reason
from paceline.executor.watch.operation import OperatorRun
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.state import WatchState
from paceline.executor.watch.tags import Content, Kind, Tag
from paceline.util.operator_groups import name_set

ADDRESSES = (Content.POSITIONS, Content.OFFSETS)

_INPUTS = (Content.INPUT, Content.SHUFFLED)
_LAYERS = name_set("addmm bmm convolution embedding mm")
_PERMUTATIONS = name_set("flip index index_select roll")
_SPLITS = name_set("split split_with_sizes unsafe_split")
_PARTS = _SPLITS | name_set("select slice unbind")
_SIGNS = name_set("argmax argmin sgn sign")
_SELECTIONS = name_set("masked_select nonzero")

# These may begin a history, even if their operands have none.
NOTABLE_OPERATORS = _PARTS | _SELECTIONS | name_set("index sort")


def inherited(state: WatchState, operation: OperatorRun, result: Tensor) -> Tag:
    """The tag of the results, but with the first operand's rows."""
    name = operation.facts.name
    first = operation.operands[0][1]
    if operation.facts.is_view:
        return first
    uses = first.uses
    is_selected = name in _SELECTIONS
    if name == "index":
        is_selected = any(each.dtype is torch.bool for each in operation.tensors[1:])
    is_sorted = name == "sort"
    for index, (_, tag) in enumerate(operation.operands):
        if tag.uses is not uses:
            uses |= tag.uses
        if tag.part:
            uses |= {state.part_uses.use(tag.part, name, index)}
        is_selected |= tag.is_selected
        is_sorted |= tag.is_sorted
    content = _content(operation, result)
    mixing = next((tag.mixing for _, tag in operation.operands if tag.content is content), None)
    if content is Content.TABLE and not mixing:
        mixing = operation.mixing(Reason.POSITION)
    return Tag(Kind.ROWS, first.rows, content, uses, None, is_selected, is_sorted, mixing)


def _content(operation: OperatorRun, result: Tensor) -> Content:
    contents = [tag.content for _, tag in operation.operands]
    if Content.TABLE in contents or _looks_up_positions(operation):
        return Content.TABLE
    if operation.facts.indices:
        indices = operation.passed(operation.facts.indices)
        of_values = [tag.content for tensor, tag in operation.operands if id(tensor) not in indices]
        contents = of_values or [content for content in contents if content not in ADDRESSES]
    name = operation.facts.name
    if name == "copy" and contents[-1] is Content.POSITIONS and result.is_floating_point():
        return Content.POSITIONS
    if (name in _SIGNS and Content.SCALED in contents) or (
        name == "div" and contents == [Content.SCALED] * 2
    ):
        return Content.COMPUTED
    if name == "sub" and contents == [Content.POSITIONS, Content.OFFSETS]:  # Positions within each sample.
        return Content.COMPUTED
    if result.dtype is not torch.bool:
        for content in (Content.SCALED, Content.PARTIAL_SUM, Content.OFFSETS):
            if content in contents:
                return content
        if set(contents) == {Content.POSITIONS}:
            return Content.POSITIONS
    if name in _LAYERS or not all(content in _INPUTS for content in contents):
        return Content.COMPUTED
    if any(tensor.requires_grad for tensor in operation.tensors):
        return Content.COMPUTED
    with_owners = {tag.content for _, tag in operation.operands if tag.rows and tag.rows.is_known}
    return Content.SHUFFLED if with_owners == {Content.SHUFFLED} else Content.INPUT


def _looks_up_positions(operation: OperatorRun) -> bool:
    """Whether it is like `embedding(torch.arange(len(x)))`."""
    index, tag = operation.operands[0]
    if operation.facts.name != "embedding" or tag.content is not Content.POSITIONS:
        return False
    if index is not operation.args[1] or not tag.rows or tag.rows.is_known or len(tag.rows.axes) != 1:
        return False
    return bool((index.diff(dim=tag.rows.axes[0]) == 1).all())


def placed(
    state: WatchState, operation: OperatorRun, tag: Tag, rows: RowMap, results: Sequence[Tensor], index: int
) -> Tag:
    """The `inherited` tag for one of the results, whose samples lie as `rows` says."""
    name = operation.facts.name
    source = tag.rows
    assert source is not None
    if tag.is_sorted and not operation.facts.is_view and not _is_out_of_order(rows):
        tag = tag._replace(is_sorted=False)
    if (
        name == "sort"
        and index == 1
        and source.axes
        and operation.argument("dim") % source.ndim in source.axes
    ):
        return tag._replace(rows=rows, content=Content.POSITIONS)
    if name in _SPLITS and len(results) == 1 and operation.argument("dim") % source.ndim in source.axes:
        state.has_pieces = True
    if rows is source:
        return tag
    if tag.part and tag.part.chosen and not rows.is_known:  # Only constants of the part are left.
        return tag._replace(rows=rows, part=None)
    if name in _PARTS and source.is_known and source.axes:
        return tag._replace(rows=rows, part=_part(state, operation, rows, results, index) or tag.part)
    if name in _PERMUTATIONS and tag.content is Content.INPUT and _permutes(operation, source, rows):
        state.is_random |= bool(operation.facts.indices)  # A generator of the program's own is not seen.
        return tag._replace(rows=rows, content=Content.SHUFFLED)
    return tag._replace(rows=rows)


def _is_out_of_order(rows: RowMap) -> bool:
    return any((np.diff(rows.owners, axis=axis) < 0).any() for axis in rows.axes)


def _permutes(operation: OperatorRun, source: RowMap, rows: RowMap) -> bool:
    """Whether the samples change places, in a way that their data has no say in."""
    if any(tag.rows and tag.rows.is_known for _, tag in operation.operands[1:]):
        return False
    return source.owners.size == rows.owners.size and source.owners.tobytes() != rows.owners.tobytes()


def _part(
    state: WatchState, operation: OperatorRun, rows: RowMap, results: Sequence[Tensor], index: int
) -> positions.Part | None:
    """The part that a view takes, if it leaves out any of the samples."""
    tensor, tag = operation.operands[0]
    assert tag.rows is not None
    dim = operation.argument("dim") % tensor.dim()
    size = tensor.shape[dim]
    if dim not in tag.rows.axes or not size:
        return None
    taken, loop_index = _taken(operation, dim, results, index)
    is_slice = operation.facts.name == "slice"
    if size == 1:  # As in `x[1:]` and `x[: len(x) // 2]`, of a share of one.
        is_left_out = state.is_share_of_one and is_slice and not (taken or tag.is_selected or tag.is_sorted)
        return positions.Part(frozenset(), tag.rows.samples(), may_be_loop=False) if is_left_out else None
    if tag.is_sorted:
        return positions.part_of_sorted(taken, size)
    chosen = rows.samples()
    if not taken and is_slice and not state.numbers and operation.argument("start"):
        # As in `x[16:]` of a smaller share.
        return positions.Part(chosen, tag.rows.samples(), may_be_loop=False)
    shares = [share for share in state.samples_by_size.values() if not chosen.isdisjoint(share)]
    among = tag.rows.samples() & frozenset().union(*shares)
    if chosen >= among:
        return None
    is_by_size = is_slice and len(state.numbers) == 1  # As in `x[: len(x) // 2]`.
    if len(chosen) > 1 or is_by_size:
        loop_index = None
    return state.part_uses.choose(chosen, among | tag.part.among if tag.part else among, loop_index)


def _taken(
    operation: OperatorRun, dim: int, results: Sequence[Tensor], index: int
) -> tuple[range, int | None]:
    """The positions that a view takes, and its index if a loop over the samples may have given that."""
    name = operation.facts.name
    everything = range(operation.args[0].shape[dim])
    if name == "select":
        position = operation.args[2]
        return everything[position : position + 1 or None], position
    if name == "slice":
        start, end, step = map(operation.argument, ("start", "end", "step"))
        return everything[start:end:step], (start or 0) if step == 1 else None
    if name == "unbind":
        return everything[index : index + 1], index
    start = sum(piece.shape[dim] for piece in results[:index])
    return everything[
        start : start + results[index].shape[dim]
    ], index if name == "split_with_sizes" else None
