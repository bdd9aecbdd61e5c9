"""The blocked layout of feature maps, in which each pixel is one vector with a lane for each of `LANES` maps.

It is oneDNN's nChw16c, made for a few maps at a time in scratch memory. The maps of an NCHW tensor are
numbered through its images, and `copy` is the address from `packing.copy_routine()`.
"""

from typing import NamedTuple

from paceline.jit.compile import helper
from paceline.jit.pointers import call
from paceline.jit.target import LANES
from paceline.jit.vectors import store

PIXEL_BYTES = 4 * LANES


class WindowAxis(NamedTuple):
    """One axis of a sliding window: the sizes of the input, the output and the window, and how it slides."""

    size: int
    out_size: int
    window: int
    stride: int
    padding: int


@helper
def read_maps(copy: int, pixels: int, tensor: int, first: int, count: int, area: int) -> None:
    """Copy `count` maps of a tensor, from number `first` on, into the blocked layout at `pixels`."""
    call(copy, (pixels, PIXEL_BYTES, tensor + 4 * first * area, 4, 4 * area, area, count))


@helper
def write_maps(copy: int, tensor: int, pixels: int, first: int, count: int, area: int) -> None:
    """Copy `count` maps from the blocked layout at `pixels` into a tensor, from number `first` on."""
    call(copy, (tensor + 4 * first * area, 4 * area, pixels, 4, PIXEL_BYTES, count, area))


@helper
def zero_maps(pixels: int, area: int) -> None:
    """Fill maps in the blocked layout with zeros."""
    for pixel in range(area):
        store(pixels + pixel * PIXEL_BYTES, 0, LANES)
