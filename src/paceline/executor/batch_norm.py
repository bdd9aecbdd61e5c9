"""Batch normalisation over the joint batch.

It stands in for `torch.nn.functional.batch_norm`, so that the model stays as it is: it copies, pickles and
saves as before, and layers derived from PyTorch's are covered.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from paceline import job
from paceline.executor import turns
from paceline.kernels.fast.batch_norm import input_gradient, moments
from paceline.kernels.overrides import counted

_local = F.batch_norm
_layers: list[nn.Module] = []


@contextlib.contextmanager
def joint_statistics(model: nn.Module) -> Iterator[None]:
    """Cover the model's layers; and in a loop over `batches` any others too, such as a teacher's."""
    layers = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    with _standing_in() if layers else contextlib.nullcontext():
        _layers.extend(layers)
        try:
            yield
        finally:
            for layer in layers:
                _layers.remove(layer)


@counted
@contextlib.contextmanager
def _standing_in() -> Iterator[None]:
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


@torch.compiler.disable
def _in_training(
    x: Tensor,
    means: Tensor | None,
    variances: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    *rest: float,
) -> Tensor:
    if turns.current() or any(
        layer.weight is weight and (means is None or layer.running_mean is means) for layer in _layers
    ):
        return _JointBatchNorm.apply(x, weight, bias, means, variances, *rest)
    return _local(x, means, variances, weight, bias, True, *rest)


class _JointBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        group, channels = job.group(), x.shape[1]
        count = 0 if turns.is_filler() else x.numel() // channels
        dtype = next(given.dtype for given in (weight, running_mean, x) if given is not None)
        own, ranks = (
            torch.zeros(3, channels, dtype=torch.float64),
            torch.empty(group.size, 3, channels, dtype=torch.float64),
        )
        if count:
            own[0], (own[1], own[2]) = count, moments(x, dtype)
        group.all_gather(ranks, own)
        counts, means, variances = ranks.numpy().swapaxes(0, 1)
        total = int(counts[:, 0].sum())
        if total < 2:
            raise ValueError(
                f"Batch normalisation needs more than 1 value per channel to train, but the joint batch has {total}."
            )
        joint_mean = (counts * means).sum(0) / total
        joint_variance = (counts * (variances + (means - joint_mean) ** 2)).sum(0) / total
        mean, variance = torch.from_numpy(joint_mean).to(dtype), torch.from_numpy(joint_variance).to(dtype)
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean, momentum)
            running_var.data.lerp_(variance * (total / (total - 1)), momentum)
        context.save_for_backward(x, weight, mean, variance)
        context.group, context.count, context.total, context.eps = group, count, total, eps
        turns.entangled |= context.needs_input_grad[0]
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = context.saved_tensors
        wants_x, wants_weight, wants_bias = context.needs_input_grad[:3]
        inverse = (variance + context.eps).rsqrt()
        scale = inverse if weight is None else inverse * weight
        sums = mean.new_zeros(2, len(mean))
        if context.count:
            _, sums[0], sums[1] = torch.ops.aten.native_batch_norm_backward(
                dy, x, scale, None, None, mean, inverse, True, context.eps, [False, True, True]
            )
        dx = None
        if wants_x:
            joint = sums / context.total
            context.group.all_reduce(joint)
            dx = input_gradient(dy, x, mean, joint[0] * inverse, joint[1], scale)
        return dx, sums[0] if wants_weight else None, sums[1] if wants_bias else None, None, None, None, None
