"""The private parts of `torch.distributed` that a process group written in Python needs.

`ProcessGroupPaceline` also overrides two private methods, which stand together at the end of its collectives.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline._torch.probe import PrivateApi

# Gloo's public constructor takes no address, and would listen on whatever the host's name resolves to.
GLOO_BACKEND = PrivateApi(
    "The paceline backend",
    "torch.distributed:ProcessGroupGloo._Options._timeout",
    "torch.distributed:ProcessGroupGloo._Options._devices",
    "torch.distributed:ProcessGroup._register_backend",
    "torch.distributed:ProcessGroup._set_default_backend",
)
FLAT_COLLECTIVES = PrivateApi(
    "An all-gather or a reduce-scatter on GPUs",
    "torch._C._distributed_c10d:AllgatherOptions",
    "torch._C._distributed_c10d:Backend._allgather_base",
    "torch._C._distributed_c10d:Backend._reduce_scatter_base",
)
BACKEND_TIMEOUT = PrivateApi(
    "Giving NCCL the group's timeout", "torch._C._distributed_c10d:Backend.Options._timeout"
)
SOURCE_RANK = PrivateApi(
    "Reading a message's sender without a warning", "torch.distributed:Work._source_rank"
)


class PythonWork(dist.Work):
    """The base of a `Work` that is written in Python. A subclass overrides the public `source_rank`."""

    def _source_rank(self) -> int:
        """The name by which `dist.recv` asks for a message's sender."""
        return self.source_rank()


def gloo_options(devices: Sequence[Any], timeout: timedelta) -> Any:
    """The options for a `ProcessGroupGloo` that uses these results of its `create_device`."""
    GLOO_BACKEND.require()
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = timeout
    options._devices = list(devices)
    return options


def set_backend_timeout(options: Any, timeout: timedelta) -> None:
    """Set the timeout in a backend's options, such as NCCL's. Where that is impossible, its default stays."""
    if BACKEND_TIMEOUT.is_available:
        options._timeout = timeout


def register_gloo(group: dist.ProcessGroup, backend: Any, device_types: Sequence[str]) -> None:
    """Make a Gloo backend the group's default one, and its backend for each type of device."""
    GLOO_BACKEND.require()
    kind = dist.ProcessGroup.BackendType.GLOO
    for device_type in device_types:
        group._register_backend(torch.device(device_type), kind, backend)
    group._set_default_backend(kind)


def is_gloo_timeout(error: RuntimeError) -> bool:
    """Whether a wait in Gloo failed by reaching its timeout. Only the error's text tells."""
    return "Timed out" in str(error)


def source_rank(work: dist.Work) -> int:
    """The sender of the message that a completed receive got. The public method is deprecated."""
    return work._source_rank() if SOURCE_RANK.is_available else work.source_rank()


def all_gather_options() -> Any:
    """Default options for an all-gather: the one such class that `torch.distributed` does not export."""
    FLAT_COLLECTIVES.require()
    return torch._C._distributed_c10d.AllgatherOptions()


def flat_all_gather(backend: Any) -> Callable[..., Any]:
    """A backend's all-gather into one tensor. It takes the output, the input and options."""
    FLAT_COLLECTIVES.require()
    return backend._allgather_base


def flat_reduce_scatter(backend: Any) -> Callable[..., Any]:
    """A backend's reduce-scatter out of one tensor. It takes the output, the input and options."""
    FLAT_COLLECTIVES.require()
    return backend._reduce_scatter_base


def premul_sum_factor(op: Any) -> float:
    """The factor of a premultiplied sum, from the `ReduceOp`'s pickled state."""
    _, factor = op.__getstate__()
    return float(factor)


def resolve_async(tensor: Tensor) -> Tensor:
    """Wait for the pending result of a functional collective, and unwrap it. Other tensors pass through."""
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
