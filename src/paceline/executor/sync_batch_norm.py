"""Batch normalisation over the joint batch.

It stands in for `torch.nn.functional.batch_norm`, so that the model stays as it is: it copies, pickles and
saves as before, and layers derived from PyTorch's are covered.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo import trace_rules

from paceline import gpu, job
from paceline.collectives.group import Group
from paceline.errors import MismatchError
from paceline.executor.data import batch_context
from paceline.executor.gather import joint_sum
from paceline.executor.gpu_moments import join_on_gpus
from paceline.kernels.fast.layers.batch_norm import input_gradient, moments, normalise
from paceline.kernels.overrides import counted

_local = F.batch_norm
_layers: list[nn.Module] = []


@contextlib.contextmanager
def joint_statistics(model: nn.Module) -> Iterator[None]:
    """Cover the model's layers; and in a loop over `batches` any others too, such as a teacher's."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and "running_mean" in dict(
            module.named_buffers(recurse=False)
        ):
            raise ValueError(
                f"{name or 'The model'} is scripted, so its batch norm cannot see the joint batch. Train the "
                'model before scripting it, or pass batch_norm="local".'
            )
    layers = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    with _standing_in():
        _layers.extend(layers)
        try:
            yield
        finally:
            for layer in layers:
                _layers.remove(layer)


@counted
@contextlib.contextmanager
def _standing_in() -> Iterator[None]:
    trace_rules.get_torch_obj_rule_map()  # Built later, it would take ours for PyTorch's own.
    F.batch_norm = _batch_norm
    try:
        yield
    finally:
        F.batch_norm = _local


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
        return _local(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return _in_training(input, running_mean, running_var, weight, bias, momentum, eps)


_batch_norm.__prepare_scriptable__ = lambda: _local  # type: ignore[attr-defined]


@torch.compiler.disable
def _in_training(
    x: Tensor,
    means: Tensor | None,
    variances: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *rest: float,
) -> Tensor:
    owners = (
        layer._parameters.get("weight") is weight and (means is None or layer.running_mean is means)
        for layer in _layers
    )
    number = next((number for number, is_owner in enumerate(owners) if is_owner), -1)
    if (number >= 0 or batch_context.is_open()) and not job.is_alone():
        return _JointBatchNorm.apply(x, weight, bias, means, variances, number, *rest)
    return _local(x, means, variances, weight, bias, True, *rest)


def _joint_moments(
    group: Group, x: Tensor, count: int, number: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor, int]:
    """Each channel's mean and biased variance over all ranks, and the number of values behind them."""
    width = 1 if gpu.holds(x) else 1 + x.shape[1]
    own, ranks = np.zeros((2, width)), np.empty((group.size, 2, width))
    own[:, 0] = count, number
    if count and width > 1:
        own[:, 1:] = [moment.double().numpy() for moment in moments(x, dtype)]
    group.exchange("batch norm over the joint batch", torch.from_numpy(ranks), torch.from_numpy(own))
    counts, numbers, means, variances = ranks[:, 0, :1], ranks[:, 1, 0], ranks[:, 0, 1:], ranks[:, 1, 1:]
    if (numbers != number).any():
        views = {name: f"layer {theirs:.0f}" for name, theirs in zip(group.names, numbers, strict=True)}
        advice = 'Every rank must run the same layers in the same order, or pass batch_norm="local".'
        raise MismatchError.between("The batch norm that runs now", views, advice)
    if (total := int(counts.sum())) < 2:
        raise ValueError(
            f"Batch norm needs more than 1 value per channel to train; the joint batch has {total}."
        )
    if width == 1:
        return *join_on_gpus(group, x, counts[:, 0].tolist(), dtype), total
    mean = (counts * means).sum(0) / total
    variance = (counts * (variances + (means - mean) ** 2)).sum(0) / total
    return torch.from_numpy(mean).to(dtype), torch.from_numpy(variance).to(dtype), total


class _JointBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        running_mean, running_var, number, momentum, eps = rest
        group, count = job.group(), 0 if batch_context.is_filler() else x.numel() // x.shape[1]
        dtype = next(given.dtype for given in (weight, running_mean, x) if given is not None)
        # CUDA's kernels keep the statistics of half-width floats in float32.
        wide = torch.promote_types(dtype, torch.float32) if gpu.holds(x) else dtype
        mean, variance, total = _joint_moments(group, x, count, number, wide)
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.type_as(running_mean), momentum)
            running_var.data.lerp_((variance * (total / (total - 1))).type_as(running_var), momentum)
        context.save_for_backward(x, weight, mean, variance)
        context.group, context.count, context.total, context.eps = group, count, total, eps
        batch_context.entangled |= context.needs_input_grad[0]
        if wide is not dtype:
            weight, bias = (given if given is None else given.to(wide) for given in (weight, bias))
        return normalise(x, weight, bias, mean, variance, eps)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (_differentiably if torch.is_grad_enabled() else _quickly)(context, dy)
        wanted = zip(gradients, context.needs_input_grad, strict=False)
        return *(gradient if is_wanted else None for gradient, is_wanted in wanted), *[None] * 5


def _quickly(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, mean, variance = context.saved_tensors
    inverse = (variance + context.eps).rsqrt()
    scale = inverse if weight is None else inverse * weight
    sums = mean.new_zeros(2, len(mean))
    if context.count:
        _, sums[0], sums[1] = torch.ops.aten.native_batch_norm_backward(
            dy, x, scale, None, None, mean, inverse, True, context.eps, [False, True, True]
        )
    if not context.needs_input_grad[0]:
        return None, *sums
    joint = sums / context.total
    context.group.all_reduce(joint)
    return input_gradient(dy, x, mean, joint[0] * inverse, joint[1], scale), *sums


def _differentiably(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
    """The same gradients in operations that autograd can follow, for a gradient penalty."""
    x, weight = context.saved_tensors[:2]
    others = [0, *range(2, x.dim())]

    def mean(values: Tensor) -> Tensor:
        return (
            joint_sum(values.sum(others, keepdim=True) * bool(context.count), context.group) / context.total
        )

    centred = x - mean(x)
    inverse = (mean(centred * centred) + context.eps).rsqrt()
    unit, scale = centred * inverse, inverse if weight is None else inverse * weight.view_as(inverse)
    return (dy - mean(dy) - unit * mean(dy * unit)) * scale, (dy * unit).sum(others), dy.sum(others)
