"""Applies an update rule to the rows of a table that a sparse gradient names, each once."""

import numpy as np
import torch
from torch import Tensor

from paceline.jit.pointers import address_of, at, call, copy, scratch
from paceline.jit.team import parallel
from paceline.jit.vectors import prefetch
from paceline.kernels.fold import fold_routine
from paceline.kernels.updates import Update

_AHEAD = 6  # Rows are fetched this many entries early.
_GRAIN = 512


def update_rows(
    update: Update, step: int, table: Tensor, states: list[Tensor], ids: Tensor, gradients: Tensor
) -> None:
    """All tensors are contiguous, with at most two `states`. Gradients of a repeated id are added first."""
    order = ids.numpy().argsort(kind="stable")
    if len(ids) and not 0 <= ids[order[0]] <= ids[order[-1]] < len(table):
        raise IndexError(f"A sparse gradient names a row outside its table of {len(table)}.")
    settings, width = np.array(update.settings), table.shape[1:].numel()
    routines = update.routine(table.dtype), fold_routine(table.dtype, "sum"), settings.ctypes.data, step
    entries = order.ctypes.data, ids.data_ptr(), gradients.data_ptr(), len(ids)
    rows = (
        table.data_ptr(),
        states[0].data_ptr(),
        states[-1].data_ptr() - states[0].data_ptr(),
        width,
        table.itemsize,
    )
    _update(len(ids), _GRAIN, width * table.itemsize, routines, entries, rows)
    torch.autograd.graph.increment_version(table)


@parallel
def _update(start: int, stop: int, total: int, routines: tuple, entries: tuple, rows: tuple) -> None:
    """A range of the sorted entries updates the rows whose first entry it holds."""
    rule, fold, settings, step = routines
    order, ids, gradients, count = at(entries[0], np.int64), at(entries[1], np.int64), entries[2], entries[3]
    values, state, plane, width, itemsize = rows
    nbytes, pair = width * itemsize, scratch(2, np.int64)
    for position in range(start, stop):
        ahead = order[min(position + _AHEAD, count - 1)]
        for line in range(0, min(nbytes, 512), 64):
            for row in (values, state, state + plane):
                prefetch(row + ids[ahead] * nbytes + line)
            prefetch(gradients + ahead * nbytes + line)
        row, gradient = ids[order[position]], gradients + order[position] * nbytes
        if position and ids[order[position - 1]] == row:
            continue
        for repeat in range(position + 1, count):
            if ids[order[repeat]] != row:
                break
            if gradient != total:
                copy(total, gradient, nbytes)
            gradient = pair[0] = total
            pair[1] = gradients + order[repeat] * nbytes
            call(fold, (address_of(pair), 1, address_of(pair), 2, nbytes))
        call(rule, (values + row * nbytes, gradient, state + row * nbytes, plane, width, settings, step))
