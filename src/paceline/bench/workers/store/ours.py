"""Paceline's candidates in `paceline bench store`."""

import atexit
import itertools
import os
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import torch

import paceline
from paceline.bench.workers.store.base import Step, StoreWorker


class PacelineStoreWorker(StoreWorker):
    """A client of `paceline server`, on the transport that `scheme` selects. With `folder` it is durable."""

    def __init__(self, scheme: str, folder: str | None) -> None:
        super().__init__()
        del os.environ["OMP_NUM_THREADS"]  # The server takes its own default.
        command = [sys.executable, "-m", "paceline", "server", "--listen", f"{scheme}127.0.0.1:0"]
        if folder:
            command += ["--dir", folder]
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE)
        atexit.register(self.server.wait)
        atexit.register(self.server.kill)
        assert self.server.stdout
        address = self.server.stdout.readline().decode().strip()
        if not address:
            raise RuntimeError("The server did not start.")
        self._store = paceline.kvstore.create("dist_async", servers=[address], rank=0, num_workers=1)

    def set_sgd(self, lr: float, momentum: float) -> None:
        """Set the server's optimizer."""
        self._store.set_optimizer("sgd", lr=lr, momentum=momentum)

    def dense_steps(
        self, keys: list[int], values: list[np.ndarray], gradients: list[np.ndarray]
    ) -> tuple[Step, Callable[[], list[np.ndarray]]]:
        """Steps of one `pushpull`, in place."""
        self._store.init(keys, list(map(torch.from_numpy, values)))
        tensors = list(map(torch.tensor, gradients))
        key = keys if len(keys) > 1 else keys[0]
        value = tensors if len(keys) > 1 else tensors[0]

        def step() -> None:
            self._store.pushpull(key, value)

        def checked_step() -> list[np.ndarray]:
            for tensor, gradient in zip(tensors, gradients, strict=True):
                tensor.copy_(torch.from_numpy(gradient))
            step()
            return [tensor.numpy() for tensor in tensors]

        return step, checked_step

    def sparse_steps(
        self, key: int, value: np.ndarray, batches: list[np.ndarray], gradient: np.ndarray
    ) -> tuple[Step, Callable[[], np.ndarray]]:
        """A step of `push` and `row_sparse_pull`."""
        self._store.init(key, torch.tensor(value))
        gradient_rows = torch.tensor(gradient)
        pushes = itertools.cycle(
            [paceline.SparseRows(torch.tensor(ids), gradient_rows, len(value)) for ids in batches]
        )

        def step() -> None:
            rows = next(pushes)
            self._store.push(key, rows)
            self._pulled = self._store.row_sparse_pull(key, rows.ids)

        return step, lambda: self._pulled.values.numpy()
