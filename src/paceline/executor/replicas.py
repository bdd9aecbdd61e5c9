"""Keeps the ranks' copies of the model equal: all of it at the start, and its buffers after each step."""

import hashlib
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn

from paceline import gpu
from paceline._torch.tensors import copy_all
from paceline._torch.training.buffers import buffer_reader
from paceline.collectives.group import Group
from paceline.collectives.objects import agree_on_items, gather_json
from paceline.errors import MismatchError
from paceline.executor import variables
from paceline.executor.loss.weighting import LossWeights
from paceline.graph.ssa import Operation
from paceline.kernels.dtypes import dtype_name

_MIN_SEPARATE_BYTES = 16 << 10  # Smaller tensors travel together.
_TOLERANCE = 1e-4  # Of a parameter's norm. Ranks on different CPUs round differently.


def broadcast_model(model: nn.Module, others: Sequence[Tensor], group: Group) -> None:
    """Give every rank the values of rank 0's model, and of `others` that its optimizers train.

    Raises:
        MismatchError: The ranks' models differ in a tensor's name, dtype, shape or strides.
        ValueError: The model cannot be replicated.
    """
    named: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    known = set(named.values())
    named |= {f"optimizer parameter {number}": p for number, p in enumerate(others) if p not in known}
    if group.size > 1:
        _refuse_max_norm(model)
    for name, tensor in named.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialised: run one batch through the lazy modules first.")
        if not (tensor.is_cpu or gpu.holds(tensor)):
            raise ValueError(f"Models train on CPUs and on CUDA GPUs, but {name} is on {tensor.device}.")
    strided = {name: tensor for name, tensor in named.items() if _is_strided(tensor)}
    layouts = {
        name: f"{dtype_name(tensor.dtype)}{list(tensor.shape)}, strides {list(tensor.stride())}"
        for name, tensor in strided.items()
    }
    agree_on_items(group, layouts, "Every rank must build the same model.")
    if group.size > 1:
        _broadcast(list(strided.values()), group, 0)


@torch.no_grad()
def require_equal(parameters: Sequence[Tensor], group: Group) -> None:
    """Compare each parameter's sum and norm between the ranks, which all call this.

    Raises:
        MismatchError: For the first parameter that differs by more than rounding.
    """
    if group.size == 1 or not parameters:
        return
    own = torch.tensor([[p.sum().real.item(), p.norm().item()] for p in parameters], dtype=torch.float64)
    everyones = own.new_empty(group.size, *own.shape)
    group.all_gather(everyones, own)
    sums, norms = everyones.unbind(2)
    differs = ((everyones - everyones[0]).abs() > _TOLERANCE * norms[0, :, None]).any(2).any(0)
    if differs.any():
        index = int(differs.nonzero()[0])
        totals = sums[:, index].tolist()
        views = {rank: f"sum {total:.6g}" for rank, total in zip(group.global_ranks, totals, strict=True)}
        advice = "Change parameters alike on all ranks. Draw random values outside the loop over batches."
        raise MismatchError.between(f"The parameter of shape {list(parameters[index].shape)}", views, advice)


class BufferBroadcaster:
    """Copies one rank's buffers, such as batch norm's statistics, to the others."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._read_buffers = buffer_reader(model)
        self._group = group
        self._specs: list[tuple] = []
        self._barrier_name = ""

    def operations(self) -> list[Operation]:
        """Its part of a step's graph, which is empty if there is nothing to copy."""
        if self._group.size == 1 or not self._read_buffers():
            return []
        operation = Operation(
            "broadcast buffers",
            self._broadcast_in_step,
            arguments=(variables.LOSS_WEIGHTS,),
            reads=(variables.BUFFERS,),
            writes=(variables.BUFFERS, variables.COLLECTIVES),
            inline=True,
        )
        return [operation]

    def broadcast(self, source: int) -> None:
        """Copy the source's buffers to all ranks, but for caches that have grown to another shape on some."""
        buffers = self._read_buffers()
        specs = [(buffer.dtype, buffer.shape) if _is_strided(buffer) else () for buffer in buffers]
        if specs != self._specs:
            self._specs = specs
            self._barrier_name = f"buffers {hashlib.sha256(repr(specs).encode()).hexdigest()[:8]}"
        try:
            self._group.barrier(self._barrier_name)  # It compares the names, and so the specs.
        except MismatchError:
            by_buffer = zip(*gather_json(self._group, list(map(repr, specs))), strict=False)
            pairs = zip(buffers, by_buffer, strict=False)
            buffers = [buffer for buffer, by_rank in pairs if len(set(by_rank)) == 1]
        _broadcast(list(filter(_is_strided, buffers)), self._group, source)

    def _broadcast_in_step(self, weights: LossWeights) -> None:
        self.broadcast(weights.buffer_source)


def _refuse_max_norm(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{name or 'The model'} has a max_norm, which rewrites the rows that each rank looks up "
                "and so parts their replicas. Call weight.data.renorm_(2, 0, max_norm) after each step."
            )


def _is_strided(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.layout is torch.strided


def _broadcast(tensors: Sequence[Tensor], group: Group, source: int) -> None:
    small: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.nbytes < _MIN_SEPARATE_BYTES and tensor.is_contiguous():
            small.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor.data.view(-1))
        else:  # Of an expanded tensor, such as position ids, only what it stores.
            stored = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
            group.broadcast(tensor.data[stored], source)
    for parts in small.values():
        flat = torch.cat(parts)
        group.broadcast(flat, source)
        if group.rank != source:
            copy_all(parts, flat.split(list(map(len, parts))))
