"""`fetch` and `gather`: the joint batch's tensors, from the ranks' shares of them."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline import job
from paceline.collectives.group import Group
from paceline.collectives.objects import IntAllGather, gather_json, gather_rows
from paceline.errors import MismatchError, PacelineError
from paceline.executor import watch
from paceline.executor.data import attribution, batch_context
from paceline.executor.data.by_length import row_order
from paceline.executor.data.loop import Use
from paceline.executor.data.share import ShareContext
from paceline.executor.data.tracked_tensor import tracked_like, untracked
from paceline.rng import STREAMS
from paceline.util.callsite import caller

GATHER_ADVICE = (
    "Ranks have shares by length, so a rank's own rows do not start at rank * len(x) among the gathered "
    "ones. Gather all that the loss compares, queries too, and use executor.fetch for metrics. Or pass "
    "cost=False to executor.batches."
)

_IGNORE_INDEX = -100
_MIN_COSINE = 0.99  # Between gradients that differ only by a factor and by rounding.

# The columns of what each rank tells of its tensor. The shape beyond dimension 0 comes last.
_ROWS, _SAMPLES, _IS_FILLER, _SHAPE = range(4)


def fetch(group: Group, tensor: Tensor, dim: int | None, padding_value: float | None) -> Tensor:
    """The ranks' tensors joined along their sample axis, with no gradient: see `ParallelExecutor.fetch`."""
    if not isinstance(padding_value, int | float | None):
        raise TypeError(f"padding_value must be a number, not {type(padding_value).__name__}.")
    _check_has_rows("fetch", tensor)
    share = attribution.context_of(tensor, Use.ROWS)
    STREAMS.release_own()  # A forward pass over a kept batch has ended, with no step to follow.
    batch_context.note_joined()
    with watch.unwatched():
        axis = sample_axis(group, tensor, share, dim)
        padded, rows = _pad_alike(group, moved(untracked(tensor).detach(), axis, 0), share, padding_value)
        joined, _ = gather_rows(group, padded[: rows[group.rank]])
        return moved(_in_joint_order(group, joined, share, rows), 0, axis)


def gather(tensor: Tensor, *, dim: int | None = None) -> Tensor:
    """Join the ranks' tensors as `executor.fetch` does, so that gradients flow back to each.

    It is for losses that compare the samples of a batch with each other. Called by all ranks.

    Args:
        tensor: This rank's rows. Other dimensions are padded as `fetch` pads by default.
        dim: The sample axis, as for `fetch`.

    Returns:
        All ranks' rows in the joint batch's order, without those of fillers. In a job of one, `tensor`.

    Raises:
        MismatchError: If the ranks' shapes differ, and dimension 0 is not that of the samples.
        PacelineError: If it is not known which batch, or with shares by length which sample, a row is from.
    """
    _check_has_rows("gather", tensor)
    group = job.group()
    if group.size == 1:
        return tensor
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    share = attribution.context_of(tensor, Use.FORWARD if needs_grad else Use.ROWS)
    batch_context.note_joined()
    if needs_grad:
        share.gathered_with_grad = True
        batch_context.note_cross_rank_grad()
    elif tensor.is_floating_point():
        share.gathered_without_grad = True
    is_by_length = share.placement is not None and not share.may_span_batches
    with watch.unwatched():
        axis = sample_axis(group, tensor, share, dim)
        padded, rows = _pad_alike(group, moved(hidden_input(tensor), axis, 0), share, None)
        joined = _Gather.apply(padded, _Rows(group, rows, share.is_filler), is_by_length)
        if needs_grad:
            joined.register_hook(partial(_part_of_gradient, group.size - len(share.filler_ranks)))
        joined = moved(_in_joint_order(group, joined, share, rows), 0, axis)
    if needs_grad and (watcher := watch.active()):
        watcher.check_gathered_order(joined, tensor, axis)
    keep_mixing(joined, tensor)
    return tracked_like(joined, tensor)


def _part_of_gradient(real_ranks: int, gradient: Tensor) -> Tensor:
    """In a backward pass of the program's own, as GradCache has, the ranks' gradients are averaged."""
    return gradient / real_ranks if batch_context.is_unweighted_backward() else gradient


def hidden_input(tensor: Tensor) -> Tensor:
    """A plain alias for unwatched code. To a gradient penalty that is watched, its gradient has its rows."""
    alias = untracked(tensor)
    if watch.active() and alias.requires_grad and torch.is_grad_enabled():
        alias = alias[...]  # Unlike `view_as`, this keeps the strides that tell a memory format.
        alias.register_hook(partial(watch.declare_like, source=tensor))
    return alias


