"""Batch normalisation over the joint batch, which is what `nn.SyncBatchNorm` does for DDP.

It replaces `torch.nn.functional.batch_norm`, so that the model stays as it is: it copies, pickles and saves
as before, and layers derived from PyTorch's are covered.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline import gpu, job
from paceline._torch.training.batch_norm import freeze_compiler_rules, index_of_layer, is_batch_norm
from paceline.collectives.group import Group
from paceline.errors import MismatchError
from paceline.executor.data import batch_context
from paceline.executor.data.loop import Use
from paceline.executor.data.tracked_tensor import tracked_like, untracked
from paceline.kernels.fast.layers.batch_norm import input_gradient, moments, normalise
from paceline.kernels.overrides import counted

logger = logging.getLogger(__name__)

_local_batch_norm = F.batch_norm
_layers: list[nn.Module] = []  # Of all open executors' models.


class _Call(NamedTuple):
    """The arguments of one batch norm that have no gradient."""

    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    layer: int  # Its index in `_layers`, or -1. Ranks compare it.
    is_filler: bool


class _Moments(NamedTuple):
    """Each channel's mean and biased variance over all ranks."""

    mean: Tensor
    variance: Tensor
    values: int  # How many each channel has.


@contextlib.contextmanager
def joint_statistics(model: nn.Module) -> Iterator[None]:
    """A block in which the model's layers normalise over the joint batch.

    So do any others that a batch of `batches` goes through, such as a teacher's.

    Raises:
        ValueError: If the model has a scripted batch norm, which does not call `F.batch_norm`.
    """
    for name, module in model.named_modules():
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        if is_scripted and "running_mean" in dict(module.named_buffers(recurse=False)):
            raise ValueError(
                f"{name or 'The model'} is scripted, so its batch norm cannot see the joint batch. Train the "
                'model before scripting it, or pass batch_norm="local".'
            )
    layers = list(filter(is_batch_norm, model.modules()))
    with _functional_replaced():
        _layers.extend(layers)
        try:
            yield
        finally:
            for layer in layers:
                _layers.remove(layer)


@counted
@contextlib.contextmanager
def _functional_replaced() -> Iterator[None]:
    freeze_compiler_rules()
    logger.debug("Replacing torch.nn.functional.batch_norm, to normalise over the joint batch.")
    F.batch_norm = _batch_norm
    try:
        yield
    finally:
        F.batch_norm = _local_batch_norm


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return _local_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return _batch_norm_in_training(input, running_mean, running_var, weight, bias, momentum, eps)


_batch_norm.__prepare_scriptable__ = lambda: _local_batch_norm  # type: ignore[attr-defined]


