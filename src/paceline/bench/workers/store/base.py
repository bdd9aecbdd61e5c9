"""What the candidates of `paceline bench store` share. It needs only NumPy, as MXNet's interpreter has."""

import itertools
import subprocess
from collections.abc import Callable

import numpy as np

from paceline.bench.harness.worker import seconds_per_call
from paceline.bench.models.shapes import Shape
from paceline.bench.workers.store.workloads import DensePushPull, SparsePushPull

Step = Callable[[], object]

_CHECKED_LR = 0.125
_TIMED_LR = 1e-6  # Values that are pushed back again and again must not decay into slow, subnormal numbers.
_CHECKED_STEPS = 3
_BATCHES = 32  # Of row ids. Together their rows fit in no cache.


class StoreWorker:
    """A client, and the server that it started. A step returns once the server has applied it and answered.

    A subclass sets `server`, and gives `set_sgd`, `dense_steps` and `sparse_steps`.
    """

    server: subprocess.Popen

    def __init__(self) -> None:
        self._keys = itertools.count()
        self._rng = np.random.default_rng(0)
        self._steps: dict[str, Step] = {}

    def server_pid(self) -> int:
        """The server's process id."""
        return self.server.pid

    def prepare(self, name: str, workload: DensePushPull | SparsePushPull) -> None:
        """Make a workload's step under new keys, check it against NumPy, and keep it under `name`."""
        if isinstance(workload, DensePushPull):
            self._steps[name] = self._prepare_dense(workload)
        else:
            self._steps[name] = self._prepare_sparse(workload)

    def time(self, name: str, calls: int) -> float:
        """The seconds of one step of a prepared workload."""
        return seconds_per_call(self._steps[name], calls)

    def set_sgd(self, lr: float, momentum: float) -> None:
        """Set the server's optimizer."""
        raise NotImplementedError

    def dense_steps(
        self, keys: list[int], values: list[np.ndarray], gradients: list[np.ndarray]
    ) -> tuple[Step, Callable[[], list[np.ndarray]]]:
        """Initialise keys with these values.

        Returns:
            The step to time, which pushes whatever it last pulled; and a step to check, which pushes these
            very gradients and returns what it pulled.
        """
        raise NotImplementedError

    def sparse_steps(
        self, key: int, value: np.ndarray, batches: list[np.ndarray], gradient: np.ndarray
    ) -> tuple[Step, Callable[[], np.ndarray]]:
        """Initialise a key with this value.

        Returns:
            The step, which pushes `gradient` to the next batch of rows and pulls them; and a function that
            gives what it last pulled.
        """
        raise NotImplementedError

    def _prepare_dense(self, workload: DensePushPull) -> Step:
        self.set_sgd(_CHECKED_LR, workload.momentum)
        keys = [next(self._keys) for _ in workload.shapes]
        values = list(map(self._random_floats, workload.shapes))
        gradients = list(map(self._random_floats, workload.shapes))
        step, checked_step = self.dense_steps(keys, values, gradients)
        velocity = distance = 0.0  # In units of the gradient, which is the same at each step.
        for _ in range(_CHECKED_STEPS):
            pulled = checked_step()
            velocity = workload.momentum * velocity + _CHECKED_LR
            distance += velocity
        for result, value, gradient in zip(pulled, values, gradients, strict=True):
            _check(result, value - distance * gradient)
        self.set_sgd(_TIMED_LR, workload.momentum)
        return step

    def _prepare_sparse(self, workload: SparsePushPull) -> Step:
        rows, height, width = workload
        self.set_sgd(_CHECKED_LR, momentum=0.0)
        value = self._random_floats((height, width))
        gradient = self._random_floats((rows, width))
        batches = [np.sort(self._rng.choice(height, rows, replace=False)) for _ in range(_BATCHES)]
        step, last_pulled = self.sparse_steps(next(self._keys), value, batches, gradient)
        for ids in batches[:_CHECKED_STEPS]:
            step()
            value[ids] -= _CHECKED_LR * gradient
            _check(last_pulled(), value[ids])
        return step

    def _random_floats(self, shape: Shape) -> np.ndarray:
        return self._rng.random(shape, np.float32)


def _check(pulled: np.ndarray, expected: np.ndarray) -> None:
    if pulled.shape != expected.shape or not np.abs(pulled - expected).max() < 1e-5:  # NaN fails too.
        raise ValueError("The pulled values are not those of SGD.")
