"""One rank of a candidate in `paceline bench train`."""

import contextlib
import gc
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import paceline
from paceline._torch import compilation
from paceline.bench.harness.process_group import join
from paceline.bench.models.catalog import load
from paceline.bench.models.pretrained import TextWorkload
from paceline.bench.models.workloads import Batch, plain_step
from paceline.bench.workers.train_config import MAX_WARM_UP_STEPS, StepMode, TrainSetup
from paceline.cluster.identity import SERVERS_VARIABLE
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.launcher.servers import Servers


class TrainWorker:
    """Trains the model of a given name. The joint batch is that of `workers` ranks, even in one process."""

    def __init__(self, setup: TrainSetup, model: str, workers: int) -> None:
        join(setup.backend, pinned=setup.kind == "executor")
        torch.manual_seed(0)
        self._workload = load(model)
        self._channels_last = setup.channels_last
        if setup.channels_last:
            self._workload.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._workers = workers
        # The ranks whose shares this process trains on.
        self._ranks: Sequence[int] = range(workers) if setup.kind == "single" else [dist.get_rank()]
        self._settings = contextlib.ExitStack()  # They stay on until the process ends.
        self._settings.enter_context(tuned_allocator())
        self._model = self._workload.model
        self._compiled_model: Callable[..., Any] | None = None
        self._executor: paceline.ParallelExecutor | None = None
        optimizers = self._workload.optimizers(fused=True)
        self._step: Callable[[Tensor], object] = partial(plain_step, optimizers)
        if setup.kind == "executor":
            if setup.servers:
                os.environ[SERVERS_VARIABLE] = paceline.once(self._start_servers, setup.servers)
            self._executor = paceline.ParallelExecutor(
                self._model,
                optimizers,
                strategy="auto" if setup.servers is None else "parameter_server",
                kernels=setup.kernels,
                batch_norm=setup.batch_norm,
                synchronous=setup.synchronous,
            )
            self._step = self._executor.step
        elif setup.kernels:
            self._settings.enter_context(paceline.fast_kernels())
        if setup.kind == "ddp":
            self._model = DistributedDataParallel(self._model, gradient_as_bucket_view=True)

    def has_layer(self, name: str) -> bool:
        """Whether the model has a module of this class of `torch.nn`."""
        return any(isinstance(module, getattr(torch.nn, name)) for module in self._workload.model.modules())

    def freeze_objects(self) -> None:
        """Keep the garbage collector off what imports and the compiler made, which would slow other modes."""
        gc.freeze()

    def time(self, mode: StepMode, steps: range) -> float:
        """The seconds of one step on these steps' batches; infinity if `torch.compile` compiled meanwhile."""
        if not mode.compiled:
            return self._time(self._model, mode, steps)
        if self._compiled_model is None:
            self._compiled_model = self._compile()
        graphs = compilation.compiled_graphs()
        seconds = self._time(self._compiled_model, mode, steps)
        return seconds if compilation.compiled_graphs() == graphs else math.inf

    def _time(self, model: Callable[..., Any], mode: StepMode, steps: range) -> float:
        batches = self._batches(mode, steps)
        dist.barrier()
        start = time.perf_counter()
        for batch in batches:
            self._step(self._workload.loss(model, batch))
        return (time.perf_counter() - start) / len(steps)

    def _compile(self) -> Callable[..., Any]:
        # Inductor's cache does not tell vector widths apart, and code from another one corrupts the heap.
        torch.compiler.config.cache_key_tag = torch.backends.cpu.get_cpu_capability()
        if isinstance(self._workload, TextWorkload):
            # Inductor fails on graphs of dynamic length that were split at DDP's buckets.
            compilation.keep_ddp_graphs_whole()
        return torch.compile(self._model)

    def _batches(self, mode: StepMode, steps: range) -> Iterable[Any]:
        """This process's part of each joint batch. Random ones are made now, before the timing starts."""
        if isinstance(self._workload, TextWorkload):
            return self._text_batches(self._workload, mode, steps)
        batches = [self._workload.shares(step, self._ranks, self._workers) for step in steps]
        return list(map(_with_channels_last, batches)) if self._channels_last else batches

    def _text_batches(self, workload: TextWorkload, mode: StepMode, steps: range) -> Iterable[Any]:
        """Batches that are padded as they are read, so that padding is timed."""
        if steps.start < MAX_WARM_UP_STEPS:
            joint_batch = workload.warm_up_batch
        elif mode.grouped:
            joint_batch = workload.grouped_batch
        else:
            joint_batch = workload.joint_batch
        ranks = range(self._workers) if self._executor else self._ranks  # The executor splits it itself.
        part = slice(min(ranks) * workload.size, (max(ranks) + 1) * workload.size)
        samples: Any = [sample for step in steps for sample in joint_batch(step, self._workers)[part]]
        loader = DataLoader(samples, len(ranks) * workload.size, collate_fn=workload.collate)
        if self._executor:
            return self._executor.batches(loader, cost=False if mode.in_order else None)
        return map(_with_dynamic_length, loader) if mode.compiled else loader

    def _start_servers(self, count: int) -> str:
        """Start servers and return their addresses. They may use all cores, and end with this process."""
        own_cpus = os.sched_getaffinity(0)
        self._servers = Servers()
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
        for _ in range(count):
            self._servers.start()
        os.sched_setaffinity(0, own_cpus)
        self._servers.wait_until_ready()
        return str(self._servers.environment()[SERVERS_VARIABLE])


def _with_channels_last(batch: Batch) -> Batch:
    images, *rest = batch
    return images.contiguous(memory_format=torch.channels_last), *rest


def _with_dynamic_length(batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The batch, marked so that `torch.compile` does not first compile for its length alone."""
    for tensor in batch.values():
        if tensor.dim() > 1:
            compilation.mark_dynamic(tensor, 1)
    return batch
