"""Feature maps of an NCHW tensor, transposed so that each pixel is a vector with a lane for each map.

`copy` is `copy_routine()`, and a tensor's maps are numbered through its images.
"""

from typing import NamedTuple

from paceline.jit.compile import helper
from paceline.jit.pointers import call
from paceline.jit.target import LANES
from paceline.jit.vectors import store

PIXEL = 4 * LANES  # Bytes.


class Axis(NamedTuple):
    """One axis of a sliding window."""

    size: int
    out_size: int
    window: int
    stride: int
    padding: int


@helper
def read_maps(copy: int, pixels: int, tensor: int, first: int, count: int, area: int) -> None:
    call(copy, (pixels, PIXEL, tensor + 4 * first * area, 4, 4 * area, area, count))


@helper
def write_maps(copy: int, tensor: int, pixels: int, first: int, count: int, area: int) -> None:
    call(copy, (tensor + 4 * first * area, 4 * area, pixels, 4, PIXEL, count, area))


@helper
def clear(pixels: int, area: int) -> None:
    for pixel in range(area):
        store(pixels + pixel * PIXEL, 0, LANES)
