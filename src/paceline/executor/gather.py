"""The joint batch's tensors, from the ranks' shares of them."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from paceline import job
from paceline.collectives.group import Group
from paceline.collectives.objects import Marks, gather_rows
from paceline.errors import MismatchError, PacelineError
from paceline.executor.data import batch_context, row_order

_IGNORE_INDEX = -100
_MIN_COSINE = 0.99  # Between gradients that differ only by a factor and by rounding.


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
    if tensor.is_floating_point():
        batch_context.note_gather(tensor.requires_grad and torch.is_grad_enabled())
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
        context.group, context.shape, context.is_filler = group, tensor.shape, batch_context.is_filler()
        context.is_by_length = batch_context.is_open() and batch_context.placement() is not None
        batch_context.entangled |= context.needs_input_grad[0]
        return joined

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        own = gradient.new_zeros(context.shape)
        given = torch.zeros_like(gradient) if context.is_filler else gradient
        parts, rank = given.split(context.rows), context.group.rank
        context.group.reduce_scatter(own[: context.rows[rank]], parts)
        if context.is_by_length:
            _require_one_loss(context.group, parts[rank], own)
        return own, None, None


def _require_one_loss(group: Group, local: torch.Tensor, total: torch.Tensor) -> None:
    """Refuse a loss that differs between ranks in its use of gathered rows: it may locate them by rank.

    If all ranks compute the same, this rank's gradient for its rows is parallel to the sum of all ranks'.
    """
    local, total = local.flatten().double(), total.flatten().double()
    differs = bool(local @ total < _MIN_COSINE * local.norm() * total.norm())
    if any(Marks(group, "the gradient of gathered rows").exchange(differs)):
        raise PacelineError(
            f"Ranks compute different losses from paceline.gather. {batch_context.GATHER_ADVICE}"
        )


def _pad_alike(group: Group, tensor: torch.Tensor, value: float | None) -> tuple[torch.Tensor, list[int]]:
    """This rank's tensor, as large as any rank's beyond dimension 0, and how many rows of each rank count."""
    is_filler = batch_context.use_for_rows()
    own = np.array(
        [0 if is_filler else len(tensor), batch_context.samples() or 0, is_filler, *tensor.shape[1:]]
    )
    everyones = np.empty((group.size, len(own)), own.dtype)
    purpose = f"the joining of tensors of {tensor.dim()} dimensions"
    group.exchange(purpose, torch.from_numpy(everyones), torch.from_numpy(own))
    found = everyones.tolist()
    rows, shapes = [each[0] for each in found], [each[3:] for each in found]
    if shapes.count(shapes[0]) == group.size:
        return tensor, rows
    real = everyones[everyones[:, 2] == everyones[:, 2].min()]  # A filler may be the largest, and is cut.
    if value is None:
        counts, samples = real[:, 0], real[:, 1]
        if not samples.all() or (counts != counts[0] // samples[0] * samples).any():
            views = {name: f"rows of shape {shape}" for name, shape in zip(group.names, shapes, strict=True)}
            advice = (
                "Put the samples in dimension 0. To pad other rows, pass padding_value= to executor.fetch."
            )
            raise MismatchError.between("The tensor to be joined", views, advice)
        value = _default_padding(group, tensor)
    shape = real[:, 3:].max(0).tolist()
    missing = [wanted - size for wanted, size in zip(shape, tensor.shape[1:], strict=True)]
    return F.pad(tensor, [side for count in reversed(missing) for side in (0, count)], value=value), rows


def _default_padding(group: Group, tensor: torch.Tensor) -> int:
    """Zero, but for integers that are no attention mask: there a zero would pass for a label or a token."""
    if tensor.is_floating_point() or tensor.is_complex() or not tensor.dtype.is_signed:
        return 0
    ones = (tensor == 1).sum(-1, keepdim=True)
    is_mask = tensor.equal((torch.arange(tensor.shape[-1], device=tensor.device) < ones).to(tensor.dtype))
    return (
        0 if all(Marks(group, "the padding value").exchange(is_mask and bool(ones.all()))) else _IGNORE_INDEX
    )


def _in_joint_order(group: Group, joined: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Sort the ranks' joined rows by their samples' positions in the joint batch."""
    placement = batch_context.placement()
    if placement is None or set(rows) == {1}:
        return joined
    order = row_order.joint_order(group, placement, rows)
    if order is not None:
        return joined.index_select(0, order.to(joined.device))
    if len(set(rows)) == 1 or not batch_context.is_open():  # Each rank's totals, or its rows of many batches.
        return joined
    raise PacelineError(
        f"Cannot join these rows in the joint batch's order: ranks have shares by length, of "
        f"{list(map(len, placement.shares))} samples, and it is not known which sample each of their {rows} "
        "rows belongs to. Join a row for each sample and select afterwards, as in fetch(x)[fetch(mask)], or "
        "pass cost=False to executor.batches."
    )


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} joins tensors, not {type(tensor).__name__}.")
    if tensor.dim() == 0:
        raise ValueError(
            f"{name} joins tensors along dimension 0, which a scalar lacks: pass a value for each sample."
        )
    return tensor
