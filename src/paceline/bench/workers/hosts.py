"""One rank in `paceline bench hosts`."""

import contextlib
import os
import resource
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline.bench.harness.process_group import join
from paceline.bench.harness.worker import seconds_per_call
from paceline.bench.models.workloads import SYNTHETIC, plain_step
from paceline.cluster import netns
from paceline.kernels.fast.allocator import tuned_allocator


class HostsWorker:
    """Runs both the `"paceline"` and the `"gloo"` backend, since an idle process group uses no CPU.

    It is pinned to its own cores only while Paceline runs. `namespaces` has each rank's network namespace.
    """

    def __init__(self, namespaces: Sequence[str]) -> None:
        netns.enter(namespaces[int(os.environ["RANK"])])
        all_cpus = os.sched_getaffinity(0)
        join("paceline", pinned=True)
        self._cpus = {"gloo": all_cpus, "paceline": os.sched_getaffinity(0)}
        os.sched_setaffinity(0, all_cpus)
        self._gloo = dist.new_group(backend="gloo")
        self._calls: dict[str, Callable[[], object]] = {}
        self._training = contextlib.ExitStack()

    def prepare(self, job: int | str) -> None:
        """Prepare an all-reduce of so many floats, or a training step of the model of that name."""
        if isinstance(job, str):
            self._prepare_step(job)
            return
        self._calls = {
            "gloo": partial(dist.all_reduce, torch.zeros(job), group=self._gloo),
            "paceline": partial(dist.all_reduce, torch.zeros(job), group=None),
        }

    def time(self, backend: str, calls: int) -> dict[str, float]:
        """The `seconds` of one call, and this process's `cpu_seconds` and context `switches` in it."""
        os.sched_setaffinity(0, self._cpus[backend])
        dist.barrier()
        before = resource.getrusage(resource.RUSAGE_SELF)
        seconds = seconds_per_call(self._calls[backend], calls)
        after = resource.getrusage(resource.RUSAGE_SELF)
        cpu_seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        switches = after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw
        return {"seconds": seconds, "cpu_seconds": cpu_seconds / calls, "switches": switches / calls}

    def _prepare_step(self, model: str) -> None:
        """Both use PyTorch's own kernels, so that only what happens after the backward pass differs."""
        self._training.close()
        self._training.enter_context(tuned_allocator())
        theirs = SYNTHETIC[model]()
        ours = SYNTHETIC[model]()
        batch = ours.batch(torch.Generator().manual_seed(dist.get_rank()))
        ddp = DistributedDataParallel(theirs.model, process_group=self._gloo, gradient_as_bucket_view=True)
        optimizers = theirs.optimizers(fused=True)
        os.sched_setaffinity(0, self._cpus["paceline"])
        executor = paceline.ParallelExecutor(
            ours.model, ours.optimizers(fused=True), kernels=False, batch_norm="local"
        )
        self._training.enter_context(executor)
        self._calls = {
            "gloo": lambda: plain_step(optimizers, theirs.loss(ddp, batch)),
            "paceline": lambda: executor.step(ours.loss(ours.model, batch)),
        }