def keep_mixing(result: Tensor, source: Tensor) -> None:
    """Joining rows does not undo it if each rank has already mixed its own: tell a watched step so."""
    watcher = watch.active()
    if watcher and watcher.kind_of(source) is watch.Kind.MIXED:
        watch.declare_like(result, source)


def join(group: Group, tensor: Tensor, share: ShareContext, rows: list[int]) -> Tensor:
    """The first `rows` of each rank's tensor, in the order of the ranks. Gradients flow back to each."""
    return _Gather.apply(tensor, _Rows(group, rows, share.is_filler), False)


class _Rows(NamedTuple):
    """Who has which rows of a joined tensor."""

    group: Group
    counts: list[int]  # By rank.
    is_filler: bool  # Whether this rank's tensor is.


class _Gather(torch.autograd.Function):
    """An all-gather of the ranks' first rows, whose backward pass is a reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: _Rows, requires_one_loss: bool) -> Tensor:
        """The ranks' rows in the order of the ranks."""
        ctx.rows = rows
        ctx.length = len(tensor)
        ctx.requires_one_loss = requires_one_loss
        joined = tensor.new_empty(sum(rows.counts), *tensor.shape[1:])
        rows.group.all_gather(joined.split(rows.counts), tensor[: rows.counts[rows.group.rank]])
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """The sum of all ranks' gradients for this rank's rows. A filler's loss adds none."""
        group, counts, is_filler = ctx.rows
        with watch.unwatched():
            gradient = untracked(gradient)
            if is_filler:
                gradient = gradient.masked_fill(gradient.new_ones((), dtype=torch.bool), 0)
            own = _ReduceScatter.apply(gradient, ctx.rows, ctx.length)
            if ctx.requires_one_loss:
                _require_one_loss(group, gradient.detach().split(counts)[group.rank], own.detach())
        return own, None, None


class _ReduceScatter(torch.autograd.Function):
    """The backward pass of `_Gather`, which a gradient penalty differentiates in turn."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, rows: _Rows, length: int) -> Tensor:
        """This rank's rows of the sum of the ranks' tensors, and zeros up to `length`."""
        ctx.rows = rows
        own = joined.new_zeros(length, *joined.shape[1:])
        rows.group.reduce_scatter(own[: rows.counts[rows.group.rank]], joined.split(rows.counts))
        return own

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """All ranks' gradients, joined."""
        return _Gather.apply(untracked(gradient), ctx.rows, False), None, None


def _require_one_loss(group: Group, local: Tensor, total: Tensor) -> None:
    """Refuse a loss that differs between ranks in its use of gathered rows: it may locate them by rank.

    If all ranks compute the same, this rank's gradient for its rows is parallel to the sum of all ranks'.
    """
    local = local.flatten().double()
    total = total.flatten().double()
    differs = bool(local @ total < _MIN_COSINE * local.norm() * total.norm())
    if any(IntAllGather(group, "the gradient of gathered rows").exchange(differs)):
        raise PacelineError(f"Ranks compute different losses from paceline.gather. {GATHER_ADVICE}")


def sample_axis(group: Group, tensor: Tensor, share: ShareContext, dim: int | None) -> int:
    """The axis to join along. A result may have its samples where the batch has them, or in dimension 0."""
    if dim is not None:
        if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
            raise ValueError(f"dim must be an axis of a tensor of shape {list(tensor.shape)}, not {dim!r}.")
        return dim % tensor.dim()
    if not 0 < share.dim < tensor.dim() or group.size == 1:
        return 0
    own = [tensor.shape[axis] == share.samples for axis in (0, share.dim)]
    fits_first, fits_own = map(all, zip(*gather_json(group, own), strict=True))
    if fits_first and fits_own:
        raise PacelineError(
            f"At {caller()}, both dimension 0 and dimension {share.dim} of the tensor to be joined are as "
            "long as the share. Name its sample axis with dim=."
        )
    return share.dim if fits_own else 0


def moved(tensor: Tensor, source: int, destination: int) -> Tensor:
    """The tensor with one dimension in another place."""
    return tensor if source == destination else tensor.movedim(source, destination).contiguous()


