"""One rank of one side in `paceline bench calls`. Sides are apart: an executor changes its process."""

import contextlib
import gc
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from paceline.bench.workers.calls.topics import CASES
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_each
from paceline.bench.workers.calls.pairs import flattened


class Player:
    def __init__(self, is_ours: bool) -> None:
        join("paceline" if is_ours else "gloo", pinned=is_ours)
        self._is_ours, self._open = is_ours, contextlib.ExitStack()
        self._call: Callable[[], object] = dist.barrier
        gc.freeze()  # Collecting what the imports made would fall on one turn in a few.

    def prepare(self, name: str, size: int, folder: str) -> tuple[int, np.ndarray]:
        """This rank, and the result of a first call."""
        self._open.enter_context(contextlib.chdir(folder))
        torch.manual_seed(0)
        made = self._open.enter_context(contextlib.contextmanager(CASES[name].prepare)(self._is_ours, size))
        self._call, read = made if isinstance(made, tuple) else (made, None)
        result = self._call()
        return dist.get_rank(), flattened(read() if read else result)

    def time(self, repeats: int) -> float:
        dist.barrier()
        return seconds_each(self._call, repeats)

    def forget(self) -> None:
        dist.barrier()
        self._call = dist.barrier
        self._open.close()
        gc.collect()
