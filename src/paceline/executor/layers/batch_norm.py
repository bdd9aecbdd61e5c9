"""Batch norm over the joint batch, in place of `torch.nn.functional.batch_norm` and `nn.SyncBatchNorm`."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline import gpu
from paceline.executor import watch
from paceline.executor.data import batch_context
from paceline.executor.data.tracked_tensor import tracked_like, untracked
from paceline.executor.gather import hidden_input
from paceline.executor.layers import batch_norm_math, batch_norm_operators, scope
from paceline.executor.layers.batch_norm_math import Participant, Saved
from paceline.kernels.overrides import counted

logger = logging.getLogger(__name__)

_local_batch_norm = F.batch_norm
_gpu_sync_forward = nn.SyncBatchNorm.forward


class _Call(NamedTuple):
    """The arguments of one batch norm that have no gradient."""

    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float
    part: Participant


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
    with functional_replaced(), batch_norm_math.OPEN.including(model):
        yield


@functools.cache
def allow_sync_batch_norm_on_cpus() -> None:
    """Make `nn.SyncBatchNorm` an ordinary batch norm on CPUs, where it raises once a process group exists.

    This is never undone, since the process group outlives the executor.
    """
    nn.SyncBatchNorm.forward = _sync_forward  # type: ignore[method-assign]


def _sync_forward(self: Any, input: Tensor) -> Tensor:
    """On GPUs PyTorch's own remains for a group of the program's, and where batch norm is local."""
    if gpu.holds(input) and (self.process_group or not batch_norm_math.OPEN.is_joint):
        return _gpu_sync_forward(self, input)
    return nn.BatchNorm1d.forward(self, input)


@counted
@contextlib.contextmanager
def functional_replaced() -> Iterator[None]:
    """A block in which batch norm is ours. It is local, outside `joint_statistics`."""
    logger.debug("Replacing torch.nn.functional.batch_norm, to normalise over the joint batch.")
    with scope.replaced(F, "batch_norm", _batch_norm):
        yield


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
    is_ours = training and (batch_norm_math.OPEN.is_joint or watch.active())
    if not is_ours or torch.compiler.is_exporting():
        return _local_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if torch.compiler.is_dynamo_compiling():
        return batch_norm_operators.batch_norm(input, running_mean, running_var, weight, bias, momentum, eps)
    return _eager_batch_norm(input, running_mean, running_var, weight, bias, momentum, eps)


_batch_norm.__prepare_scriptable__ = lambda: _local_batch_norm  # type: ignore[attr-defined]


@torch.compiler.disable
def _eager_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    with watch.unwatched():
        part = batch_norm_math.participant(x, weight, running_mean)
    if part is None:
        return scope.run_locally(
            _local_batch_norm, x, running_mean, running_var, weight, bias, True, momentum, eps
        )
    call = _Call(running_mean, running_var, momentum, eps, part)
    with watch.unwatched():
        y = _JointBatchNorm.apply(hidden_input(x), weight, bias, call)
    watch.declare_like(y, x)
    return tracked_like(y, x, is_result=True)


class _JointBatchNorm(torch.autograd.Function):
    """Batch norm in training mode."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, call: _Call) -> Tensor:
        """Normalise `x`, and update the running statistics."""
        dtype = batch_norm_math.statistics_dtype(x, weight, call.running_mean)
        joint = batch_norm_math.joint_moments(call.part, x, dtype)
        if call.running_mean is not None and call.running_var is not None:
            batch_norm_math.update_running(call.running_mean.data, joint.mean, call.momentum)
            batch_norm_math.update_running(call.running_var.data, joint.unbiased, call.momentum)
        ctx.save_for_backward(x, weight, joint.mean, joint.variance)
        ctx.group = call.part.group
        ctx.counts = call.part.values, joint.values
        ctx.eps = call.eps
        if ctx.needs_input_grad[0]:
            batch_context.note_cross_rank_grad()
        return batch_norm_math.normalised(x, weight, bias, joint, call.eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of `x`, the weight and the bias."""
        arguments = ctx.group, Saved(*ctx.saved_tensors), untracked(dy), ctx.counts, ctx.eps
        found: tuple[Tensor | None, ...]
        with watch.unwatched():
            if torch.is_grad_enabled():
                found = batch_norm_math.differentiable_gradients(*arguments)
            else:
                found = batch_norm_math.gradients(*arguments, needs_dx=ctx.needs_input_grad[0])
        gradients = zip(found, ctx.needs_input_grad, strict=False)
        return *(gradient if is_needed else None for gradient, is_needed in gradients), None
