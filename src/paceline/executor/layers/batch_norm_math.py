"""Batch norm's statistics and gradients over the joint batch, with one exchange in each direction."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline import gpu, job
from paceline._torch.training.batch_norm import index_of_layer, is_batch_norm
from paceline.collectives.group import Group
from paceline.errors import MismatchError
from paceline.executor.data.tracked_tensor import untracked
from paceline.executor.layers import scope
from paceline.kernels.fast.layers.batch_norm import input_gradient, moments, normalise
from paceline.util import callsite

OPEN = scope.OpenLayers(is_batch_norm)

_ROUNDING = 1e-5  # Of a standard deviation or a variance.

# The columns of what each rank tells. On a CPU its means and its variances follow.
_COUNT, _LAYER, _IS_SHARE, _MOMENTS = range(4)


class Participant(NamedTuple):
    """This rank's part in one batch norm."""

    group: Group
    layer: int  # Its index among the open executors' layers, or -1. Ranks compare it.
    values: int  # How many each channel has here. A filler has none.
    is_share: bool  # Whether the input has one row for each sample of this rank's share.


class JointMoments(NamedTuple):
    """Each channel's mean and biased variance over all ranks.

    Attributes:
        unbiased: The variance for the running statistics. If all ranks have the same input, as they have
            where each has the whole batch, it counts that input once.
        values: How many each channel has on all ranks together.
    """

    mean: Tensor
    variance: Tensor
    unbiased: Tensor
    values: int


class Saved(NamedTuple):
    """The tensors that the backward pass needs."""

    x: Tensor
    weight: Tensor | None
    mean: Tensor
    variance: Tensor


def participant(x: Tensor, weight: Tensor | None, running_mean: Tensor | None) -> Participant | None:
    """This rank's part in a batch norm of these tensors, or None if it is local."""
    if not OPEN.is_joint:
        return None
    layer = index_of_layer(OPEN.layers, weight, running_mean)
    share = scope.share_of(x, layer >= 0)
    if share is None:
        return None
    count = 0 if share.is_filler else x.numel() // x.shape[1]
    return Participant(job.group(), layer, count, is_share=len(x) == share.samples)


def statistics_dtype(x: Tensor, weight: Tensor | None, running_mean: Tensor | None) -> torch.dtype:
    """That of the layer's own tensors. CUDA's kernels keep the statistics of half-width floats in float32."""
    dtype = next(tensor.dtype for tensor in (weight, running_mean, x) if tensor is not None)
    return torch.promote_types(dtype, torch.float32) if gpu.holds(x) else dtype


def joint_moments(part: Participant, x: Tensor, dtype: torch.dtype) -> JointMoments:
    """Called by all ranks.

    On a GPU the moments travel separately, so that the host need not wait for the device.

    Raises:
        MismatchError: The ranks are at different layers.
        ValueError: The joint batch has one value for each channel.
    """
    group = part.group
    is_on_gpu = gpu.holds(x)
    own = np.zeros(_MOMENTS + (0 if is_on_gpu else 2 * x.shape[1]))
    own[:_MOMENTS] = part.values, part.layer, part.is_share
    if part.values and not is_on_gpu:
        own[_MOMENTS:] = torch.cat(moments(x, dtype)).double().numpy()
    by_rank = np.empty((group.size, len(own)))
    group.exchange("batch norm over the joint batch", torch.from_numpy(by_rank), torch.from_numpy(own))
    header = by_rank[:, :_MOMENTS].tolist()
    _require_one_layer(group, [int(row[_LAYER]) for row in header])
    counts = [int(row[_COUNT]) for row in header]
    total = sum(counts)
    if total < 2:
        raise ValueError(
            f"Batch norm needs more than 1 value per channel to train; the joint batch has {total}."
        )
    if is_on_gpu:
        fractions, means, variances = _gather_on_gpu(part, x, total, dtype)
    else:
        fractions = by_rank[:, _COUNT, None] / total
        means = by_rank[:, _MOMENTS : _MOMENTS + x.shape[1]]
        variances = by_rank[:, _MOMENTS + x.shape[1] :]
    mean = (fractions * means).sum(0)
    offsets = (means - mean) ** 2
    variance = (fractions * (variances + offsets)).sum(0)
    correction = total / (total - 1)
    if _may_be_whole([row for row in header if row[_COUNT]]):
        spread = (fractions * (abs(variances - variance) + offsets / _ROUNDING)).sum(0)
        is_whole = (spread <= _ROUNDING * variance).all()
        correction += is_whole * (max(counts) / (max(counts) - 1) - correction)
    unbiased = torch.as_tensor(variance * correction, dtype=dtype)
    mean = torch.as_tensor(mean, dtype=dtype)
    variance = torch.as_tensor(variance, dtype=dtype)
    return JointMoments(mean, variance, unbiased, total)


