"""Keeps the fused parameters and their optimizer state in shared memory, whatever the program does."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline._torch import tensors
from paceline.collectives.group import Group
from paceline.executor.grads.buckets import BucketLayout, shaped_like
from paceline.executor.optimizers import parameters_of
from paceline.kernels.optim.base import MAX_STATE_BUFFERS, StateNames
from paceline.kernels.optim.registry import rule_of
from paceline.shm.segment import Segment, aligned

# Buffers an odd number of cache lines apart do not compete for the same sets of the cache.
_BUFFER_SKEW = 17 * 64

_VALUES = operator.methodcaller("values")


class FusedParameter(NamedTuple):
    """A parameter, and its place in shared memory."""

    parameter: Tensor
    optimizer: Optimizer
    offset: int  # In a replica, and in each buffer of state.
    replica: Tensor  # This rank's.
    address: int  # Of `replica`.


class SharedState:
    """A replica of the fused parameters for each rank, and one copy of their optimizer state for the host.

    `optimizer.state` holds ordinary tensors that view this memory, so it saves and prints as usual. Each rank
    counts the parameters' `steps` for itself. All ranks of `group` make it.
    """

    def __init__(self, layout: BucketLayout, optimizers: Sequence[Optimizer], group: Group) -> None:
        self._group = group
        nbytes = sum(bucket.nbytes for bucket in layout.buckets if bucket.is_fused)
        self.replicas = group.allocate(f"replicas of {nbytes} bytes", nbytes, per_rank=True)
        self.replica_stride = len(self.replicas) // len(group.local_ranks)
        self.buffer_stride = aligned(nbytes, 4096) + _BUFFER_SKEW
        self.buffers = group.allocate("optimizer state", MAX_STATE_BUFFERS * self.buffer_stride)
        own_start = group.local_ranks.index(group.rank) * self.replica_stride
        owners = {p: optimizer for optimizer in optimizers for p in parameters_of([optimizer])}
        self.parameters: list[FusedParameter] = []
        for index in layout.fused:
            parameter = layout.parameters[index]
            offset = layout.offsets[index]
            replica = _view(self.replicas, own_start + offset, parameter)
            fused = FusedParameter(parameter, owners[parameter], offset, replica, replica.data_ptr())
            self.parameters.append(fused)
        self.steps = np.zeros(len(self.parameters), np.float32)
        self._published: list[dict[str, Tensor]] = [{} for _ in self.parameters]
        self._versions: dict[Tensor, int] = {}
        self._is_new = True
        self._published_buffers: list[Tensor] = []
        self._optimizers = list(dict.fromkeys(fused.optimizer for fused in self.parameters))
        self._seen: list[Any] = [None]  # The values of the optimizers' state, if it was as published.
        self.attach()

    def attach(self) -> bool:
        """Move in the parameters that lie elsewhere, as after `p.data = ...`. Return whether any did."""
        elsewhere = [fused for fused in self.parameters if fused.parameter.data_ptr() != fused.address]
        for fused in elsewhere:
            _move(fused.parameter, _view(self.replicas, fused.address - self.replicas.address, fused.replica))
        return bool(elsewhere)

    def inspect(self) -> tuple[bool, bool]:
        """Whether the state was replaced, as by `load_state_dict`; and whether this rank edited it in place.

        Clearing it in place is no edit: that gives the same however many ranks do it.
        """
        states = itertools.chain.from_iterable([optimizer.state.values() for optimizer in self._optimizers])
        values = list(itertools.chain.from_iterable(map(_VALUES, states)))
        is_as_before = len(values) == len(self._seen) and all(map(operator.is_, values, self._seen))
        is_replaced = self._is_new or not (is_as_before or self._is_published())
        self._seen = [None] if is_replaced else values
        buffers = self._published_buffers
        is_edited = False
        versions = tensors.versions(buffers)
        if any(versions):
            for tensor, version in zip(buffers, versions, strict=True):
                is_edited |= version != self._versions.get(tensor, 0) and bool(tensor.any())
                self._versions[tensor] = version
        return is_replaced, is_edited

    def adopt(self, state_names: Sequence[StateNames]) -> None:
        """Take over rank 0's `optimizer.state`, given each parameter's names. All ranks call it."""
        is_written = torch.zeros(len(self.parameters), MAX_STATE_BUFFERS, dtype=torch.bool)
        self._published_buffers = []
        for row, (fused, names) in enumerate(zip(self.parameters, state_names, strict=True)):
            state = fused.optimizer.state.get(fused.parameter) or {}
            has_state = any(state.get(name) is not None for name in names)
            self.steps[row] = float(state.get("step", has_state))
            for number, name in enumerate(names):
                if name and self._group.rank == 0:
                    is_written[row, number] = self._write_buffer(fused, number, state.get(name))
            self._published[row] = {}
            if has_state:
                self.publish(row, names)
        self._group.broadcast(torch.from_numpy(self.steps))
        if not self._group.shares_memory:
            self._group.broadcast(is_written)
            for row, number in is_written.nonzero().tolist():
                self._group.broadcast(self._buffer(self.parameters[row], number))
        self._is_new = False
        self._versions.clear()
        self._seen = [None]

    def publish(self, row: int, names: StateNames) -> None:
        """Show a parameter's state in its optimizer, as PyTorch does from its first gradient on."""
        if not any(names):
            return
        fused = self.parameters[row]
        published = self._published[row]
        if "step" not in published and rule_of(fused.optimizer).has_step:
            published["step"] = torch.from_numpy(self.steps[row : row + 1].reshape(()))
        for number, name in enumerate(names):
            if name and name not in published:
                published[name] = self._buffer(fused, number)
                self._published_buffers.append(published[name])
        fused.optimizer.state[fused.parameter].update(published)
        self._seen = [None]

    def release(self) -> None:
        """Give this rank private copies of whatever still lies here."""
        for fused, published in zip(self.parameters, self._published, strict=True):
            if fused.parameter.data_ptr() == fused.address:
                _move(fused.parameter, torch.empty_like(fused.replica))
            state = fused.optimizer.state.get(fused.parameter, {})
            for name, tensor in published.items():
                if state.get(name) is tensor:
                    state[name] = tensor.clone()

    def _is_published(self) -> bool:
        """Whether the optimizers hold just what `publish` has shown them."""
        for fused, published in zip(self.parameters, self._published, strict=True):
            state: Any = fused.optimizer.state.get(fused.parameter) or {}
            if not published and any(value is not None for value in state.values()):
                return False
            if any(state.get(name) is not tensor for name, tensor in published.items()):
                return False
        return True

    def _write_buffer(self, fused: FusedParameter, number: int, given: Tensor | None) -> bool:
        """Set a buffer to `given` or to its initial value. Return False if it needed no writing."""
        initial = rule_of(fused.optimizer).initial_state(fused.optimizer.defaults)
        if given is not None:
            self._buffer(fused, number).copy_(given)
        elif initial or not self._is_new:  # New memory is zero, and takes no room until it is written.
            self._buffer(fused, number).fill_(initial)
        else:
            return False
        return True

    def _buffer(self, fused: FusedParameter, number: int) -> Tensor:
        return _view(self.buffers, number * self.buffer_stride + fused.offset, fused.replica)


def can_share(parameters: Sequence[Tensor]) -> bool:
    """Whether these can move to shared memory with all their views, and edits of their state be seen."""
    if not tensors.VERSION_COUNTER.is_available:
        return False
    has_views = any(tensors.may_have_aliases(p) for p in parameters if not p.is_sparse)
    return not has_views or tensors.STORAGE_SWAP.is_available


def _move(parameter: Tensor, target: Tensor) -> None:
    """Put a parameter in `target`'s memory. Views of it, such as those in a kept `state_dict`, move along."""
    target.copy_(parameter.detach())
    old = parameter.untyped_storage()
    new = target.untyped_storage()
    can_swap = tensors.STORAGE_SWAP.problem is None and old.nbytes() == new.nbytes()
    if can_swap and tensors.may_have_aliases(parameter):
        tensors.swap_memory(old, new)
        if not new.resizable():  # Then a NumPy array may still point at the memory that it now holds.
            vars(old).setdefault("_paceline_kept", []).append(new)
    else:
        parameter.data = target


def _view(segment: Segment, offset: int, like: Tensor) -> Tensor:
    return shaped_like(segment.tensor(offset, [like.numel()], like.dtype), like)
