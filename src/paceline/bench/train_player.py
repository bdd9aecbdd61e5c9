"""One rank of a contender in `paceline bench train`."""

import contextlib
import os
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline.bench.joining import join
from paceline.bench.models import MODELS, step_plainly
from paceline.bench.player import seconds_each
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.launcher.servers import Servers

_WARM_UP_STEPS = 10


class Way(NamedTuple):
    """How a contender trains: with our "executor", with "ddp" on a backend, or as "one" process."""

    kind: str
    backend: str = "paceline"
    kernels: bool = False
    compiled: bool = False
    batch_norm: str = "local"
    servers: int | None = None  # Of the "parameter_server" strategy. With 0 the workers hold the shares.
    synchronous: bool = True


class Player:
    def __init__(self, way: Way, name: str, workers: int) -> None:
        join(way.backend, pinned=way.kind == "executor")
        torch.manual_seed(0)
        self._workload = MODELS[name]()
        self._shares, self._generator = (
            workers if way.kind == "one" else 1,
            torch.Generator().manual_seed(dist.get_rank()),
        )
        self._settings = contextlib.ExitStack()
        self._settings.enter_context(tuned_allocator())
        self._model: Any = self._workload.model
        self._optimizers = self._workload.optimizers(fused=True)
        self._finish: Any = partial(step_plainly, self._optimizers)
        if way.kind == "executor":
            if way.servers:
                os.environ[SERVERS_VARIABLE] = paceline.once(self._start_servers, way.servers)
            executor = paceline.ParallelExecutor(
                self._model,
                self._optimizers,
                strategy="auto" if way.servers is None else "parameter_server",
                kernels=way.kernels,
                batch_norm=way.batch_norm,
                synchronous=way.synchronous,
            )
            self._finish = executor.step
        elif way.kernels:
            self._settings.enter_context(paceline.fast_kernels())
        if way.kind == "ddp":
            self._model = DistributedDataParallel(self._model, gradient_as_bucket_view=True)
        if way.compiled:
            self._model = torch.compile(self._model)
        for _ in range(_WARM_UP_STEPS):
            self.time(1)

    def has_batch_norm(self) -> bool:
        return any(isinstance(module, torch.nn.BatchNorm2d) for module in self._workload.model.modules())

    def time(self, steps: int) -> float:
        """Seconds a step, on new batches that are made beforehand."""
        batches = [self._workload.batch(self._shares, self._generator) for _ in range(steps)]
        dist.barrier()
        return seconds_each(lambda: self._finish(self._workload.loss(self._model, batches.pop())), steps)

    def _start_servers(self, count: int) -> str:
        """They end with this process, and may use any of the job's cores."""
        own, self._servers = os.sched_getaffinity(0), Servers()
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        for _ in range(count):
            self._servers.start()
        os.sched_setaffinity(0, own)
        self._servers.wait_until_ready()
        return str(self._servers.environment()[SERVERS_VARIABLE])
