"""Applies an update rule to a run of values, or to the rows that a sparse gradient names."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from paceline.jit.compile import helper, variant
from paceline.jit.pointers import address_of, at, scratch
from paceline.jit.team import parallel
from paceline.kernels.dtypes import FORMATS, dtype_name
from paceline.kernels.embedding.row_moves import AHEAD, fetch_row
from paceline.kernels.optim.rules import MAX_SETTINGS, Update

_ROWS_GRAIN, _RUN_GRAIN, _BLOCK = 2048, 1 << 19, 2048


class Rows(NamedTuple):
    """Row i has `width` values at `values + i * stride`, and state k at `state + i*spacing + k*plane`."""

    values: int
    stride: int
    state: int
    spacing: int
    plane: int
    width: int


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """That of the gradients and the state for values of `dtype`: half-width ones are updated as float32."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def update_rows(
    update: Update, step: int, dtype: torch.dtype, rows: Rows, indices: np.ndarray, gradients: np.ndarray
) -> None:
    """`indices` are distinct and within the rows. `gradients` has the address of a row for each."""
    working = working_dtype(dtype)
    settings, workspace = _settings(update), 0 if dtype is working else rows.width * working.itemsize
    given = settings.ctypes.data, step, len(update.planes), indices.ctypes.data, gradients.ctypes.data
    _kernels(update.function(working), dtype)[0](len(indices), _ROWS_GRAIN, workspace, *given, *rows)


def run_updater(update: Update, dtype: torch.dtype) -> Callable[[int, int, int, int, int, int], None]:
    """Gives `apply(values, gradients, state, plane, count, step)`, for values that lie one after another."""
    settings, working = _settings(update), working_dtype(dtype)
    run, address = _kernels(update.function(working), dtype)[1], settings.ctypes.data
    workspace = 0 if dtype is working else _BLOCK * working.itemsize

    def apply(
        values: int, gradients: int, state: int, plane: int, count: int, step: int, _: object = settings
    ) -> None:
        run(count, _RUN_GRAIN, workspace, address, step, values, gradients, state, plane)

    return apply


def _settings(update: Update) -> np.ndarray:
    return np.array(update.settings + (0.0,) * (MAX_SETTINGS - len(update.settings)))


@functools.cache
def _kernels(source: Callable[..., None], dtype: torch.dtype) -> tuple[Callable[..., None], ...]:
    stored, wide, widen, narrow = FORMATS[dtype]
    itemsize, size = dtype.itemsize, working_dtype(dtype).itemsize
    rule, labels = helper(source), (source.__name__, dtype_name(dtype))

    def one(work: int, settings: int, step: int, where: tuple, count: int) -> None:
        values, gradients, state, plane = where
        for k in range(0 if itemsize == size else count):
            at(work, wide)[k] = widen(at(values, stored)[k])
        rule(values if itemsize == size else work, gradients, state, plane, count, settings, step)
        for k in range(0 if itemsize == size else count):
            at(values, stored)[k] = narrow(at(work, wide)[k])

    apply = helper(variant(one, *labels))

    def rows(start: int, stop: int, work: int, *shared: int) -> None:
        given, step, planes, indices, gradients, values, stride, state, spacing, plane, width = shared
        index, gradient = at(indices, np.int64), at(gradients, np.int64)
        settings = scratch(MAX_SETTINGS, np.float64)  # No row can change these, so they are worked out once.
        for k in range(MAX_SETTINGS):
            settings[k] = at(given, np.float64)[k]
        for i in range(start, stop):
            ahead, row = index[min(i + AHEAD, stop - 1)], index[i]
            fetch_row(values + ahead * stride, width * itemsize)
            fetch_row(gradient[min(i + AHEAD, stop - 1)], width * size)
            for k in range(planes):
                fetch_row(state + ahead * spacing + k * plane, min(abs(plane) or spacing, width * size))
            where = values + row * stride, gradient[i], state + row * spacing, plane
            apply(work, address_of(settings), step, where, width)

    def run(start: int, stop: int, work: int, *shared: int) -> None:
        settings, step, values, gradients, state, plane = shared
        for i in range(start, stop, _BLOCK):
            where = values + i * itemsize, gradients + i * size, state + i * size, plane
            apply(work, settings, step, where, min(_BLOCK, stop - i))

    return parallel(variant(rows, *labels)), parallel(variant(run, *labels))
