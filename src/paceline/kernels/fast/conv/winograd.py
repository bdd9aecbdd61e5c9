"""3x3 convolution by Winograd's F(2x2, 3x3), which takes 4 multiplications for every 9.

Input, weight and output are each cut into patches. Their planes, of (cell, tile, channel), hold the 16 cells
of T @ patch @ T.t() for the tensor's own T. Between planes the convolution is one product for each cell.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from paceline.jit.compile import variant
from paceline.jit.emitter import FLOATS, Emitter, vector_intrinsic
from paceline.jit.pointers import at, call
from paceline.jit.prefetch import prefetch
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import store
from paceline.kernels.fast.matmul.multiply import multiply
from paceline.kernels.fast.matmul.packing import copy_routine, pitch_of
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, layout

Pair = tuple[int, int]
Layout = tuple[int, ...]

_TRANSFORMS = {
    "input": np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]),
    "weight": np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]),
    "output": np.array([[1, 0], [1, 1], [1, -1], [0, -1]]),
}
_CELLS = 16
_CHUNK_TILES, _FEW_TILES, _CHUNK_OUTPUTS = 256, 256, 64
_BAND_BYTES = 2 << 20  # Of the input's and the output's planes together.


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

    @vector_intrinsic(types.void, *[types.int64] * 5)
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
        start: int, stop: int, work: int, copy: int, images: Layout, planes: Layout, *sizes: Any
    ) -> None:
        """The first `summed_rows` of each image hold what the band above has added to them."""
        (channels, height, width), tiles, padding, summed_rows = sizes
        origin, image_step, channel_step, pixel_step = images
        area, pitch = height * width, pitch_of(channels)
        outside = work + area * pitch  # After an image's pixels, one more stands for the padding.
        table = outside + pitch
        for image in range(start, stop):
            for address in range(work if adds else outside, table, 4 * LANES):
                store(address, 0, LANES)
            pixels = origin + image * image_step
            if gathers or summed_rows:
                call(
                    copy,
                    (
                        work,
                        pitch,
                        pixels,
                        pixel_step,
                        channel_step,
                        area if gathers else summed_rows * width,
                        channels,
                    ),
                )
            ahead = pixels + image_step if gathers else pixels
            ahead_step = 4 * LANES if image_step == 4 * area * channels else 0  # Not for a band.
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
                            ahead += ahead_step
                    plane += planes[2]
            if not gathers and pixel_step != 4:
                call(copy, (pixels, pixel_step, work, pitch, 4, area, channels))
            elif not gathers:
                call(copy, (pixels, channel_step, work, 4, pitch, channels, area))

    return parallel(variant(move, name, gathers))


class _Part(NamedTuple):
    """Some rows of some images of an NCHW or channels-last tensor, which are cut into tiles of one kind."""

    name: str
    images: range
    rows: range = range(3)
    tiles: Pair = (1, 1)
    padding: Pair = (0, 0)  # Above and to the left.
    summed_rows: int = 0  # How many it shares with the part above it.

    def empty(self, tensor: Tensor) -> Tensor:
        """Planes for this part of a tensor."""
        tiles, channels = len(self.images) * self.tiles[0] * self.tiles[1], tensor.shape[1]
        return tensor.new_empty_strided((_CELLS, tiles, channels), (tiles * channels + 16, channels, 1))

    def gather(self, tensor: Tensor) -> Tensor:
        return self._move(True, tensor, self.empty(tensor))

    def scatter(self, tensor: Tensor, planes: Tensor) -> None:
        self._move(False, tensor, planes)

    def _move(self, gathers: bool, tensor: Tensor, planes: Tensor) -> Tensor:
        _, channels, whole_height, width = tensor.shape
        count, height, area = len(self.images), len(self.rows), whole_height * width
        image_step = 4 * channels * area
        channel_step, pixel_step = (4 * area, 4) if tensor.is_contiguous() else (4, 4 * channels)
        origin = tensor.data_ptr() + self.images.start * image_step + self.rows.start * width * pixel_step
        images = origin, image_step, channel_step, pixel_step
        sizes = (channels, height, width), self.tiles, self.padding, min(self.summed_rows, height)
        grain = THREAD_ELEMENTS * count // planes.numel()
        workspace = 4 * (height * width + 1) * (channels + 32) + 8 * _CELLS
        _mover(self.name, gathers)(count, grain, workspace, copy_routine(), images, layout(planes), *sizes)
        return planes

    def among(self, planes: Tensor) -> Tensor:
        """These filters' channels of the output's planes."""
        return planes[..., self.images.start : self.images.stop]


@functools.lru_cache(256)
def _cut(
    x_shape: Layout, y_shape: Layout, padding: Pair, threads: int
) -> tuple[list[tuple[_Part, _Part]], list[_Part]]:
    """The chunks, each a part of the input and of the output; and the parts of the filters.

    To keep planes in the cache, a chunk is a few images, or a band of rows of large ones. Small maps make one
    chunk, and only then are the filters cut.
    """
    (_, inputs, x_height, _), (count, outputs, height, width) = x_shape, y_shape
    down, across = -(-height // 2), -(-width // 2)
    if count * down * across <= _FEW_TILES:
        images, band, filters = count, down, threads * _CHUNK_OUTPUTS
    else:
        images, filters = threads * -(-_CHUNK_TILES // (down * across)), outputs
        band_tiles = max(_CHUNK_TILES, _BAND_BYTES // (4 * _CELLS * (inputs + outputs)))
        band = -(-down // -(-down * across // band_tiles))
    chunks = []
    for first, top in itertools.product(range(0, count, images), range(0, down, band)):
        some, tiles = range(count)[first : first + images], (min(band, down - top), across)
        row = 2 * top - padding[0]
        x_rows = range(x_height)[max(0, row) : max(0, row + 2 * tiles[0] + 2)]
        above = max(0, -row)
        x_part = _Part("input", some, x_rows, tiles, (above, padding[1]), max(0, 2 - above) if top else 0)
        chunks.append((x_part, _Part("output", some, range(height)[2 * top : 2 * (top + band)], tiles)))
    starts = range(0, outputs, filters)
    return chunks, [_Part("weight", range(outputs)[first : first + filters]) for first in starts]


class Winograd:
    """The convolution of an input of one shape, a chunk at a time. Each filter is transformed once.

    There is one chunk or one part of the filters, so later chunks find the filters' planes of the first.
    """

    def __init__(self, x_shape: Layout, y_shape: Layout, padding: Pair) -> None:
        self._chunks, self._filters = _cut(x_shape, y_shape, padding, torch.get_num_threads())

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        for number, (x_part, y_part) in enumerate(self._chunks):
            inputs, outputs = x_part.gather(x), y_part.empty(y)
            for filters in self._filters:
                if not number:
                    weights = filters.gather(w).mT
                multiply(filters.among(outputs), inputs, weights)
            y_part.scatter(y, outputs)

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        for number, (x_part, y_part) in enumerate(self._chunks):
            d_outputs = y_part.gather(d_y)
            if d_x is not None:
                d_inputs, so_far = x_part.empty(x), None
                for filters in self._filters:
                    if not number:
                        weights = filters.gather(w)
                    so_far = multiply(d_inputs, filters.among(d_outputs), weights, so_far)
                x_part.scatter(d_x, d_inputs)
                del d_inputs, so_far
            if d_w is not None:
                inputs = x_part.gather(x)
                for filters in self._filters:
                    if not number:
                        d_weights = filters.empty(w)
                    multiply(d_weights, filters.among(d_outputs).mT, inputs, d_weights if number else None)
                    if number == len(self._chunks) - 1:
                        filters.scatter(d_w, d_weights)
