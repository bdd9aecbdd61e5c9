"""Copies one rank's tensors to the others: the model at the start, and buffers that stand for one share."""

import hashlib
from collections.abc import Iterable, Sequence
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


def broadcast_model(model: nn.Module, others: Sequence[Tensor], group: Group) -> None:
    """Give every rank the values of rank 0's model, and of `others` that its optimizers train.

    Raises:
        MismatchError: The ranks' models differ in a tensor's name, dtype, shape or strides.
        ValueError: The model cannot be replicated.
    """
    named: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    known = set(named.values())
    named |= {f"optimizer parameter {number}": p for number, p in enumerate(others) if p not in known}
    for name, tensor in named.items():
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialised: run one batch through the lazy modules first.")
        if not (tensor.is_cpu or gpu.holds(tensor)):
            raise ValueError(f"Models train on CPUs and on CUDA GPUs, but {name} is on {tensor.device}.")
    strided = {name: tensor for name, tensor in named.items() if is_strided(tensor)}
    layouts = {
        name: f"{dtype_name(tensor.dtype)}{list(tensor.shape)}, strides {list(tensor.stride())}"
        for name, tensor in strided.items()
    }
    agree_on_items(group, layouts, "Every rank must build the same model.")
    if group.size > 1:
        copy_from(0, list(strided.values()), group)


class BufferBroadcaster:
    """Copies these modules' own buffers, such as local batch norm's statistics, from one rank to all."""

    def __init__(self, modules: Iterable[nn.Module], group: Group) -> None:
        self._read_buffers = buffer_reader(modules)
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
        specs = [(buffer.dtype, buffer.shape) if is_strided(buffer) else () for buffer in buffers]
        if specs != self._specs:
            self._specs = specs
            self._barrier_name = f"buffers {hashlib.sha256(repr(specs).encode()).hexdigest()[:8]}"
        try:
            self._group.barrier(self._barrier_name)  # It compares the names, and so the specs.
        except MismatchError:
            by_buffer = zip(*gather_json(self._group, list(map(repr, specs))), strict=False)
            pairs = zip(buffers, by_buffer, strict=False)
            buffers = [buffer for buffer, by_rank in pairs if len(set(by_rank)) == 1]
        copy_from(source, list(filter(is_strided, buffers)), self._group)

    def _broadcast_in_step(self, weights: LossWeights) -> None:
        self.broadcast(weights.buffer_source)


def is_strided(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Whether there is a tensor, and it is not sparse."""
    return tensor is not None and tensor.layout is torch.strided


def stored_part(tensor: Tensor) -> Tensor:
    """A view outside autograd. Of an expanded tensor, such as position ids, it has only what that stores."""
    return tensor.data[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def copy_from(source: int, tensors: Sequence[Tensor], group: Group) -> None:
    """Give strided tensors the values that they have on rank `source`. All ranks call it."""
    small: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
    for tensor in tensors:
        if tensor.nbytes < _MIN_SEPARATE_BYTES and tensor.is_contiguous():
            small.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor.data.view(-1))
        else:
            group.broadcast(stored_part(tensor), source)
    for parts in small.values():
        flat = torch.cat(parts)
        group.broadcast(flat, source)
        if group.rank != source:
            copy_all(parts, flat.split(list(map(len, parts))))
