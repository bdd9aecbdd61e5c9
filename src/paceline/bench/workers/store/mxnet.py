"""MXNet's candidates in `paceline bench store`. The module needs only MXNet and NumPy."""

import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable

import numpy as np

from paceline.bench.workers.store.base import Step, StoreWorker


class MxnetStoreWorker(StoreWorker):
    """A worker of MXNet's `dist_async` store, with a scheduler and a server of its own."""

    def __init__(self) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            _, free_port = placeholder.getsockname()
        os.environ["DMLC_PS_ROOT_PORT"] = str(free_port)
        os.environ.update(DMLC_PS_ROOT_URI="127.0.0.1", DMLC_NODE_HOST="127.0.0.1")
        os.environ.update(DMLC_ROLE="worker", DMLC_NUM_WORKER="1", DMLC_NUM_SERVER="1")
        import mxnet  # It reads its settings now.

        command = [sys.executable, "-c", "import mxnet"]  # In these two roles, the import serves.
        subprocess.Popen(command, env=os.environ | {"DMLC_ROLE": "scheduler"})
        self.server = subprocess.Popen(command, env=os.environ | {"DMLC_ROLE": "server"})
        self._mxnet = mxnet
        self._store = mxnet.kv.create("dist_async")

    def set_sgd(self, lr: float, momentum: float) -> None:
        """Set the server's optimizer."""
        self._store.set_optimizer(self._mxnet.optimizer.SGD(learning_rate=lr, momentum=momentum))

    def dense_steps(
        self, keys: list[int], values: list[np.ndarray], gradients: list[np.ndarray]
    ) -> tuple[Step, Callable[[], list[np.ndarray]]]:
        """Steps of one `pushpull`, in place."""
        nd = self._mxnet.nd
        self._store.init(keys, list(map(nd.array, values)))
        arrays = list(map(nd.array, gradients))
        key = keys if len(keys) > 1 else keys[0]
        value = arrays if len(keys) > 1 else arrays[0]

        def step() -> None:
            self._store.pushpull(key, value)  # It overwrites `value` in any case, and `out` costs a copy.
            nd.waitall()

        def checked_step() -> list[np.ndarray]:
            for array, gradient in zip(arrays, gradients, strict=True):
                array[:] = gradient
            step()
            return [array.asnumpy() for array in arrays]

        return step, checked_step

    def sparse_steps(
        self, key: int, value: np.ndarray, batches: list[np.ndarray], gradient: np.ndarray
    ) -> tuple[Step, Callable[[], np.ndarray]]:
        """A step of `push` and `row_sparse_pull`."""
        nd = self._mxnet.nd
        self._store.init(key, nd.array(value).tostype("row_sparse"))
        all_ids = [nd.array(ids, dtype="int64") for ids in batches]
        pushes = itertools.cycle(
            [(ids, nd.sparse.row_sparse_array((gradient, ids), shape=value.shape)) for ids in all_ids]
        )
        pulled = nd.sparse.zeros("row_sparse", value.shape)

        def step() -> None:
            ids, rows = next(pushes)
            self._store.push(key, rows)
            self._store.row_sparse_pull(key, out=pulled, row_ids=ids)
            nd.waitall()

        return step, lambda: pulled.data.asnumpy()
