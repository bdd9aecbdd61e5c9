"""The joint batch's tensors, from the ranks' shares of them."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from paceline import job
from paceline.collectives.group import Group
from paceline.collectives.objects import gather_rows
from paceline.executor import turns


def fetch(group: Group, tensor: torch.Tensor) -> torch.Tensor:
    return _join(group, _checked("fetch", tensor).detach())[0]


def gather(tensor: torch.Tensor) -> torch.Tensor:
    """Join the ranks' tensors along dimension 0, without fillers, so that gradients flow back to each.

    For losses that compare the samples of a batch with each other. Called by all ranks.
    """
    group = job.group()
    return _checked("gather", tensor) if group.size == 1 else _Gather.apply(_checked("gather", tensor), group)


def joint_sum(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """The sum of the ranks' tensors, which can be differentiated any number of times."""
    return _Sum.apply(tensor, group)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Group) -> torch.Tensor:
        context.group, total = group, tensor.clone(memory_format=torch.contiguous_format)
        group.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return joint_sum(gradient, context.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, group: Group) -> torch.Tensor:
        joined, context.rows = _join(group, tensor)
        context.group, context.shape, context.is_filler = group, tensor.shape, turns.is_filler()
        turns.entangled |= context.needs_input_grad[0]
        return joined

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        own = gradient.new_zeros(context.shape)
        given = torch.zeros_like(gradient) if context.is_filler else gradient
        context.group.reduce_scatter(own[: context.rows[context.group.rank]], given.split(context.rows))
        return own, None


def _join(group: Group, tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    rows = tensor[:0] if turns.use_for_rows() else tensor
    group.barrier(f"the joining of rows of shape {list(tensor.shape[1:])}")
    return gather_rows(group, rows)


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} joins tensors, not {type(tensor).__name__}.")
    if tensor.dim() == 0:
        raise ValueError(
            f"{name} joins tensors along dimension 0, which a scalar lacks: pass a value for each sample."
        )
    return tensor
