"""The workloads of `paceline bench store`. They need only NumPy, so that MXNet's interpreter can run them."""

import itertools
import math
import subprocess
from collections.abc import Callable, Sequence

import numpy as np

from paceline.bench.harness.worker import seconds_each

Shape = tuple[int, ...]
_RATE = 0.125
_TIMED_RATE = 1e-6  # Values that are pushed back again and again must not decay into slow, subnormal numbers.
_CHECKED_STEPS = 3
_BATCHES = 32  # Of ids. Together their rows fit in no cache.


def resnet_50() -> list[Shape]:
    """The shapes of its 161 parameters."""
    filters, channels = [(64, 3, 7, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            filters += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            filters += [] if block else [(4 * width, channels, 1, 1)]
            channels = 4 * width
    return [*(shape for each in filters for shape in (each, each[:1], each[:1])), (1000, 2048), (1000,)]


def size(shapes: Sequence[Shape]) -> int:
    return sum(map(math.prod, shapes))


class Worker:
    """A worker and the server that it started. A step returns once the server has applied it and answered."""

    server: subprocess.Popen

    def __init__(self) -> None:
        self._keys, self._random = itertools.count(), np.random.default_rng(0)
        self._steps: dict[str, Callable[[], object]] = {}

    def pid(self) -> int:
        return self.server.pid

    def dense(self, case: str, shapes: Sequence[Shape], momentum: float = 0.0) -> None:
        """Prepare a pushpull of new keys, and check it against NumPy."""
        self.set_sgd(_RATE, momentum)
        values, gradients = ([self._floats(shape) for shape in shapes] for _ in range(2))
        self._steps[case], checked_step = self.prepare_dense(
            [next(self._keys) for _ in shapes], values, gradients
        )
        velocity = distance = 0.0
        for _ in range(_CHECKED_STEPS):
            pulled = checked_step()
            velocity = momentum * velocity + _RATE
            distance += velocity
        for result, value, gradient in zip(pulled, values, gradients, strict=True):
            _check(result, value - distance * gradient)
        self.set_sgd(_TIMED_RATE, momentum)

    def sparse(self, case: str, height: int, rows: int, width: int) -> None:
        """Prepare a push and a pull of rows, other ones at each step, and check them against NumPy."""
        self.set_sgd(_RATE, 0.0)
        table, gradient = self._floats((height, width)), self._floats((rows, width))
        batches = [np.sort(self._random.choice(height, rows, replace=False)) for _ in range(_BATCHES)]
        self._steps[case], pulled = self.prepare_sparse(next(self._keys), table, batches, gradient)
        for ids in batches[:_CHECKED_STEPS]:
            self._steps[case]()
            table[ids] -= _RATE * gradient
            _check(pulled(), table[ids])

    def time(self, case: str, repeats: int) -> float:
        return seconds_each(self._steps[case], repeats)

    def set_sgd(self, rate: float, momentum: float) -> None:
        raise NotImplementedError

    def prepare_dense(
        self, keys: list[int], values: list[np.ndarray], gradients: list[np.ndarray]
    ) -> tuple[Callable[[], object], Callable[[], list[np.ndarray]]]:
        """The step to time, and one that pushes these very gradients and returns what it pulled."""
        raise NotImplementedError

    def prepare_sparse(
        self, key: int, table: np.ndarray, batches: list[np.ndarray], gradient: np.ndarray
    ) -> tuple[Callable[[], object], Callable[[], np.ndarray]]:
        """The step, and what gives its last result."""
        raise NotImplementedError

    def _floats(self, shape: Shape) -> np.ndarray:
        return self._random.random(shape, np.float32)


def _check(pulled: np.ndarray, expected: np.ndarray) -> None:
    if pulled.shape != expected.shape or not np.abs(pulled - expected).max() < 1e-5:
        raise ValueError("The pulled values are not those of SGD.")
