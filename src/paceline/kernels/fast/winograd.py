"""3x3 convolution of NCHW tensors by Winograd's F(2x2, 3x3), which takes 4 multiplications for every 9.

Input, weight and output are each cut into patches. Their planes, of (cell, tile, channel), hold the 16 cells
of T @ patch @ T.t() for the tensor's own T. Between planes the convolution is one product for each cell.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from paceline.jit.compile import variant
from paceline.jit.pointers import at, call
from paceline.jit.team import parallel
from paceline.jit.vectors import FLOATS, LANES, Emitter, operation, prefetch, store
from paceline.kernels.fast.matrix_copy import copy_routine, pitch_of
from paceline.kernels.fast.multiply import multiply
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, layout

Pair = tuple[int, int]

_TRANSFORMS = {
    "input": np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]),
    "weight": np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]),
    "output": np.array([[1, 0], [1, 1], [1, -1], [0, -1]]),
}
_CELLS = 16
_CHUNK_TILES, _FEW_TILES, _CHUNK_OUTPUTS = 256, 256, 64


def _emit_sandwich(emit: Emitter, matrix: Any, cells: list[Any]) -> list[Any]:
    """matrix @ cells @ matrix.t(), on cells in row-major order."""

    def combine(factors: Any, values: list[Any]) -> Any:
        pairs = zip(factors.tolist(), values, strict=True)
        terms = [
            emit.builder.fmul(FLOATS([float(factor)] * LANES), value) for factor, value in pairs if factor
        ]
        return functools.reduce(emit.builder.fadd, terms)

    size = matrix.shape[1]
    for _ in range(2):
        cells = [
            combine(row, cells[line : line + size]) for row in matrix for line in range(0, len(cells), size)
        ]
    return cells


@functools.cache
def _mover(name: str, gathers: bool) -> Callable[..., None]:
    """A kernel that turns images into planes or, as its adjoint, planes into images."""
    matrix = _TRANSFORMS[name]
    side = matrix.shape[1]
    ahead_lines = 9 if name == "weight" else 4  # A tile's own pixels.
    adds = name == "input" and not gathers  # Only the input's patches overlap.

    @operation(types.void, *[types.int64] * 5)
    def transform(emit: Emitter, table: Any, plane: Any, plane_step: Any, offset: Any, count: Any) -> None:
        builder, index = emit.builder, table.type
        entries = [builder.gep(emit.pointer(table, index), [index(cell)]) for cell in range(side * side)]
        pixels = [builder.add(builder.load(entry), offset) for entry in entries]
        plane = builder.add(plane, offset)
        planes = [builder.add(plane, builder.mul(plane_step, index(cell))) for cell in range(_CELLS)]
        sources, targets = (pixels, planes) if gathers else (planes, pixels)
        values = [emit.load(source, count) for source in sources]
        for target, value in zip(
            targets, _emit_sandwich(emit, matrix if gathers else matrix.T, values), strict=True
        ):
            emit.store(target, builder.fadd(value, emit.load(target)) if adds else value, count)

    def move(
        start: int, stop: int, work: int, copy: int, images: int, planes: tuple[int, ...], *sizes: Any
    ) -> None:
        (_, channels, height, width), tiles, padding = sizes
        area, pitch = height * width, pitch_of(channels)
        outside = work + area * pitch  # After an image's pixels, one more stands for the padding.
        table = outside + pitch
        for image in range(start, stop):
            for address in range(work if adds else outside, table, 4 * LANES):
                store(address, 0, LANES)
            pixels = images + 4 * image * channels * area
            if gathers:
                call(copy, (work, pitch, pixels, 4, 4 * area, area, channels))
            ahead = pixels + 4 * channels * area if gathers else pixels
            plane = planes[0] + image * tiles[0] * tiles[1] * planes[2]
            for top in range(-padding[0], 2 * tiles[0] - padding[0], 2):
                for left in range(-padding[1], 2 * tiles[1] - padding[1], 2):
                    for cell in range(side * side):
                        y, x = top + cell // side, left + cell % side
                        inside = 0 <= y < height and 0 <= x < width
                        at(table, np.int64)[cell] = work + (y * width + x) * pitch if inside else outside
                    for channel in range(0, channels, LANES):
                        transform(table, plane, planes[1], 4 * channel, channels - channel)
                        for _ in range(ahead_lines):
                            prefetch(ahead)
                            ahead += 4 * LANES
                    plane += planes[2]
            if not gathers:
                call(copy, (pixels, 4 * area, work, 4, pitch, channels, area))

    return parallel(variant(move, name, gathers))


class _Tiling:
    def __init__(self, name: str, tiles: Pair, padding: Pair = (0, 0)) -> None:
        self._name, self._tiles, self._padding = name, tiles, padding

    def empty(self, images: Tensor) -> Tensor:
        tiles, channels = images.shape[0] * self._tiles[0] * self._tiles[1], images.shape[1]
        return images.new_empty_strided((_CELLS, tiles, channels), (tiles * channels + LANES, channels, 1))

    def _move(self, gathers: bool, images: Tensor, planes: Tensor) -> Tensor:
        count, channels, height, width = shape = tuple(images.shape)
        workspace = 4 * (height * width + 1) * (channels + 32) + 8 * _CELLS
        arguments = copy_routine(), images.data_ptr(), layout(planes), shape, self._tiles, self._padding
        _mover(self._name, gathers)(count, THREAD_ELEMENTS * count // planes.numel(), workspace, *arguments)
        return planes

    def gather(self, images: Tensor) -> Tensor:
        return self._move(True, images, self.empty(images))

    def scatter(self, images: Tensor, planes: Tensor) -> None:
        self._move(False, images, planes)


class Winograd:
    """To keep planes in the cache it takes a few images at a time or, of small maps, a few filters."""

    def __init__(self, shape: tuple[int, ...], padding: Pair) -> None:
        count, outputs, height, width = shape
        tiles = -(-height // 2), -(-width // 2)
        self._x, self._w, self._y = (
            _Tiling("input", tiles, padding),
            _Tiling("weight", (1, 1)),
            _Tiling("output", tiles),
        )
        threads, area = torch.get_num_threads(), tiles[0] * tiles[1]
        few = count * area <= _FEW_TILES
        images, filters = (
            (count, threads * _CHUNK_OUTPUTS) if few else (threads * -(-_CHUNK_TILES // area), outputs)
        )
        self._images = [slice(start, start + images) for start in range(0, count, images)]
        self._filters = [slice(start, start + filters) for start in range(0, outputs, filters)]

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        for images in self._images:
            inputs, outputs = self._x.gather(x[images]), self._y.empty(y[images])
            for filters in self._filters:
                if not images.start:
                    weights = self._w.gather(w[filters]).mT
                multiply(outputs[..., filters], inputs, weights)
            self._y.scatter(y[images], outputs)

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        for images in self._images:
            d_outputs = self._y.gather(d_y[images])
            if d_x is not None:
                d_inputs = self._x.empty(x[images])
                for filters in self._filters:
                    if not images.start:
                        weights = self._w.gather(w[filters])
                    multiply(d_inputs, d_outputs[..., filters], weights, d_inputs if filters.start else None)
                self._x.scatter(d_x[images], d_inputs)
                del d_inputs
            if d_w is not None:
                inputs = self._x.gather(x[images])
                for filters in self._filters:
                    if not images.start:
                        d_weights = self._w.empty(w[filters])
                    multiply(
                        d_weights, d_outputs[..., filters].mT, inputs, d_weights if images.start else None
                    )
                    if images is self._images[-1]:
                        self._w.scatter(d_w[filters], d_weights)
