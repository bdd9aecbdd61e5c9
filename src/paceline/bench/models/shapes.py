"""The shapes of a real model's parameters, without the model or PyTorch."""

import math
from collections.abc import Sequence

Shape = tuple[int, ...]


def resnet_50() -> list[Shape]:
    """The shapes of ResNet-50's 161 parameters."""
    filters = [(64, 3, 7, 7)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            filters += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            if block == 0:
                filters.append((4 * width, channels, 1, 1))  # The shortcut's projection.
            channels = 4 * width
    shapes: list[Shape] = []
    for shape in filters:
        outputs = shape[0]
        shapes += [shape, (outputs,), (outputs,)]  # With its batch norm's weight and bias.
    return [*shapes, (1000, 2048), (1000,)]


def numel(shapes: Sequence[Shape]) -> int:
    """The number of elements in tensors of these shapes."""
    return sum(map(math.prod, shapes))
