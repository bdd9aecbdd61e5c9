"""Rules for whole calls of common layers, which spare a watched step the many operators of each.

They cover only calls whose samples plainly stay apart. For any other they give None, and operators decide.
"""

import functools
from builtins import len  # The original, which is faster than a watched step's.
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.executor.watch.rows import RowMap

# It gets the rows of each tensor among the arguments, or None, and gives those of each possible result.
Shortcut = Callable[[Sequence[RowMap | None]], Sequence[RowMap] | None]


def _is_leading(rows: RowMap, trailing: int) -> bool:
    """Whether the samples lie in one dimension, which is not among the last `trailing`."""
    axes, shape = rows.axes, rows.owners.shape
    return len(axes) == 1 and axes[0] < len(shape) - trailing and rows.owners.size == shape[axes[0]]


def _of_first(trailing: int, operands: Sequence[RowMap | None]) -> list[RowMap] | None:
    rows, *others = operands
    return [rows] if rows and _is_leading(rows, trailing) and not any(others) else None


def _of_matrices(operands: Sequence[RowMap | None]) -> list[RowMap] | None:
    rows, *others = operands
    is_batched = rows and _is_leading(rows, 2) and all(not each or each.same_as(rows) for each in others)
    return [rows] if rows and is_batched else None


def _of_attention(operands: Sequence[RowMap | None]) -> list[RowMap] | None:
    """Its query, key and value are time-major. A padding mask is not."""
    rows, key, value, *others = operands
    if not (rows and key and value and rows.axes == (1,) and _is_leading(rows, 1)):
        return None
    of_mask = rows.moved([None, 0, None], 2)
    if (
        key.same_as(rows)
        and value.same_as(rows)
        and all(not each or each.same_as(of_mask) for each in others)
    ):
        return [rows, of_mask]
    return None


SHORTCUTS: dict[Any, Shortcut] = {
    F.linear: functools.partial(_of_first, 1),
    F.dropout: functools.partial(_of_first, 0),
    F.multi_head_attention_forward: _of_attention,
    **dict.fromkeys([torch.matmul, Tensor.matmul, F.scaled_dot_product_attention], _of_matrices),
}
