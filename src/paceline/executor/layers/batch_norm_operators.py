"""Batch norm over the joint batch as two custom operators, which `torch.compile` keeps in its graph.

Whether a call is local is decided inside the operator, each time it runs, so one graph serves all calls.
"""

import contextlib
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from paceline import job
from paceline.collectives.group import Group
from paceline.executor.data import batch_context
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import TrackedTensor
from paceline.executor.layers import batch_norm_math
from paceline.executor.layers.batch_norm_math import Participant, Saved

_LOCAL = -1  # In place of a joint call's number.
_joint_calls = itertools.count()


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Batch norm in training mode, in code that the compiler traces."""
    is_filler = x.is_filler if isinstance(x, TrackedTensor) else None  # The operator gets a plain tensor.
    identity = running_mean if weight is None else None
    needs_dx = x.requires_grad and torch.is_grad_enabled()
    y, mean, _, unbiased, _ = torch.ops.paceline.batch_norm(
        x, weight, bias, identity, eps, is_filler, needs_dx
    )
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            batch_norm_math.update_running(running_mean, mean, momentum)
            batch_norm_math.update_running(running_var, unbiased, momentum)
    return y


@torch.library.custom_op("paceline::batch_norm", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    eps: float,
    is_filler: bool | None,
    needs_dx: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, the three moments, and for the backward pass both counts and the call's number."""
    with contextlib.ExitStack() as stack:
        if is_filler is not None:
            stack.enter_context(batch_context.using(ShareContext(is_filler, samples=len(x))))
        part = batch_norm_math.participant(x, weight, running_mean)
    number = next(_joint_calls) if part else _LOCAL
    if part is None:
        part = Participant(_this_rank(), layer=0, values=x.numel() // x.shape[1], is_share=True)
    elif needs_dx:
        batch_context.note_cross_rank_grad()
    joint = batch_norm_math.joint_moments(part, x, batch_norm_math.statistics_dtype(x, weight, running_mean))
    y = _strided_like(batch_norm_math.normalised(x, weight, bias, joint, eps), x)
    call = torch.tensor([part.values, joint.values, number], device="cpu")
    return y, joint.mean, joint.variance, joint.unbiased, call


@_forward.register_fake
def _fake_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, *_: Any
) -> tuple[Tensor, ...]:
    dtype = batch_norm_math.statistics_dtype(x, weight, running_mean)
    moments = [x.new_empty(x.shape[1], dtype=dtype) for _ in range(3)]
    return torch.empty_like(x), *moments, torch.empty(3, dtype=torch.int64, device="cpu")


@torch.library.custom_op("paceline::batch_norm_backward", mutates_args=())
def _backward(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    call: Tensor,
    eps: float,
    needs_dx: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `x`, which is empty unless it is needed, of the weight and of the bias."""
    own_count, joint_count, number = call.tolist()
    group = _this_rank() if number == _LOCAL else job.group()
    if needs_dx:  # Ranks with shares of different sizes compile different graphs, perhaps in another order.
        group.barrier(f"the backward pass of compiled batch norm {number}")
    saved = Saved(x, weight, mean, variance)
    dx, d_weight, d_bias = batch_norm_math.gradients(
        group, saved, dy, (own_count, joint_count), eps, needs_dx
    )
    return x.new_empty(0) if dx is None else _strided_like(dx, x), d_weight.clone(), d_bias.clone()


@_backward.register_fake
def _fake_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    *_, needs_dx = rest
    return torch.empty_like(x) if needs_dx else x.new_empty(0), torch.empty_like(mean), torch.empty_like(mean)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    x, weight, _, _, ctx.eps, *_ = inputs
    _, mean, variance, unbiased, call = output
    ctx.save_for_backward(x, weight, mean, variance, call)
    ctx.mark_non_differentiable(mean, variance, unbiased)


def _differentiate(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    found = _backward(dy, *ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[0])
    pairs = itertools.zip_longest(found, ctx.needs_input_grad)
    return tuple(gradient if is_needed else None for gradient, is_needed in pairs)


_forward.register_autograd(_differentiate, setup_context=_save)


@functools.cache
def _this_rank() -> Group:
    return job.group_of_one()


def _strided_like(result: Tensor, x: Tensor) -> Tensor:
    """A result with the strides that the compiler was promised."""
    if result.stride() == x.stride():
        return result
    return torch.empty_like(x).copy_(result)
