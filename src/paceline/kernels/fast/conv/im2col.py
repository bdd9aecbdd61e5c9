"""Convolution of NCHW tensors as one product with their unfolded patches (im2col), a few images at a time.

The matrix of patches has a row for each channel and *tap*, or position in the window, and a column for each
image and output pixel. That is the order of a filter's own elements, so weights need no reordering.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.jit.pointers import at
from paceline.jit.prefetch import prefetch
from paceline.jit.target import CACHE_LINE
from paceline.jit.team import parallel
from paceline.kernels.fast.matmul.multiply import multiply
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS, empty

Pair = tuple[int, int]  # For the vertical axis, and for the horizontal one.

_CHUNK_PIXELS = 256  # The output pixels that each thread gets in one product, at least.
_ROW_PADDING = 16  # Elements between the rows of patches, which spread a column over the cache's sets.
_PREFETCHED_PIXELS = 1024  # Of the next map.


class Im2col:
    """The im2col algorithm, for `count` images of one size. It is a `ConvAlgorithm`."""

    def __init__(self, count: int, size: Pair, window: Pair, stride: Pair, padding: Pair) -> None:
        self._sources = _source_pixels(size, window, stride, padding)
        _, out_pixels = self._sources.shape
        images = torch.get_num_threads() * -(-_CHUNK_PIXELS // out_pixels)
        self._chunks = [slice(start, start + images) for start in range(0, count, images)]

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        """Write the output to `y`."""
        filters = w.flatten(1)
        y = y.flatten(2)
        for chunk in self._chunks:
            patches = self._unfold(x[chunk])
            outputs = y[chunk]
            if len(outputs) == 1:
                multiply(outputs[0], filters, patches)
            else:
                by_filter = multiply(empty(len(w), patches.shape[1]), filters, patches)
                outputs.copy_(by_filter.view(len(w), len(outputs), -1).transpose(0, 1))

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        """Write the gradients to those of `d_x` and `d_w` that are given."""
        d_filters = None if d_w is None else d_w.flatten(1)
        for chunk in self._chunks:
            d_by_filter = d_y[chunk].transpose(0, 1).flatten(1)
            if d_filters is not None:
                so_far = d_filters if chunk.start else None
                multiply(d_filters, d_by_filter, self._unfold(x[chunk]).mT, so_far)
            if d_x is not None:
                d_patches = multiply(self._empty_patches(x[chunk]), w.flatten(1).mT, d_by_filter)
                self._copy(d_x[chunk], d_patches, unfolds=False)
                del d_patches  # So that the next chunk gets the same memory, which is in the cache.

    def _empty_patches(self, images: Tensor) -> Tensor:
        taps, out_pixels = self._sources.shape
        rows = images.shape[1] * taps
        columns = len(images) * out_pixels
        return images.new_empty_strided((rows, columns), (columns + _ROW_PADDING, 1))

    def _unfold(self, images: Tensor) -> Tensor:
        patches = self._empty_patches(images)
        self._copy(images, patches, unfolds=True)
        return patches

    def _copy(self, images: Tensor, patches: Tensor, unfolds: bool) -> None:
        """Unfold images into patches (im2col), or else add up patches into images (col2im)."""
        count, channels, height, width = images.shape
        grain = GRAIN_ELEMENTS * channels // patches.numel()
        workspace = 4 * (height * width + 1)
        addresses = images.data_ptr(), patches.data_ptr(), self._sources.data_ptr()
        sizes = count, channels, height * width, *self._sources.shape, patches.stride(0)
        _copy_channels(channels, grain, workspace, unfolds, *addresses, *sizes)


@functools.lru_cache(64)
def _source_pixels(size: Pair, window: Pair, stride: Pair, padding: Pair) -> Tensor:
    """For each tap and each output pixel, the input pixel that it reads. The padding is one past the last."""
    area = size[0] * size[1]
    numbers = torch.arange(area, dtype=torch.int32, device="cpu").view(size)
    padded = F.pad(numbers, (padding[1], padding[1], padding[0], padding[0]), value=area)
    windows = padded.unfold(0, window[0], stride[0]).unfold(1, window[1], stride[1])
    return windows.permute(2, 3, 0, 1).reshape(window[0] * window[1], -1).contiguous()


@parallel
def _copy_channels(
    start: int, stop: int, work: int, unfolds: bool, images: int, patches: int, sources: int, *sizes: int
) -> None:
    """Each map goes through `work`, where one more element after it stands for all of its padding."""
    count, channels, area, taps, out_pixels, row_stride = sizes
    padded = at(work, np.float32)
    for channel in range(start, stop):
        for image in range(count):
            pixels = at(images + 4 * (image * channels + channel) * area, np.float32)
            next_map = (image + 1) * channels + channel if image + 1 < count else channel + 1
            for offset in range(0, 4 * min(area, _PREFETCHED_PIXELS), CACHE_LINE):
                prefetch(images + 4 * next_map * area + offset)
            for i in range(area):
                padded[i] = pixels[i] if unfolds else 0
            padded[area] = 0
            for tap in range(taps):
                source = at(sources + 4 * tap * out_pixels, np.uint32)
                row = at(patches + 4 * ((channel * taps + tap) * row_stride + image * out_pixels), np.float32)
                if unfolds:
                    for i in range(out_pixels):
                        row[i] = padded[source[i]]
                else:
                    for i in range(out_pixels):
                        padded[source[i]] += row[i]
            if not unfolds:
                for i in range(area):
                    pixels[i] = padded[i]
