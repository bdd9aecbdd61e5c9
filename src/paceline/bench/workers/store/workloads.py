"""What `paceline bench store` pushes and pulls. The server applies SGD to each push."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.bench.models.shapes import Shape


class DensePushPull(NamedTuple):
    """One `pushpull` of float32 tensors of these shapes, each under a key of its own."""

    shapes: Sequence[Shape]
    momentum: float = 0.0


class SparsePushPull(NamedTuple):
    """A push and a pull of `rows` random rows of one `height` x `width` tensor; other rows at each step."""

    rows: int
    height: int
    width: int