def _pad_alike(
    group: Group, tensor: Tensor, share: ShareContext, value: float | None
) -> tuple[Tensor, list[int]]:
    """This rank's tensor, as large as any rank's beyond dimension 0, and how many rows of each rank count."""
    own_rows = 0 if share.is_filler else len(tensor)
    own = np.array([own_rows, share.samples or 0, share.is_filler, *tensor.shape[1:]])
    by_rank = np.empty((group.size, len(own)), own.dtype)
    purpose = f"the joining of tensors of {tensor.dim()} dimensions"
    group.exchange(purpose, torch.from_numpy(by_rank), torch.from_numpy(own))
    listed = by_rank.tolist()
    rows = [each[_ROWS] for each in listed]
    shapes = [each[_SHAPE:] for each in listed]
    if shapes.count(shapes[0]) == group.size:
        return tensor, rows
    real = by_rank[by_rank[:, _IS_FILLER] == by_rank[:, _IS_FILLER].min()]  # A larger filler is cut.
    if value is None:
        if not _are_rows_of_samples(real[:, _ROWS], real[:, _SAMPLES]):
            views = {
                name: f"rows of shape {shape}" for name, shape in zip(group.global_ranks, shapes, strict=True)
            }
            advice = (
                "Put the samples in dimension 0. To pad other rows, pass padding_value= to executor.fetch."
            )
            raise MismatchError.between("The tensor to be joined", views, advice)
        value = default_padding(group, tensor)
    return pad(tensor, real[:, _SHAPE:].max(0).tolist(), value), rows


def pad(tensor: Tensor, shape: list[int], value: float) -> Tensor:
    """The tensor, padded or cut at the end of each dimension so that its rows have this shape."""
    missing = [wanted - size for wanted, size in zip(shape, tensor.shape[1:], strict=True)]
    if not any(missing):
        return tensor
    return F.pad(tensor, [side for count in reversed(missing) for side in (0, count)], value=value)


def _are_rows_of_samples(rows: np.ndarray, samples: np.ndarray) -> bool:
    """Whether all ranks have the same whole number of rows for each of their samples."""
    return bool(samples.all() and (rows == rows[0] // samples[0] * samples).all())


def default_padding(group: Group, tensor: Tensor) -> int:
    """Zero, but for integers that are no attention mask: there a zero would pass for a label or a token."""
    if tensor.is_floating_point() or tensor.is_complex() or not tensor.dtype.is_signed:
        return 0
    ones = (tensor == 1).sum(-1, keepdim=True)
    leading_ones = torch.arange(tensor.shape[-1], device=tensor.device) < ones
    is_mask = tensor.equal(leading_ones.to(tensor.dtype)) and bool(ones.all())
    return 0 if all(IntAllGather(group, "the padding value").exchange(is_mask)) else _IGNORE_INDEX


def _in_joint_order(group: Group, joined: Tensor, share: ShareContext, rows: list[int]) -> Tensor:
    """Sort the ranks' joined rows by their samples' positions in the joint batch."""
    order = joint_order(group, share, rows)
    return joined if order is None else joined.index_select(0, order.to(joined.device))


def joint_order(group: Group, share: ShareContext, rows: list[int]) -> Tensor | None:
    """The index that puts the ranks' joined rows in the joint batch's order, or None if they are in it."""
    if not (share.placement or share.has_unknown_order) or set(rows) == {1}:
        return None
    if share.placement is None:
        raise PacelineError(
            "Cannot join these rows in the joint batch's order: ranks have shares by length, and it is not "
            f"known which one batch the rows are from. {attribution.UNTRACKED_ADVICE}, or pass "
            "cost=False to executor.batches."
        )
    order = row_order.joint_order(group, share.placement, rows)
    if order is not None:
        return order
    if len(set(rows)) == 1 or share.may_span_batches:  # Each rank's totals, or its rows of many batches.
        return None
    raise PacelineError(
        f"Cannot join these rows in the joint batch's order: ranks have shares by length, of "
        f"{list(share.sizes)} samples, and it is not known which sample each of their {rows} "
        "rows belongs to. Join a row for each sample and select afterwards, as in fetch(x)[fetch(mask)], or "
        "pass cost=False to executor.batches."
    )


def _check_has_rows(call: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{call} joins tensors, not {type(tensor).__name__}.")
    if tensor.dim() == 0:
        raise ValueError(
            f"{call} joins tensors along dimension 0, which a scalar lacks: pass a value for each sample."
        )
