"""One rank of a contender in `paceline bench train`."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import paceline
from paceline.bench.harness.process_group import join
from paceline.bench.models import TextWorkload, load, step_plainly
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.launcher.servers import Servers

MAX_WARM_UP_STEPS = 10  # Timed steps are numbered from here.


class Way(NamedTuple):
    """How a contender trains: with our "executor", with "ddp" on a backend, or as "one" process."""

    kind: str
    backend: str = "paceline"
    kernels: bool = False
    batch_norm: str = "local"
    servers: int | None = None  # Of the "parameter_server" strategy. With 0 the workers hold the shares.
    synchronous: bool = True
    channels_last: bool = False  # The layout of a convolutional network's weights and images.


class Mode(NamedTuple):
    """What can change from turn to turn in the same processes, on the same model and optimizer."""

    compiled: bool = False
    grouped: bool = False  # The batches come from a length-grouped sampler.
    in_order: bool = False  # The executor's shares are not chosen by length.


class Player:
    def __init__(self, way: Way, name: str, workers: int) -> None:
        join(way.backend, pinned=way.kind == "executor")
        torch.manual_seed(0)
        self._workload = load(name)
        self._channels_last = way.channels_last
        if way.channels_last:
            self._workload.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._workers = workers
        self._ranks = range(workers) if way.kind == "one" else [dist.get_rank()]
        self._settings = contextlib.ExitStack()
        self._settings.enter_context(tuned_allocator())
        self._model: Any = self._workload.model
        self._compiled: Any = None
        self._executor: Any = None
        optimizers = self._workload.optimizers(fused=True)
        self._finish: Any = partial(step_plainly, optimizers)
        if way.kind == "executor":
            if way.servers:
                os.environ[SERVERS_VARIABLE] = paceline.once(self._start_servers, way.servers)
            self._executor = paceline.ParallelExecutor(
                self._model,
                optimizers,
                strategy="auto" if way.servers is None else "parameter_server",
                kernels=way.kernels,
                batch_norm=way.batch_norm,
                synchronous=way.synchronous,
            )
            self._finish = self._executor.step
        elif way.kernels:
            self._settings.enter_context(paceline.fast_kernels())
        if way.kind == "ddp":
            self._model = DistributedDataParallel(self._model, gradient_as_bucket_view=True)

    def has_layer(self, name: str) -> bool:
        return any(isinstance(module, getattr(torch.nn, name)) for module in self._workload.model.modules())

    def freeze_objects(self) -> None:
        """Keep the garbage collector off what imports and the compiler made, which would slow other modes."""
        gc.freeze()

    def time(self, mode: Mode, steps: range) -> float:
        """Seconds a step on these steps' batches, or infinity if `torch.compile` compiled meanwhile."""
        if mode.compiled and self._compiled is None:
            self._compile()
        model = self._compiled if mode.compiled else self._model
        batches = self._batches(mode, steps)
        graphs = _compiled_graphs()
        dist.barrier()
        start = time.perf_counter()
        for batch in batches:
            self._finish(self._workload.loss(model, batch))
        seconds = (time.perf_counter() - start) / len(steps)
        return seconds if _compiled_graphs() == graphs else math.inf

    def _compile(self) -> None:
        # Inductor's cache does not tell vector widths apart, and code from another one corrupts the heap.
        torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
        if isinstance(self._workload, TextWorkload):
            # Inductor fails on graphs of dynamic length that were split at DDP's buckets.
            torch._dynamo.config.optimize_ddp = False
        self._compiled = torch.compile(self._model)

    def _batches(self, mode: Mode, steps: range) -> Iterable[Any]:
        """This process's part of each joint batch. Random ones are made now; text is padded later."""
        workload = self._workload
        if not isinstance(workload, TextWorkload):
            batches = [workload.shares(step, self._ranks, self._workers) for step in steps]
            return list(map(_with_channels_last, batches)) if self._channels_last else batches
        choose = workload.grouped_batch if mode.grouped else workload.joint_batch
        if steps.start < MAX_WARM_UP_STEPS:
            choose = workload.warm_up_batch
        ranks = range(self._workers) if self._executor else self._ranks
        part = slice(ranks[0] * workload.size, (ranks[-1] + 1) * workload.size)
        samples: Any = [sample for step in steps for sample in choose(step, self._workers)[part]]
        loader = DataLoader(samples, len(ranks) * workload.size, collate_fn=workload.collate)
        if self._executor:
            return self._executor.batches(loader, cost=False if mode.in_order else None)
        return map(_with_dynamic_length, loader) if mode.compiled else loader

    def _start_servers(self, count: int) -> str:
        """They end with this process, and may use any of the job's cores."""
        own, self._servers = os.sched_getaffinity(0), Servers()
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        for _ in range(count):
            self._servers.start()
        os.sched_setaffinity(0, own)
        self._servers.wait_until_ready()
        return str(self._servers.environment()[SERVERS_VARIABLE])


def _compiled_graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def _with_channels_last(batch: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    images, *rest = batch
    return images.contiguous(memory_format=torch.channels_last), *rest


def _with_dynamic_length(batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The batch, marked so that `torch.compile` does not first compile for its length alone."""
    for tensor in batch.values():
        if tensor.dim() > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    return batch
