"""Finds this rank's rows in the outputs of a `whole_batch` module.

An output has rows if it is as long as a gathered argument, as that argument's first dimensions flattened, or
as the selection by a gathered boolean mask. Any other output is left whole, and is the same on all ranks.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.executor.gather import moved
from paceline.executor.layers.joint_arguments import JoinedTensor


class OwnRows(NamedTuple):
    """This rank's rows in an output, and the argument that has the same.

    Attributes:
        depth: How many of that argument's dimensions are flattened. 0 if it is a mask that selects the rows.
    """

    indices: Tensor
    argument: JoinedTensor
    depth: int
    axis: int = 0  # Of the output.

    def example(self) -> Tensor:
        """A tensor with these rows, made from the program's own by operators that a watched step follows."""
        given = self.argument.given
        if self.depth == 1:
            return given.movedim(self.argument.axis, min(self.axis, given.dim() - 1))
        return given.flatten(0, self.depth - 1) if self.depth else given[given]


class OutputSplitter:
    """Splits one module's outputs.

    A size of the module's own, such as its number of classes, may by chance equal one of a batch. So it
    remembers the sizes that it has seen an output have while no argument had them.
    """

    def __init__(self) -> None:
        self._fixed: dict[tuple[int, int, int], int] = {}  # By output, supposed axis of rows, and dimension.

    def own_part(
        self, number: int, output: Tensor, joined: Sequence[JoinedTensor]
    ) -> tuple[Tensor, OwnRows] | None:
        """This rank's part, without the others' padding, and its rows. None if the output has no rows.

        Args:
            number: Which of the module's outputs it is.
        """
        for axis in sorted({0, *(each.axis for each in joined)}, reverse=True):
            if axis >= output.dim():
                continue
            rows = _own_rows(output.shape[axis], joined, may_be_flat=axis == 0)
            if not self._is_fixed((number, axis, 0), output.shape[axis], rows is not None) and rows:
                part = self._cut(number, axis, output.movedim(axis, 0), rows, joined)
                return moved(part, 0, axis), rows._replace(axis=axis)
        return None

    def _cut(
        self, number: int, axis: int, output: Tensor, rows: OwnRows, joined: Sequence[JoinedTensor]
    ) -> Tensor:
        """This rank's part of an output whose rows have been moved from `axis` to dimension 0."""
        part = output.index_select(0, rows.indices.to(output.device))
        alike = [each for each in joined if len(each.joint) == len(output)]
        for dim, size in enumerate(output.shape[1:], 1):
            own_sizes = [each.own.shape[dim] for each in alike if each.joint.shape[dim : dim + 1] == (size,)]
            if not self._is_fixed((number, axis, dim), size, bool(own_sizes)) and own_sizes[0] != size:
                part = part.index_select(dim, _first(own_sizes[0], size).to(output.device))
        return part

    def _is_fixed(self, place: tuple[int, int, int], size: int, has_match: bool) -> bool:
        if not has_match:
            self._fixed[place] = size
        return self._fixed.get(place) == size


def _own_rows(length: int, joined: Sequence[JoinedTensor], may_be_flat: bool) -> OwnRows | None:
    """This rank's rows in an output of this length, or None if it has no rows."""
    for each in joined:
        if len(each.joint) == length:
            return OwnRows(_indices(each.is_own, len(each.own)), each, depth=1)
    rows_first = [each for each in joined if may_be_flat and each.axis == 0]
    for each in rows_first:
        deepest = each.joint.dim() - each.joint.is_floating_point()  # Features are not flattened into rows.
        for depth in range(2, deepest + 1):
            if math.prod(each.joint.shape[:depth]) == length:
                is_own = _own_positions(each, depth).flatten()
                return OwnRows(_indices(is_own, math.prod(each.own.shape[:depth])), each, depth)
    for each in rows_first:
        if each.joint.dtype is torch.bool and each.joint.sum() == length:
            is_own = _own_positions(each, each.joint.dim())[each.joint.cpu()]
            return OwnRows(_indices(is_own, int(each.own.sum())), each, depth=0)
    return None


def _own_positions(each: JoinedTensor, depth: int) -> Tensor:
    """Marks this rank's elements in the first `depth` dimensions of a joint tensor."""
    marks = torch.zeros(each.joint.shape[:depth], dtype=torch.bool)
    within_own = [slice(size) for size in each.own.shape[1:depth]]
    marks[(slice(None), *within_own)][each.is_own] = True
    return marks


def _indices(is_own: Tensor, count: int) -> Tensor:
    """A filler has no rows of its own. It gets as many of the others', to go on with."""
    return is_own.nonzero()[:, 0] if is_own.any() else _first(count, len(is_own))


def _first(count: int, size: int) -> Tensor:
    """The first `count` indices below `size`. They repeat for a filler that is larger than the batch."""
    return torch.arange(count if size else 0) % max(size, 1)
