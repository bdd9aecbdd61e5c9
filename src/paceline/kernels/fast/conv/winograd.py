"""3x3 convolution by Winograd's F(2x2, 3x3), which takes 4 multiplications for every 9.

The output is cut into tiles of 2x2 pixels, each of which depends on a patch of 4x4 input pixels. Input,
weight and output each have a matrix T that transforms a patch to the 16 *cells* of `T @ patch @ T.t()`. A
transformed tensor has the shape (cell, tile, channel), and there the convolution is one product for each
cell. The way back is the adjoint of the transform, so the same code gives the gradients.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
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
from paceline.kernels.fast.matmul.packing import copy_routine, padded_stride
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS, address_and_strides

Pair = tuple[int, int]  # For the vertical axis, and for the horizontal one.
Shape = tuple[int, ...]
Layout = tuple[int, ...]  # An address, and then strides in bytes.

_TRANSFORMS = {
    "input": np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]),
    "weight": np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]]),
    "output": np.array([[1, 0], [1, 1], [1, -1], [0, -1]]),
}
_CELLS = 16
_CELL_PADDING = 16  # Elements between the matrices of two cells, which spread them over the cache's sets.
_CHUNK_TILES = 256  # The tiles that each thread gets in one chunk, at least.
_FEW_TILES = 256  # With no more than this in all, the weight is the largest operand, and is cut instead.
_CHUNK_FILTERS = 64  # The filters that each thread then gets at a time.
_BAND_BYTES = 2 << 20  # Of one band's transformed input and output together.


class Winograd:
    """Winograd's algorithm, for an input of one shape. It is a `ConvAlgorithm`.

    It works a chunk at a time, and transforms each filter once. There is either one chunk or one group of
    filters, so later chunks can use the transformed filters that the first left.
    """

    def __init__(self, x_shape: Shape, y_shape: Shape, padding: Pair) -> None:
        self._chunks, self._filter_groups = _partition(x_shape, y_shape, padding, torch.get_num_threads())

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        """Write the output to `y`."""
        for number, (x_region, y_region) in enumerate(self._chunks):
            inputs = x_region.transform(x)
            outputs = y_region.empty_transformed(y)
            for filters in self._filter_groups:
                if number == 0:
                    weights = filters.transform(w).mT
                multiply(filters.output_channels(outputs), inputs, weights)
            y_region.transform_back(y, outputs)

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        """Write the gradients to those of `d_x` and `d_w` that are given."""
        for number, (x_region, y_region) in enumerate(self._chunks):
            is_first = number == 0
            d_outputs = y_region.transform(d_y)
            if d_x is not None:
                d_inputs = x_region.empty_transformed(x)
                so_far = None
                for filters in self._filter_groups:
                    if is_first:
                        weights = filters.transform(w)
                    so_far = multiply(d_inputs, filters.output_channels(d_outputs), weights, so_far)
                x_region.transform_back(d_x, d_inputs)
                del d_inputs, so_far  # So that `inputs` gets the same memory, which is in the cache.
            if d_w is not None:
                inputs = x_region.transform(x)
                for filters in self._filter_groups:
                    if is_first:
                        d_weights = filters.empty_transformed(w)
                    d_own_outputs = filters.output_channels(d_outputs)
                    multiply(d_weights, d_own_outputs.mT, inputs, None if is_first else d_weights)
                    if number == len(self._chunks) - 1:
                        filters.transform_back(d_w, d_weights)


class _Region(NamedTuple):
    """Some rows of some images of an NCHW or channels-last tensor. A weight's images are its filters.

    Attributes:
        operand: A key of `_TRANSFORMS`.
        images: Indices in the tensor's first dimension.
        rows: Indices in its third.
        tiles: How many tiles each image has, down and across.
        padding: The rows of zeros above the region, and the columns of zeros to its left.
        shared_rows: How many of its first rows also belong to the region above it.
    """

    operand: str
    images: range
    rows: range = range(3)
    tiles: Pair = (1, 1)
    padding: Pair = (0, 0)
    shared_rows: int = 0

    def empty_transformed(self, tensor: Tensor) -> Tensor:
        """Memory for the transform of this region of a tensor."""
        down, across = self.tiles
        tiles = len(self.images) * down * across
        channels = tensor.shape[1]
        strides = tiles * channels + _CELL_PADDING, channels, 1
        return tensor.new_empty_strided((_CELLS, tiles, channels), strides)

    def transform(self, tensor: Tensor) -> Tensor:
        """The transform of this region of a tensor."""
        transformed = self.empty_transformed(tensor)
        self._run(tensor, transformed, is_adjoint=False)
        return transformed

    def transform_back(self, tensor: Tensor, transformed: Tensor) -> None:
        """Write the adjoint of the transform to this region of a tensor. It adds to the `shared_rows`."""
        self._run(tensor, transformed, is_adjoint=True)

    def output_channels(self, transformed: Tensor) -> Tensor:
        """For a region of the weight: the channels of a transformed output that its filters make."""
        return transformed[..., self.images.start : self.images.stop]

    def _run(self, tensor: Tensor, transformed: Tensor, is_adjoint: bool) -> None:
        _, channels, whole_height, width = tensor.shape
        count = len(self.images)
        height = len(self.rows)
        area = whole_height * width
        image_stride = 4 * channels * area
        channel_stride, pixel_stride = (4 * area, 4) if tensor.is_contiguous() else (4, 4 * channels)
        origin = tensor.data_ptr() + self.images.start * image_stride + self.rows.start * width * pixel_stride
        images = origin, image_stride, channel_stride, pixel_stride
        sizes = (channels, height, width), self.tiles, self.padding, min(self.shared_rows, height)
        grain = GRAIN_ELEMENTS * count // transformed.numel()
        # `padded_stride` adds fewer than 32 elements to a pixel.
        workspace = 4 * (height * width + 1) * (channels + 32) + 8 * _CELLS
        run = _transform_kernel(self.operand, is_adjoint)
        run(count, grain, workspace, copy_routine(), images, address_and_strides(transformed), *sizes)


@functools.lru_cache(256)
def _partition(
    x_shape: Shape, y_shape: Shape, padding: Pair, threads: int
) -> tuple[list[tuple[_Region, _Region]], list[_Region]]:
    """Cut a convolution into chunks, each a region of the input and one of the output, and groups of filters.

    So that its transforms stay in the cache, a chunk is a few images, or a band of rows of large ones. Small
    maps make one chunk, and only then are the filters cut.
    """
    _, channels, x_height, _ = x_shape
    count, filters, height, width = y_shape
    top_padding, left_padding = padding
    down = -(-height // 2)
    across = -(-width // 2)
    if count * down * across <= _FEW_TILES:
        chunk_images = count
        band_height = down  # In tiles.
        group_size = threads * _CHUNK_FILTERS
    else:
        chunk_images = threads * -(-_CHUNK_TILES // (down * across))
        band_tiles = max(_CHUNK_TILES, _BAND_BYTES // (4 * _CELLS * (channels + filters)))
        bands = -(-down * across // band_tiles)
        band_height = -(-down // bands)
        group_size = filters
    chunks = []
    for first, top in itertools.product(range(0, count, chunk_images), range(0, down, band_height)):
        images = range(count)[first : first + chunk_images]
        tiles_down = min(band_height, down - top)
        first_row = 2 * top - top_padding  # Negative within the padding.
        padding_above = max(0, -first_row)
        x_region = _Region(
            "input",
            images,
            rows=range(x_height)[max(0, first_row) : max(0, first_row + 2 * tiles_down + 2)],
            tiles=(tiles_down, across),
            padding=(padding_above, left_padding),
            shared_rows=max(0, 2 - padding_above) if top else 0,
        )
        y_rows = range(height)[2 * top : 2 * (top + band_height)]
        chunks.append((x_region, _Region("output", images, rows=y_rows, tiles=(tiles_down, across))))
    starts = range(0, filters, group_size)
    return chunks, [_Region("weight", range(filters)[first : first + group_size]) for first in starts]


@functools.cache
def _transform_kernel(operand: str, is_adjoint: bool) -> Callable[..., None]:
    """A kernel that transforms images or, as its adjoint, turns a transformed tensor into images.

    Each image goes through `work` in channels-last order, so that a vector is `LANES` channels of one pixel.
    """
    side = _TRANSFORMS[operand].shape[1]  # Of a patch.
    pixels_per_tile = 9 if operand == "weight" else 4
    accumulates = operand == "input" and is_adjoint  # Only the input's patches overlap.
    transform_tile = _tile_transform(operand, is_adjoint, accumulates)

    def transform(
        start: int, stop: int, work: int, copy: int, images: Layout, transformed: Layout, *sizes: Any
    ) -> None:
        (channels, height, width), (down, across), (top_padding, left_padding), shared_rows = sizes
        origin, image_stride, channel_stride, pixel_stride = images
        first_tile, cell_stride, tile_stride, _ = transformed
        area = height * width
        work_stride = padded_stride(channels)
        zero_pixel = work + area * work_stride  # After an image's pixels, one more stands for the padding.
        patch = zero_pixel + work_stride  # The addresses of the pixels of one patch.
        for image in range(start, stop):
            for address in range(work if accumulates else zero_pixel, patch, 4 * LANES):
                store(address, 0, LANES)
            pixels = origin + image * image_stride
            if not is_adjoint or shared_rows:  # Shared rows hold what the band above has added to them.
                count = shared_rows * width if is_adjoint else area
                call(copy, (work, work_stride, pixels, pixel_stride, channel_stride, count, channels))
            # Meanwhile prefetch the image that is read or written next, if it is contiguous, unlike a band.
            ahead = pixels if is_adjoint else pixels + image_stride
            ahead_step = 4 * LANES if image_stride == 4 * area * channels else 0
            tile = first_tile + image * down * across * tile_stride
            for top in range(-top_padding, 2 * down - top_padding, 2):
                for left in range(-left_padding, 2 * across - left_padding, 2):
                    for index in range(side * side):
                        y = top + index // side
                        x = left + index % side
                        is_inside = 0 <= y < height and 0 <= x < width
                        pixel = work + (y * width + x) * work_stride if is_inside else zero_pixel
                        at(patch, np.int64)[index] = pixel
                    for channel in range(0, channels, LANES):
                        transform_tile(patch, tile, cell_stride, 4 * channel, channels - channel)
                        for _ in range(pixels_per_tile):
                            prefetch(ahead)
                            ahead += ahead_step
                    tile += tile_stride
            if is_adjoint and pixel_stride != 4:
                call(copy, (pixels, pixel_stride, work, work_stride, 4, area, channels))
            elif is_adjoint:
                call(copy, (pixels, channel_stride, work, 4, work_stride, channels, area))

    return parallel(variant(transform, operand, is_adjoint))


def _tile_transform(operand: str, is_adjoint: bool, accumulates: bool) -> Callable[..., None]:
    """Make the unrolled transform of one tile, for the `count` channels that begin `offset` bytes in."""
    matrix = _TRANSFORMS[operand]
    side = matrix.shape[1]

    @vector_intrinsic(types.void, *[types.int64] * 5)
    def transform_tile(emit: Emitter, *arguments: ir.Value) -> None:
        patch, tile, cell_stride, offset, count = arguments
        builder = emit.builder
        int64 = patch.type
        entries = [builder.gep(emit.pointer(patch, int64), [int64(index)]) for index in range(side * side)]
        pixels = [builder.add(builder.load(entry), offset) for entry in entries]
        first_cell = builder.add(tile, offset)
        cells = [builder.add(first_cell, builder.mul(cell_stride, int64(cell))) for cell in range(_CELLS)]
        sources, targets = (cells, pixels) if is_adjoint else (pixels, cells)
        values = [emit.load(source, count) for source in sources]
        results = _emit_two_sided_product(emit, matrix.T if is_adjoint else matrix, values)
        for target, result in zip(targets, results, strict=True):
            emit.store(target, builder.fadd(result, emit.load(target)) if accumulates else result, count)

    return transform_tile


def _emit_two_sided_product(emit: Emitter, matrix: np.ndarray, square: list[ir.Value]) -> list[ir.Value]:
    """`matrix @ square @ matrix.t()`, where `square` and the result are vectors in row-major order."""

    def dot(factors: np.ndarray, values: list[ir.Value]) -> ir.Value:
        terms = [
            emit.builder.fmul(FLOATS([float(factor)] * LANES), value)
            for factor, value in zip(factors, values, strict=True)
            if factor
        ]
        return functools.reduce(emit.builder.fadd, terms)

    size = matrix.shape[1]
    for _ in range(2):  # Each pass computes `matrix @ square.t()`.
        rows = [square[start : start + size] for start in range(0, len(square), size)]
        square = [dot(factors, row) for factors in matrix for row in rows]
    return square
