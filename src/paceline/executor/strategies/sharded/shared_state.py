"""Keeps the fused parameters and their optimizer state in shared memory, whatever the user does to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.collectives.group import Group
from paceline.executor.grads.buckets import Layout, shaped_like
from paceline.executor.optimizers import parameters_of
from paceline.kernels.optim import rules
from paceline.shm.segment import Segment, aligned

_VIEWS_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class Member(NamedTuple):
    parameter: Tensor
    optimizer: Optimizer
    offset: int
    replica: Tensor
    address: int


class SharedState:
    """Each rank has a replica of the parameters and counts steps for itself; the state lies once a host.

    `optimizer.state` holds ordinary tensors that view this memory, so it saves and prints as usual.
    """

    def __init__(self, layout: Layout, optimizers: Sequence[Optimizer], group: Group) -> None:
        self._group = group
        self.nbytes = sum(bucket.nbytes for bucket in layout.buckets if bucket.is_fused)
        # Planes an odd number of lines apart do not compete for the same sets of the cache.
        self.plane = aligned(self.nbytes, 4096) + 1088
        self.replicas = group.allocate(f"replicas of {self.nbytes} bytes", self.nbytes, per_rank=True)
        self.planes = group.allocate("optimizer state", rules.MAX_STATES * self.plane)
        self.spacing = len(self.replicas) // len(group.neighbours)
        owners = {p: optimizer for optimizer in optimizers for p in parameters_of([optimizer])}
        self.members: list[Member] = []
        for index in layout.fused:
            parameter, offset = layout.parameters[index], layout.offsets[index]
            replica = _view(
                self.replicas, group.neighbours.index(group.rank) * self.spacing + offset, parameter
            )
            self.members.append(Member(parameter, owners[parameter], offset, replica, replica.data_ptr()))
        self.steps = np.zeros(len(self.members), np.float32)
        self._published: list[dict[str, Any]] = [{} for _ in self.members]
        self._versions: dict[Tensor, int] = {}
        self._is_new = True
        self.attach()

    def attach(self) -> bool:
        """Move in the parameters that lie elsewhere, as after `p.data = ...`. Return whether any did."""
        strayed = [member for member in self.members if member.parameter.data_ptr() != member.address]
        for member in strayed:
            _move(
                member.parameter, _view(self.replicas, member.address - self.replicas.address, member.replica)
            )
        return bool(strayed)

    def inspect(self) -> tuple[bool, bool]:
        """Whether the state was replaced, as by `load_state_dict`; and whether this rank edited it in place.

        Clearing it in place is no edit: that gives the same however many ranks do it.
        """
        is_replaced, is_edited = self._is_new, False
        for member, published in zip(self.members, self._published, strict=True):
            state: Any = member.optimizer.state.get(member.parameter) or {}
            if state and not published:
                is_replaced |= any(value is not None for value in state.values())
            for name, tensor in published.items():
                if state.get(name) is not tensor:
                    is_replaced = True
                elif tensor._version and name != "step":
                    is_edited |= tensor._version != self._versions.get(tensor) and bool(tensor.any())
                    self._versions[tensor] = tensor._version
        return is_replaced, is_edited

    def adopt(self, states: Sequence[tuple[str | None, ...]]) -> None:
        """Called by all ranks: take over rank 0's `optimizer.state`. `states` names each member's planes."""
        is_written = torch.zeros(len(self.members), rules.MAX_STATES, dtype=torch.bool)
        for number, (member, names) in enumerate(zip(self.members, states, strict=True)):
            state = member.optimizer.state.get(member.parameter) or {}
            present = any(state.get(name) is not None for name in names)
            self.steps[number] = float(state.get("step", present))
            initial = member.optimizer.defaults.get("initial_accumulator_value", 0)  # Adagrad's.
            for plane, name in enumerate(names):
                given = state.get(name)
                if self._group.rank == 0 and name and (given is not None or initial or not self._is_new):
                    target = self._plane(member, plane)
                    target.fill_(initial) if given is None else target.copy_(given)
                    is_written[number, plane] = True
            self._published[number] = {}
            if present:
                self.publish(number, names)
        self._group.broadcast(torch.from_numpy(self.steps))
        if not self._group.shares_memory:
            self._group.broadcast(is_written)
            for number, plane in is_written.nonzero().tolist():
                self._group.broadcast(self._plane(self.members[number], plane))
        self._is_new = False
        self._versions.clear()

    def publish(self, number: int, names: tuple[str | None, ...]) -> None:
        """Show a member's state in its optimizer, as PyTorch does from its first gradient on."""
        member, published = self.members[number], self._published[number]
        if not any(names):
            return
        if "step" not in published and not isinstance(member.optimizer, torch.optim.SGD):
            published["step"] = torch.from_numpy(self.steps[number:][:1].reshape(()))
        for plane, name in enumerate(names):
            if name and name not in published:
                published[name] = self._plane(member, plane)
        member.optimizer.state[member.parameter].update(published)

    def release(self) -> None:
        """Give this rank private copies of whatever still lies here."""
        for member, published in zip(self.members, self._published, strict=True):
            if member.parameter.data_ptr() == member.address:
                _move(member.parameter, torch.empty_like(member.replica))
            state = member.optimizer.state.get(member.parameter, {})
            state.update(
                {name: tensor.clone() for name, tensor in published.items() if state.get(name) is tensor}
            )

    def _plane(self, member: Member, plane: int) -> Tensor:
        return _view(self.planes, plane * self.plane + member.offset, member.replica)


def would_strand_views(parameters: Sequence[Tensor]) -> bool:
    """Whether moving these would leave views of them behind, which only an older torch makes us do."""
    return not _VIEWS_CAN_MOVE and any(_has_views(p) for p in parameters if not p.is_sparse)


def _has_views(parameter: Tensor) -> bool:
    """Whether its storage has a user besides the parameter and the storage's own Python object."""
    return torch._C._storage_Use_Count(parameter.untyped_storage()._cdata) > 2


def _move(parameter: Tensor, target: Tensor) -> None:
    """Put a parameter in `target`'s memory. Views of it, such as those in a kept `state_dict`, move along."""
    target.copy_(parameter.detach())
    old: Any = parameter.untyped_storage()
    new = target.untyped_storage()
    if _VIEWS_CAN_MOVE and _has_views(parameter) and old.nbytes() == new.nbytes():
        old._swap_data_ptr_(new)
        if not new.resizable():  # Then a NumPy array may still point at the memory that it now holds.
            vars(old).setdefault("_paceline_kept", []).append(new)
    else:
        parameter.data = target


def _view(segment: Segment, offset: int, model: Tensor) -> Tensor:
    return shaped_like(segment.tensor(offset, [model.numel()], model.dtype), model)
