"""Convolution of NCHW tensors as one product with their unfolded patches, a few images at a time.

The patches lie in the order of a filter's own elements, so weights and their gradients are used as they lie.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.jit.pointers import at
from paceline.jit.prefetch import prefetch
from paceline.jit.team import parallel
from paceline.kernels.fast.conv.winograd import Pair
from paceline.kernels.fast.matmul.multiply import multiply
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, empty

_CHUNK_PIXELS = 256


@parallel
def _move(
    start: int, stop: int, work: int, gathers: bool, images: int, patches: int, table: int, *sizes: int
) -> None:
    """Copy these channels to their patches, or add the patches up. A map's padding is one zero after it."""
    count, channels, area, cells, pixels, row = sizes
    padded = at(work, np.float32)
    for channel in range(start, stop):
        for image in range(count):
            given = at(images + 4 * (image * channels + channel) * area, np.float32)
            following = (image + 1) * channels + channel if image + 1 < count else channel + 1
            for offset in range(0, 4 * min(area, 1024), 64):
                prefetch(images + 4 * following * area + offset)
            for i in range(area):
                padded[i] = given[i] if gathers else 0
            padded[area] = 0
            for cell in range(cells):
                places = at(table + 4 * cell * pixels, np.uint32)
                line = at(patches + 4 * ((channel * cells + cell) * row + image * pixels), np.float32)
                if gathers:
                    for i in range(pixels):
                        line[i] = padded[places[i]]
                else:
                    for i in range(pixels):
                        padded[places[i]] += line[i]
            if not gathers:
                for i in range(area):
                    given[i] = padded[i]


@functools.lru_cache(64)
def _places(size: Pair, sides: Pair, stride: Pair, padding: Pair) -> Tensor:
    """For each element of a filter and each output pixel, the input pixel that they join."""
    area = size[0] * size[1]
    numbers = torch.arange(area, dtype=torch.int32, device="cpu").view(size)
    padded = F.pad(numbers, (padding[1], padding[1], padding[0], padding[0]), value=area)
    windows = padded.unfold(0, sides[0], stride[0]).unfold(1, sides[1], stride[1])
    return windows.permute(2, 3, 0, 1).reshape(sides[0] * sides[1], -1).contiguous()


class Unfolding:
    def __init__(self, count: int, size: Pair, sides: Pair, stride: Pair, padding: Pair) -> None:
        self._table = _places(size, sides, stride, padding)
        images = torch.get_num_threads() * -(-_CHUNK_PIXELS // self._table.shape[1])
        self._images = [slice(start, start + images) for start in range(0, count, images)]

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        filters, y = w.flatten(1), y.flatten(2)
        for images in self._images:
            patches, part = self._unfold(x[images]), y[images]
            if len(part) == 1:
                multiply(part[0], filters, patches)
            else:
                joined = multiply(empty(len(w), patches.shape[1]), filters, patches)
                part.copy_(joined.view(len(w), len(part), -1).transpose(0, 1))

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        d_filters = None if d_w is None else d_w.flatten(1)
        for images in self._images:
            d_joined = d_y[images].transpose(0, 1).flatten(1)
            if d_filters is not None:
                multiply(d_filters, d_joined, self._unfold(x[images]).mT, d_filters if images.start else None)
            if d_x is not None:
                self._move(False, d_x[images], multiply(self._empty(x[images]), w.flatten(1).mT, d_joined))

    def _empty(self, images: Tensor) -> Tensor:
        cells, pixels = self._table.shape
        rows, columns = images.shape[1] * cells, len(images) * pixels
        return images.new_empty_strided((rows, columns), (columns + 16, 1))

    def _unfold(self, images: Tensor) -> Tensor:
        return self._move(True, images, self._empty(images))

    def _move(self, gathers: bool, images: Tensor, patches: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        sizes = count, channels, height * width, *self._table.shape, patches.stride(0)
        addresses = images.data_ptr(), patches.data_ptr(), self._table.data_ptr()
        _move(
            channels,
            THREAD_ELEMENTS * channels // patches.numel(),
            4 * height * width + 4,
            gathers,
            *addresses,
            *sizes,
        )
        return patches
