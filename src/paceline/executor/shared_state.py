"""Keeps the fused parameters and their optimizer state in shared memory, whatever the user does to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.collectives.group import Group
from paceline.executor.layout import Layout, shaped_like
from paceline.kernels import updates
from paceline.shm.segment import Segment, aligned


class Member(NamedTuple):
    parameter: Tensor
    optimizer: Optimizer
    offset: int
    replica: Tensor
    address: int


class SharedState:
    """Each rank has a replica of the parameters; the state lies once. Each rank counts steps for itself.

    `optimizer.state` holds ordinary tensors that view this memory, so it saves and prints as usual.
    """

    def __init__(self, layout: Layout, optimizers: Sequence[Optimizer], group: Group) -> None:
        self._group = group
        self.nbytes = sum(bucket.nbytes for bucket in layout.buckets if bucket.is_fused)
        # Planes an odd number of lines apart do not compete for the same sets of the cache.
        self.plane = aligned(self.nbytes, 4096) + 1088
        self.replicas = group.allocate(f"replicas of {self.nbytes} bytes", self.nbytes, per_rank=True)
        self.planes = group.allocate("optimizer state", updates.MOST_STATES * self.plane)
        self.spacing = len(self.replicas) // group.size
        owners = {
            p: optimizer
            for optimizer in optimizers
            for entry in optimizer.param_groups
            for p in entry["params"]
        }
        self.members: list[Member] = []
        for index in layout.fused:
            parameter, offset = layout.parameters[index], layout.offsets[index]
            replica = _view(self.replicas, group.rank * self.spacing + offset, parameter)
            self.members.append(Member(parameter, owners[parameter], offset, replica, replica.data_ptr()))
        self.steps = np.zeros(len(self.members), np.float32)
        self._published: list[dict[str, Any]] = [{} for _ in self.members]
        self._is_new = True
        self.attach()

    def attach(self) -> None:
        """Move in the parameters that lie elsewhere, as after `p.data = ...` or `vector_to_parameters`."""
        for parameter, _, _, replica, address in self.members:
            if parameter.data_ptr() != address:
                parameter.data = replica.copy_(parameter.detach())

    def is_replaced(self) -> bool:
        """Whether the state is no longer what was published, as after `load_state_dict`."""
        for member, published in zip(self.members, self._published, strict=True):
            state = member.optimizer.state.get(member.parameter, ())
            if not state and published:
                return True
            for name, tensor in published.items():
                if state.get(name) is not tensor:
                    return True
            if state and not published and any(value is not None for value in state.values()):
                return True
        return self._is_new

    def adopt(self, states: Sequence[tuple[str | None, ...]]) -> None:
        """Called by all ranks: take over rank 0's `optimizer.state`. `states` names each member's planes."""
        for number, (member, names) in enumerate(zip(self.members, states, strict=True)):
            state = member.optimizer.state.get(member.parameter) or {}
            present = any(state.get(name) is not None for name in names)
            self.steps[number] = float(state.get("step", present))
            for plane, name in enumerate(names):
                given = state.get(name)
                if self._group.rank == 0 and name and not (given is None and self._is_new):
                    self._plane(member, plane).copy_(torch.zeros(()) if given is None else given)
            self._published[number] = {}
            if present:
                self.publish(number, names)
        self._is_new = False
        self._group.broadcast(torch.from_numpy(self.steps))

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
                member.parameter.data = member.replica.clone()
            state = member.optimizer.state.get(member.parameter, {})
            state.update(
                {name: tensor.clone() for name, tensor in published.items() if state.get(name) is tensor}
            )

    def _plane(self, member: Member, plane: int) -> Tensor:
        return _view(self.planes, plane * self.plane + member.offset, member.replica)


def _view(segment: Segment, offset: int, model: Tensor) -> Tensor:
    return shaped_like(segment.tensor(offset, [model.numel()], model.dtype), model)
