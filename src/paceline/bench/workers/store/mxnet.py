"""MXNet's worker in `paceline bench store`. It needs only MXNet and NumPy."""

import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable

import numpy as np

from paceline.bench.workers.store.base import Worker


class Player(Worker):
    def __init__(self) -> None:
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            os.environ["DMLC_PS_ROOT_PORT"] = str(placeholder.getsockname()[1])
        os.environ.update(DMLC_PS_ROOT_URI="127.0.0.1", DMLC_NODE_HOST="127.0.0.1")
        os.environ.update(DMLC_ROLE="worker", DMLC_NUM_WORKER="1", DMLC_NUM_SERVER="1")
        import mxnet  # It reads its settings now.

        for role in ("scheduler", "server"):
            command = [sys.executable, "-c", "import mxnet"]
            self.server = subprocess.Popen(command, env=os.environ | {"DMLC_ROLE": role})
        self._mxnet, self._store = mxnet, mxnet.kv.create("dist_async")

    def set_sgd(self, rate: float, momentum: float) -> None:
        self._store.set_optimizer(self._mxnet.optimizer.SGD(learning_rate=rate, momentum=momentum))

    def prepare_dense(
        self, keys: list[int], values: list[np.ndarray], gradients: list[np.ndarray]
    ) -> tuple[Callable[[], object], Callable[[], list[np.ndarray]]]:
        nd = self._mxnet.nd
        self._store.init(keys, list(map(nd.array, values)))
        arrays = list(map(nd.array, gradients))
        key, value = (keys, arrays) if len(keys) > 1 else (keys[0], arrays[0])

        def step() -> None:
            self._store.pushpull(key, value)  # It overwrites `value` in any case, and `out` costs a copy.
            nd.waitall()

        def checked_step() -> list[np.ndarray]:
            for array, gradient in zip(arrays, gradients, strict=True):
                array[:] = gradient
            step()
            return [array.asnumpy() for array in arrays]

        return step, checked_step

    def prepare_sparse(
        self, key: int, table: np.ndarray, batches: list[np.ndarray], gradient: np.ndarray
    ) -> tuple[Callable[[], object], Callable[[], np.ndarray]]:
        nd = self._mxnet.nd
        self._store.init(key, nd.array(table).tostype("row_sparse"))
        all_ids = [nd.array(ids, dtype="int64") for ids in batches]
        pushes = itertools.cycle(
            [(ids, nd.sparse.row_sparse_array((gradient, ids), shape=table.shape)) for ids in all_ids]
        )
        pulled = nd.sparse.zeros("row_sparse", table.shape)

        def step() -> None:
            ids, rows = next(pushes)
            self._store.push(key, rows)
            self._store.row_sparse_pull(key, out=pulled, row_ids=ids)
            nd.waitall()

        return step, lambda: pulled.data.asnumpy()
