"""Instance norm whose running statistics are the joint batch's. Its output needs no other rank."""

import contextlib
import logging
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline import job
from paceline.executor import watch
from paceline.executor.data.tracked_tensor import tracked_like
from paceline.executor.gather import hidden_input
from paceline.executor.layers import scope
from paceline.executor.layers.batch_norm_math import update_running
from paceline.kernels.overrides import counted

logger = logging.getLogger(__name__)

_local_instance_norm = F.instance_norm
_open = scope.OpenLayers(
    lambda module: isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
)


@contextlib.contextmanager
def joint_statistics(model: nn.Module) -> Iterator[None]:
    """A block in which the running statistics are means over the samples of all ranks."""
    with functional_replaced(), _open.including(model):
        yield


@counted
@contextlib.contextmanager
def functional_replaced() -> Iterator[None]:
    """A block in which instance norm is ours. It is local, outside `joint_statistics`."""
    logger.debug("Replacing torch.nn.functional.instance_norm, for the joint batch's running statistics.")
    with scope.replaced(F, "instance_norm", _instance_norm):
        yield


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    is_ours = use_input_stats and (_open.is_joint or watch.active())
    if running_mean is None or running_var is None or not is_ours or torch.compiler.is_exporting():
        arguments = running_mean, running_var, weight, bias, use_input_stats, momentum, eps
        return _local_instance_norm(input, *arguments)
    return _with_running_statistics(input, running_mean, running_var, weight, bias, momentum, eps)


_instance_norm.__prepare_scriptable__ = lambda: _local_instance_norm  # type: ignore[attr-defined]


@torch.compiler.disable
def _with_running_statistics(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    is_in_model = any(layer.running_mean is running_mean for layer in _open.layers)
    share = scope.share_of(x, is_in_model) if _open.is_joint else None
    uses_cudnn = torch.backends.cudnn.enabled
    if share is None:
        return scope.run_locally(
            torch.instance_norm, x, weight, bias, running_mean, running_var, True, momentum, eps, uses_cudnn
        )
    with scope.hidden():
        mean = torch.zeros_like(running_mean)  # With a momentum of 1, these become the share's.
        variance = torch.zeros_like(running_var)
        y = torch.instance_norm(hidden_input(x), weight, bias, mean, variance, True, 1.0, eps, uses_cudnn)
        sums = mean.new_zeros(3, len(mean), dtype=torch.float64)
        if not share.is_filler:
            sums += torch.stack([mean, variance, torch.ones_like(mean)]).double() * len(x)
        job.group().all_reduce(sums)
        update_running(running_mean.data, sums[0] / sums[2], momentum)
        update_running(running_var.data, sums[1] / sums[2], momentum)
    watch.declare_like(y, x)
    return tracked_like(y, x, is_result=True)
