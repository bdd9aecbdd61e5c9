"""The joint batch's tensors, from the ranks' shares of them."""

import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from paceline import job
from paceline.collectives.group import Group
from paceline.collectives.objects import Marks, gather_rows
from paceline.executor import row_order, turns

_IGNORE_INDEX = -100


def fetch(group: Group, tensor: torch.Tensor, padding_value: float | None) -> torch.Tensor:
    if not isinstance(padding_value, int | float | None):
        raise TypeError(f"padding_value must be a number, not {type(padding_value).__name__}.")
    padded, rows = _pad_alike(group, _checked("fetch", tensor).detach(), padding_value)
    return _in_joint_order(group, gather_rows(group, padded[: rows[group.rank]])[0], rows)


def gather(tensor: torch.Tensor) -> torch.Tensor:
    """Join the ranks' tensors as `executor.fetch` does, so that gradients flow back to each.

    For losses that compare the samples of a batch with each other. Called by all ranks.
    """
    group = job.group()
    if group.size == 1:
        return _checked("gather", tensor)
    padded, rows = _pad_alike(group, _checked("gather", tensor), None)
    return _in_joint_order(group, _Gather.apply(padded, group, rows[group.rank]), rows)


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
    def forward(context: Any, tensor: torch.Tensor, group: Group, rows: int) -> torch.Tensor:
        joined, context.rows = gather_rows(group, tensor[:rows])
        context.group, context.shape, context.is_filler = group, tensor.shape, turns.is_filler()
        turns.entangled |= context.needs_input_grad[0]
        return joined

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        own = gradient.new_zeros(context.shape)
        given = torch.zeros_like(gradient) if context.is_filler else gradient
        context.group.reduce_scatter(own[: context.rows[context.group.rank]], given.split(context.rows))
        return own, None, None


def _pad_alike(group: Group, tensor: torch.Tensor, value: float | None) -> tuple[torch.Tensor, list[int]]:
    """This rank's tensor, as large as any rank's beyond dimension 0, and how many rows of each rank count."""
    is_filler = turns.use_for_rows()
    own = np.array([0 if is_filler else len(tensor), *tensor.shape[1:], is_filler], np.int64)
    everyones = np.empty((group.size, len(own)), np.int64)
    purpose = f"the joining of tensors of {tensor.dim()} dimensions"
    group.exchange(purpose, torch.from_numpy(everyones), torch.from_numpy(own))
    found = everyones.tolist()
    rows = [each[0] for each in found]
    if all(each[1:-1] == found[0][1:-1] for each in found):
        return tensor, rows
    if value is None:
        has_ignored = not tensor.is_floating_point() and tensor.dtype.is_signed and _IGNORE_INDEX in tensor
        value = _IGNORE_INDEX if any(Marks(group, "the padding value").exchange(has_ignored)) else 0
    # A filler may be the largest, and is then cut.
    shape = everyones[everyones[:, -1] == everyones[:, -1].min(), 1:-1].max(0).tolist()
    missing = [wanted - size for wanted, size in zip(shape, tensor.shape[1:], strict=True)]
    return F.pad(tensor, [side for count in reversed(missing) for side in (0, count)], value=value), rows


def _in_joint_order(group: Group, joined: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Sort the ranks' joined rows by their samples' positions in the joint batch."""
    is_moved, placement = turns.placement()
    if not is_moved or set(rows) == {1}:
        return joined
    order = placement and row_order.joint_order(group, placement, rows)
    if order is not None:
        return joined.index_select(0, order.to(joined.device))
    warnings.warn(
        "These rows are joined in the order of ranks, not of the joint batch: ranks have shares by length, "
        "and it is not known which sample each row belongs to. If their order matters, join a row for each "
        "sample inside the loop and select afterwards, or pass cost=False to executor.batches.",
        stacklevel=4,
    )
    return joined


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} joins tensors, not {type(tensor).__name__}.")
    if tensor.dim() == 0:
        raise ValueError(
            f"{name} joins tensors along dimension 0, which a scalar lacks: pass a value for each sample."
        )
    return tensor
