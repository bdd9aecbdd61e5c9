"""Applies an `Update` to contiguous values, or to the rows that a sparse gradient names.

Here the gradients and the state have the values' `working_dtype`, so 16-bit values are updated as float32.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from paceline.jit.compile import helper, variant
from paceline.jit.pointers import address_of, at, scratch
from paceline.jit.prefetch import ROWS_AHEAD, prefetch_row
from paceline.jit.team import parallel
from paceline.kernels.dtypes import FORMATS, dtype_name, working_dtype
from paceline.kernels.optim.base import MAX_SETTINGS, Update, UpdateKernel

_ROWS_GRAIN = 2048  # Rows that are worth a thread.
_DENSE_GRAIN = 1 << 19  # Contiguous values that are worth a thread.
_BLOCK = 2048  # Contiguous values that are widened and updated at a time.


class Rows(NamedTuple):
    """Where the rows of a matrix and their optimizer state lie. Strides are in bytes.

    Attributes:
        values: The address of the first row.
        stride: From one row to the next.
        state: The address of the first row's part of the first state buffer.
        state_stride: From one row's state to the next row's.
        buffer_stride: From a row's part of one state buffer to its part of the next.
        width: The number of values in a row.
    """

    values: int
    stride: int
    state: int
    state_stride: int
    buffer_stride: int
    width: int


def update_rows(
    update: Update, step: int, dtype: torch.dtype, rows: Rows, indices: np.ndarray, gradients: np.ndarray
) -> None:
    """Update some rows of a matrix in place.

    Args:
        update: The rule and its hyperparameters.
        step: The number of this step, from 1.
        dtype: That of the matrix.
        rows: Where the matrix and its state lie.
        indices: The rows to update, as int64. They must be distinct and within the matrix.
        gradients: For each index, the address of its row of gradients.
    """
    working = working_dtype(dtype)
    settings = _settings_array(update)
    workspace = 0 if dtype is working else rows.width * working.itemsize
    buffers = len(update.stored_names)
    arguments = settings.ctypes.data, step, buffers, indices.ctypes.data, gradients.ctypes.data
    _rows_kernel(update.source(working), dtype)(len(indices), _ROWS_GRAIN, workspace, *arguments, *rows)


def run_updater(update: Update, dtype: torch.dtype) -> Callable[[int, int, int, int, int, int], None]:
    """Make `apply(values, gradients, state, buffer_stride, count, step)`, which updates contiguous values.

    Its arguments are those of a rule's kernel, which `base` describes.
    """
    working = working_dtype(dtype)
    run = _dense_kernel(update.source(working), dtype)
    settings = _settings_array(update).ctypes  # This keeps the array alive for as long as `apply`.
    workspace = 0 if dtype is working else _BLOCK * working.itemsize

    def apply(values: int, gradients: int, state: int, buffer_stride: int, count: int, step: int) -> None:
        run(count, _DENSE_GRAIN, workspace, settings.data, step, values, gradients, state, buffer_stride)

    return apply


def _settings_array(update: Update) -> np.ndarray:
    return np.array(update.settings + (0.0,) * (MAX_SETTINGS - len(update.settings)))


@functools.cache
def _widening_update(source: UpdateKernel, dtype: torch.dtype) -> Callable[..., None]:
    """A rule's kernel for values of `dtype`. 16-bit values are widened into `work`, and rounded back."""
    stored, wide, widen, narrow = FORMATS[dtype]
    is_widened = dtype is not working_dtype(dtype)
    update = helper(source)

    def widening(work: int, settings: int, step: int, memory: tuple, count: int) -> None:
        values, gradients, state, buffer_stride = memory
        if is_widened:
            for k in range(count):
                at(work, wide)[k] = widen(at(values, stored)[k])
        update(work if is_widened else values, gradients, state, buffer_stride, count, settings, step)
        if is_widened:
            for k in range(count):
                at(values, stored)[k] = narrow(at(work, wide)[k])

    return helper(variant(widening, source, dtype_name(dtype)))


@functools.cache
def _rows_kernel(source: UpdateKernel, dtype: torch.dtype) -> Callable[..., None]:
    update = _widening_update(source, dtype)
    value_size = dtype.itemsize
    working_size = working_dtype(dtype).itemsize

    def rows(start: int, stop: int, work: int, *arguments: int) -> None:
        shared_settings, step, buffers, indices, gradients = arguments[:5]
        values, stride, state, state_stride, buffer_stride, width = arguments[5:]
        index = at(indices, np.int64)
        gradient = at(gradients, np.int64)
        # No row can alias a copy on the stack, so LLVM derives the rule's constants once, outside the loop.
        settings = scratch(MAX_SETTINGS, np.float64)
        for k in range(MAX_SETTINGS):
            settings[k] = at(shared_settings, np.float64)[k]
        for i in range(start, stop):
            ahead = min(i + ROWS_AHEAD, stop - 1)
            row_ahead = index[ahead]
            row = index[i]
            prefetch_row(values + row_ahead * stride, width * value_size)
            prefetch_row(gradient[ahead], width * working_size)
            for k in range(buffers):
                nbytes = min(abs(buffer_stride) or state_stride, width * working_size)  # Less if row-wise.
                prefetch_row(state + row_ahead * state_stride + k * buffer_stride, nbytes)
            memory = values + row * stride, gradient[i], state + row * state_stride, buffer_stride
            update(work, address_of(settings), step, memory, width)

    return parallel(variant(rows, source, dtype_name(dtype)))


@functools.cache
def _dense_kernel(source: UpdateKernel, dtype: torch.dtype) -> Callable[..., None]:
    update = _widening_update(source, dtype)
    value_size = dtype.itemsize
    working_size = working_dtype(dtype).itemsize

    def dense(start: int, stop: int, work: int, *arguments: int) -> None:
        settings, step, values, gradients, state, buffer_stride = arguments
        for i in range(start, stop, _BLOCK):
            offset = i * working_size
            memory = values + i * value_size, gradients + offset, state + offset, buffer_stride
            update(work, settings, step, memory, min(_BLOCK, stop - i))

    return parallel(variant(dense, source, dtype_name(dtype)))
