"""Paceline's worker in `paceline bench store`."""

import atexit
import itertools
import os
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import torch

import paceline
from paceline.bench.workers.store.base import Worker


class Player(Worker):
    def __init__(self, scheme: str, folder: str | None) -> None:
        super().__init__()
        del os.environ["OMP_NUM_THREADS"]  # The server takes its own default.
        command = [sys.executable, "-m", "paceline", "server", "--listen", f"{scheme}127.0.0.1:0"]
        self.server = subprocess.Popen(
            command + (["--dir", folder] if folder else []), stdout=subprocess.PIPE
        )
        atexit.register(self.server.wait)
        atexit.register(self.server.kill)
        assert self.server.stdout
        if not (address := self.server.stdout.readline().decode().strip()):
            raise RuntimeError("The server did not start.")
        self._store = paceline.kvstore.create("dist_async", servers=[address], rank=0, num_workers=1)

    def set_sgd(self, rate: float, momentum: float) -> None:
        self._store.set_optimizer("sgd", lr=rate, momentum=momentum)

    def prepare_dense(
        self, keys: list[int], values: list[np.ndarray], gradients: list[np.ndarray]
    ) -> tuple[Callable[[], object], Callable[[], list[np.ndarray]]]:
        self._store.init(keys, list(map(torch.from_numpy, values)))
        tensors = list(map(torch.tensor, gradients))
        key, value = (keys, tensors) if len(keys) > 1 else (keys[0], tensors[0])

        def step() -> None:
            self._store.pushpull(key, value)

        def checked_step() -> list[np.ndarray]:
            for tensor, gradient in zip(tensors, gradients, strict=True):
                tensor.copy_(torch.from_numpy(gradient))
            step()
            return [tensor.numpy() for tensor in tensors]

        return step, checked_step

    def prepare_sparse(
        self, key: int, table: np.ndarray, batches: list[np.ndarray], gradient: np.ndarray
    ) -> tuple[Callable[[], object], Callable[[], np.ndarray]]:
        self._store.init(key, torch.tensor(table))
        values = torch.tensor(gradient)
        pushes = itertools.cycle(
            [paceline.SparseRows(torch.tensor(ids), values, len(table)) for ids in batches]
        )

        def step() -> None:
            self._store.push(key, rows := next(pushes))
            self._rows = self._store.row_sparse_pull(key, rows.ids)

        return step, lambda: self._rows.values.numpy()
