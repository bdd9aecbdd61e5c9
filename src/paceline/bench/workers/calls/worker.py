"""One rank of one side in `paceline bench calls`."""

import contextlib
import gc
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_per_call
from paceline.bench.workers.calls.pairs import PAIRS, CallWithEffect, flatten


class CallsWorker:
    """Runs Paceline's side of each pair on its own backend, or the peer's side on Gloo."""

    def __init__(self, is_ours: bool) -> None:
        self._pairs = PAIRS.load()
        join("paceline" if is_ours else "gloo", pinned=is_ours)
        self._is_ours = is_ours
        self._stack = contextlib.ExitStack()
        self._call: Callable[[], object] = dist.barrier
        gc.freeze()  # Or collecting what the imports made would slow one repetition in a few.

    def prepare(self, name: str, size: int, folder: str) -> tuple[int, np.ndarray]:
        """Prepare a pair in `folder`. Return this rank, and the flattened result of a first call."""
        self._stack.enter_context(contextlib.chdir(folder))
        torch.manual_seed(0)
        prepare = contextlib.contextmanager(self._pairs[name].prepare)
        prepared = self._stack.enter_context(prepare(self._is_ours, size))
        if isinstance(prepared, CallWithEffect):
            self._call = prepared.call
            self._call()
            result = prepared.read()
        else:
            self._call = prepared
            result = self._call()
        return dist.get_rank(), flatten(result)

    def time(self, calls: int) -> float:
        """The seconds of one call of the prepared pair."""
        dist.barrier()
        return seconds_per_call(self._call, calls)

    def release(self) -> None:
        """Clean up after the prepared pair, once all ranks have finished with it."""
        dist.barrier()
        self._call = dist.barrier
        self._stack.close()
        gc.collect()
