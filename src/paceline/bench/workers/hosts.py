"""One rank in `paceline bench hosts`. It plays for both contenders: an idle group uses no CPU."""

import contextlib
import os
import resource
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_each
from paceline.bench.models import MODELS, step_plainly
from paceline.cluster import netns
from paceline.kernels.fast.allocator import tuned_allocator


class Player:
    """Pairs hold Gloo's first and ours second."""

    def __init__(self, namespaces: Sequence[str]) -> None:
        netns.enter(namespaces[int(os.environ["RANK"])])
        unpinned = os.sched_getaffinity(0)
        join("paceline", pinned=True)
        self._cpus = unpinned, os.sched_getaffinity(0)
        os.sched_setaffinity(0, unpinned)
        self._gloo = dist.new_group(backend="gloo")
        self._calls: list[Callable[[], object]] = []
        self._training = contextlib.ExitStack()

    def prepare_all_reduce(self, count: int) -> None:
        self._calls = [
            partial(dist.all_reduce, torch.zeros(count), group=each) for each in (self._gloo, None)
        ]

    def prepare_step(self, name: str) -> None:
        """Both use PyTorch's own kernels, so that only what happens after the backward pass differs."""
        self._training.close()
        self._training.enter_context(tuned_allocator())
        theirs, ours = MODELS[name](), MODELS[name]()
        batch = ours.batch(torch.Generator().manual_seed(dist.get_rank()))
        model = DistributedDataParallel(theirs.model, process_group=self._gloo, gradient_as_bucket_view=True)
        optimizers = theirs.optimizers(fused=True)
        os.sched_setaffinity(0, self._cpus[True])
        executor: Any = paceline.ParallelExecutor(
            ours.model, ours.optimizers(fused=True), kernels=False, batch_norm="local"
        )
        self._training.enter_context(executor)
        self._calls = [
            lambda: step_plainly(optimizers, theirs.loss(model, batch)),
            lambda: executor.step(ours.loss(ours.model, batch)),
        ]

    def time(self, is_ours: bool, repeats: int) -> tuple[float, float, float]:
        """For a call: seconds, and this process's CPU seconds and context switches."""
        os.sched_setaffinity(0, self._cpus[is_ours])
        dist.barrier()
        before = resource.getrusage(resource.RUSAGE_SELF)
        seconds = seconds_each(self._calls[is_ours], repeats)
        after = resource.getrusage(resource.RUSAGE_SELF)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        switches = after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw
        return seconds, cpu / repeats, switches / repeats