@torch.compiler.disable
def _batch_norm_in_training(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    layer = index_of_layer(_layers, weight, running_mean)
    if (layer < 0 and not batch_context.is_in_batch(x)) or job.is_alone():
        return _local_batch_norm(x, running_mean, running_var, weight, bias, True, momentum, eps)
    is_filler = batch_context.context_of(x, Use.FORWARD).is_filler
    call = _Call(running_mean, running_var, momentum, eps, layer, is_filler)
    return tracked_like(_JointBatchNorm.apply(untracked(x), weight, bias, call), x, is_result=True)


class _JointBatchNorm(torch.autograd.Function):
    """Batch norm in training mode, with one exchange between the ranks in each direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: _Call) -> Tensor:
        """Normalise `x`, and update the running statistics."""
        group = job.group()
        own_count = 0 if call.is_filler else x.numel() // x.shape[1]
        dtype = next(tensor.dtype for tensor in (weight, call.running_mean, x) if tensor is not None)
        # CUDA's kernels keep the statistics of half-width floats in float32.
        wide_dtype = torch.promote_types(dtype, torch.float32) if gpu.holds(x) else dtype
        mean, variance, joint_count = _joint_moments(group, x, own_count, call.layer, wide_dtype)
        if call.running_mean is not None and call.running_var is not None:
            unbiased = variance * (joint_count / (joint_count - 1))
            call.running_mean.data.lerp_(mean.type_as(call.running_mean), call.momentum)
            call.running_var.data.lerp_(unbiased.type_as(call.running_var), call.momentum)
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.group = group
        ctx.own_count = own_count
        ctx.joint_count = joint_count
        ctx.eps = call.eps
        if ctx.needs_input_grad[0]:
            batch_context.note_cross_rank_grad()
        if wide_dtype is not dtype:
            weight = None if weight is None else weight.to(wide_dtype)
            bias = None if bias is None else bias.to(wide_dtype)
        return normalise(x, weight, bias, mean, variance, call.eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of `x`, the weight and the bias."""
        compute = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        gradients = zip(compute(ctx, untracked(dy)), ctx.needs_input_grad, strict=False)
        return *(gradient if is_needed else None for gradient, is_needed in gradients), None


def _joint_moments(group: Group, x: Tensor, own_count: int, layer: int, dtype: torch.dtype) -> _Moments:
    """Called by all ranks. Each sends two rows: its count and its means, and its layer and its variances.

    On a GPU only the first column travels this way, so that the host need not wait for the device.
    """
    is_on_gpu = gpu.holds(x)
    width = 1 if is_on_gpu else 1 + x.shape[1]
    own = np.zeros((2, width))
    own[:, 0] = own_count, layer
    if own_count and not is_on_gpu:
        own[:, 1:] = [moment.double().numpy() for moment in moments(x, dtype)]
    by_rank = np.empty((group.size, 2, width))
    group.exchange("batch norm over the joint batch", torch.from_numpy(by_rank), torch.from_numpy(own))
    counts = by_rank[:, 0, :1]
    layers = by_rank[:, 1, 0]
    if (layers != layer).any():
        views = {name: f"layer {theirs:.0f}" for name, theirs in zip(group.global_ranks, layers, strict=True)}
        advice = 'Every rank must run the same layers in the same order, or pass batch_norm="local".'
        raise MismatchError.between("The batch norm that runs now", views, advice)
    total = int(counts.sum())
    if total < 2:
        raise ValueError(
            f"Batch norm needs more than 1 value per channel to train; the joint batch has {total}."
        )
    if is_on_gpu:
        return _joint_moments_on_gpu(group, x, counts[:, 0].tolist(), dtype)
    means = by_rank[:, 0, 1:]
    variances = by_rank[:, 1, 1:]
    mean = (counts * means).sum(0) / total
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / total
    return _Moments(torch.from_numpy(mean).to(dtype), torch.from_numpy(variance).to(dtype), total)


def _joint_moments_on_gpu(group: Group, x: Tensor, counts: Sequence[float], dtype: torch.dtype) -> _Moments:
    """Each rank sends three rows from its GPU: its fraction of all `counts`, its means and its variances."""
    own = x.new_zeros(3, x.shape[1], dtype=dtype)
    if counts[group.rank]:
        own[0].fill_(counts[group.rank] / sum(counts))
        torch.stack(moments(x, dtype), out=own[1:])
    by_rank = own.new_empty(group.size, *own.shape)
    group.all_gather(by_rank, own)
    fractions, means, variances = by_rank.unbind(1)
    mean = (fractions * means).sum(0)
    variance = (fractions * (variances + (means - mean).square())).sum(0)
    return _Moments(mean, variance, int(sum(counts)))


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of `x`, the weight and the bias, by fused kernels."""
    x, weight, mean, variance = ctx.saved_tensors
    inverse_std = (variance + ctx.eps).rsqrt()
    scale = inverse_std if weight is None else inverse_std * weight
    sums = mean.new_zeros(2, len(mean))  # The gradients of the weight and the bias.
    if ctx.own_count:
        _, sums[0], sums[1] = torch.ops.aten.native_batch_norm_backward(
            dy, x, scale, None, None, mean, inverse_std, True, ctx.eps, [False, True, True]
        )
    d_weight, d_bias = sums
    if not ctx.needs_input_grad[0]:
        return None, d_weight, d_bias
    joint_means = sums / ctx.joint_count
    ctx.group.all_reduce(joint_means)
    if not ctx.own_count:  # A filler has not changed the statistics.
        return torch.zeros_like(x), d_weight, d_bias
    dx = input_gradient(dy, x, mean, joint_means[0] * inverse_std, joint_means[1], scale)
    return dx, d_weight, d_bias


def _differentiable_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same gradients in operations that autograd can follow, for a gradient penalty."""
    x, weight, _, _ = ctx.saved_tensors
    reduced = [0, *range(2, x.dim())]
    is_real = bool(ctx.own_count)

    def joint_mean(values: Tensor) -> Tensor:
        return _AllReduce.apply(values.sum(reduced, keepdim=True) * is_real, ctx.group) / ctx.joint_count

    centred = x - joint_mean(x)
    inverse_std = (joint_mean(centred * centred) + ctx.eps).rsqrt()
    normalised = centred * inverse_std
    scale = inverse_std if weight is None else inverse_std * weight.view_as(inverse_std)
    dx = (dy - joint_mean(dy) - normalised * joint_mean(dy * normalised)) * (scale * is_real)
    return dx, (dy * normalised).sum(reduced), dy.sum(reduced)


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