def normalised(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, joint: JointMoments, eps: float
) -> Tensor:
    """The layer's output."""
    if gpu.holds(x):
        weight = None if weight is None else weight.to(joint.mean.dtype)
        bias = None if bias is None else bias.to(joint.mean.dtype)
    return normalise(x, weight, bias, joint.mean, joint.variance, eps)


def update_running(running: Tensor, value: Tensor, momentum: float) -> None:
    """Move a running statistic towards the batch's."""
    running.lerp_(value.type_as(running), momentum)


def gradients(
    group: Group, saved: Saved, dy: Tensor, counts: tuple[int, int], eps: float, needs_dx: bool
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias, by fused kernels. If `needs_dx`, all ranks call it.

    Args:
        counts: How many values each channel has on this rank, and on all ranks together.
    """
    x, weight, mean, variance = saved
    own_count, joint_count = counts
    if len(x) == 1:  # Its strides may fit no memory format, and PyTorch's kernel then misreads it.
        x = x.contiguous()
        dy = dy.contiguous()
    inverse_std = (variance + eps).rsqrt()
    scale = inverse_std if weight is None else inverse_std * weight
    sums = mean.new_zeros(2, len(mean))  # The gradients of the weight and the bias.
    if own_count:
        _, sums[0], sums[1] = torch.ops.aten.native_batch_norm_backward(
            dy, x, scale, None, None, mean, inverse_std, True, eps, [False, True, True]
        )
    d_weight, d_bias = sums
    if not needs_dx:
        return None, d_weight, d_bias
    joint_means = sums / joint_count
    group.all_reduce(joint_means)
    if not own_count:  # A filler has not changed the statistics.
        return torch.zeros_like(x), d_weight, d_bias
    dx = input_gradient(dy, x, mean, joint_means[0] * inverse_std, joint_means[1], scale)
    return dx, d_weight, d_bias


def differentiable_gradients(
    group: Group, saved: Saved, dy: Tensor, counts: tuple[int, int], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same gradients in operations that autograd can follow, for a gradient penalty."""
    x, weight, _, _ = saved
    own_count, joint_count = counts
    reduced = [0, *range(2, x.dim())]
    is_real = bool(own_count)

    def joint_mean(values: Tensor) -> Tensor:
        return _AllReduce.apply(values.sum(reduced, keepdim=True) * is_real, group) / joint_count

    centred = x - joint_mean(x)
    inverse_std = (joint_mean(centred * centred) + eps).rsqrt()
    standard = centred * inverse_std
    scale = inverse_std if weight is None else inverse_std * weight.view_as(inverse_std)
    dx = (dy - joint_mean(dy) - standard * joint_mean(dy * standard)) * (scale * is_real)
    return dx, (dy * standard).sum(reduced), dy.sum(reduced)


def _require_one_layer(group: Group, layers: list[int]) -> None:
    if len(set(layers)) > 1:
        views = {name: f"layer {layer}" for name, layer in zip(group.global_ranks, layers, strict=True)}
        advice = (
            f"It was called at {callsite.caller()}. Every rank must run the same layers in the same order, "
            'or pass batch_norm="local".'
        )
        raise MismatchError.between("The batch norm that runs now", views, advice)


def _may_be_whole(real: list[list[float]]) -> bool:
    """Whether the ranks that have no filler may all have the same input. Equal shares are not taken so."""
    counts = {row[_COUNT] for row in real}
    return not all(row[_IS_SHARE] for row in real) and len(counts) == 1 and counts != {1}


def _gather_on_gpu(part: Participant, x: Tensor, total: int, dtype: torch.dtype) -> tuple[Any, ...]:
    """Every rank's fraction of all values, its means and its variances."""
    own = x.new_zeros(3, x.shape[1], dtype=dtype)
    if part.values:
        own[0].fill_(part.values / total)
        torch.stack(moments(x, dtype), out=own[1:])
    by_rank = own.new_empty(part.group.size, *own.shape)
    part.group.all_gather(by_rank, own)
    return by_rank.unbind(1)


class _AllReduce(torch.autograd.Function):
    """The sum of the ranks' tensors, which can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        """The sum, in a new tensor."""
        ctx.group = group
        total = untracked(tensor).clone(memory_format=torch.contiguous_format)
        group.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        """The sum of the ranks' gradients."""
        return _AllReduce.apply(gradient, ctx.group), None
