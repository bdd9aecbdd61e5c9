"""This rank's gradients during a step: in their slots of the buckets, or set aside if they fit none."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline._torch.tensors import copy_all
from paceline._torch.training import grad_hooks
from paceline.collectives.group import Group
from paceline.executor.grads.buckets import Bucket, BucketLayout, shaped_like
from paceline.kernels.fast.placement import gradients_into

# A parameter's flags say where this rank has its gradient, and are 0 if it has none: DDP's `local_used_map`.
IN_SLOT = 1
ASIDE = 2
SPARSE_DIMS_SHIFT = 2  # The bits from here up count the sparse dimensions of a gradient that is set aside.

# A gradient this large is written to its slot or moves there at once, so that they never all exist twice.
_LARGE_BYTES = 1 << 19


class BucketListener(NamedTuple):
    """What to call during a backward pass that overlaps the all-reduce of its buckets."""

    on_gradient: Callable[[], None]  # After each gradient is put in its slot.
    on_bucket: Callable[[Bucket], None]  # After a bucket's last one.


class LocalGradients:
    """Collects this rank's gradients from a step's backward passes. All ranks of `group` make it.

    Between passes `.grad` is None, so that nothing but the executor adds to a step.

    Attributes:
        memory: The buckets' bytes. On a CPU, the host's other ranks can read them.
        slots: Each parameter's view of `memory`, by its index.
        aside: Gradients that are sparse, have no slot, or came after their bucket's all-reduce began.
        flags: For each parameter, where its gradient is.
        hooked: The parameters that had hooks in the last pass. Those run later, on the joint gradient.
    """

    def __init__(self, layout: BucketLayout, group: Group, gpu: torch.device | None = None) -> None:
        self.layout = layout
        self.parameters = layout.parameters
        if gpu:
            self.memory = torch.empty(layout.nbytes, dtype=torch.uint8, device=gpu)
        else:
            self.memory = group.shared_empty([layout.nbytes], torch.uint8)
        if gpu or not group.shares_memory:
            self.memory.zero_()
        self.slots = {index: self.slot_in(self.memory, index) for index in layout.offsets}
        self.aside: dict[int, Tensor] = {}
        self.flags = np.zeros(len(self.parameters), np.uint8)
        self.hooked: list[int] = []
        self._addresses = {index: slot.data_ptr() for index, slot in self.slots.items()}
        self._large = [index for index, slot in self.slots.items() if slot.nbytes >= _LARGE_BYTES]
        self._large_slots = {id(self.parameters[index]): self.slots[index] for index in self._large}
        self._fused = set(layout.fused)

    def slot_in(self, memory: Tensor, index: int) -> Tensor:
        """A parameter's place in bytes that are laid out like the gradients."""
        parameter = self.parameters[index]
        start = self.layout.offsets[index]
        return shaped_like(memory[start : start + parameter.nbytes].view(parameter.dtype), parameter)

    def collect(
        self, backward: Callable[[], None], contributes: bool, listener: BucketListener | None = None
    ) -> None:
        """Run a backward pass, and add its gradients to the step's if it `contributes`.

        A pass that does not contribute still runs, since it may hold collectives that other ranks wait for.
        """
        sealed: set[int] = set()  # The slots that an all-reduce may be reading.
        self.hooked = grad_hooks.find_hooked(self.parameters)
        try:
            with ExitStack() as stack:
                for index in self.hooked:
                    grad_hooks.suspend(self.parameters[index], stack)
                if contributes:
                    for index in self._filled_slots():
                        self.parameters[index].grad = self.slots[index]
                    if listener:
                        self._add_hooks(stack, self.slots, self._sealing_hook(sealed, listener))
                    elif self._large:
                        self._place_large_gradients(stack)
                backward()
            if contributes:
                self._take_from_parameters(sealed)
        finally:
            self.clear_grad_attributes()

    def scale(self, factor: float) -> None:
        """Multiply the gradients collected so far."""
        for index in self._filled_slots():
            self.slots[index].mul_(factor)
        for gradient in self.aside.values():
            gradient.mul_(factor)

    def zero_empty_slots(self, bucket: Bucket) -> None:
        """Zero the slots that have no gradient, so that the bucket can be summed whole."""
        for index in bucket.members:
            if not self.flags[index] & IN_SLOT:
                self.slots[index].zero_()

    def copy_from(self, other: "LocalGradients") -> None:
        """Take over the gradients of the same parameters in another layout."""
        self.aside = other.aside
        self.flags[:] = other.flags
        for index in self._filled_slots():
            self.slots[index].copy_(other.slots[index])

    def clear_grad_attributes(self) -> None:
        """Set each parameter's `.grad` to None."""
        for parameter in self.parameters:
            parameter.grad = None

    def clear(self) -> None:
        """Forget the gradients collected so far."""
        self.flags[:] = 0
        self.aside = {}

    def _filled_slots(self) -> list[int]:
        return [index for index, flag in enumerate(self.flags.data) if flag & IN_SLOT]

    def _add_hooks(
        self, stack: ExitStack, indices: Iterable[int], hook: Callable[[int, Tensor], None]
    ) -> None:
        for index in indices:
            parameter = self.parameters[index]
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(hook, index)))

    def _move_to_slot(self, index: int, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is not None and not gradient.is_sparse and gradient.data_ptr() != self._addresses[index]:
            parameter.grad = self.slots[index].copy_(gradient)

    def _place_large_gradients(self, stack: ExitStack) -> None:
        """Let the fast kernels write large gradients straight to their slots, and move the others there."""
        unclaimed = stack.enter_context(gradients_into(self._large_slots))

        def move(index: int, parameter: Tensor) -> None:
            # A slot that a kernel has claimed may hold a part that autograd has yet to add.
            if id(parameter) in unclaimed:
                self._move_to_slot(index, parameter)

        self._add_hooks(stack, self._large, move)

    def _sealing_hook(self, sealed: set[int], listener: BucketListener) -> Callable[[int, Tensor], None]:
        """A hook that puts each gradient in its slot, and tells `listener` when a bucket is complete."""
        buckets = self.layout.buckets
        missing = {
            bucket: sum(self.parameters[i].requires_grad for i in bucket.members) for bucket in buckets
        }
        bucket_of = {index: bucket for bucket in buckets for index in bucket.members}

        def seal(index: int, parameter: Tensor) -> None:
            if index in sealed or parameter.grad is None or parameter.grad.is_sparse:
                return
            self._move_to_slot(index, parameter)
            parameter.grad = None
            self.flags[index] |= IN_SLOT
            sealed.add(index)
            listener.on_gradient()
            bucket = bucket_of[index]
            missing[bucket] -= 1
            if not missing[bucket]:
                listener.on_bucket(bucket)

        return seal

    def _take_from_parameters(self, sealed: set[int]) -> None:
        """Move what the pass has left in `.grad` to the slots, or set it aside."""
        flags = self.flags.data  # Indexing the array with a list takes microseconds.
        targets = []
        sources = []
        for index, parameter in enumerate(self.parameters):
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse and index in self._fused:
                gradient = gradient.to_dense()
            if gradient.is_sparse or index in sealed or index not in self.slots:
                self._set_aside(index, gradient)
                continue
            flags[index] |= IN_SLOT
            if gradient.data_ptr() != self._addresses[index]:
                targets.append(self.slots[index])
                sources.append(gradient)
        if targets:
            copy_all(targets, sources)

    def _set_aside(self, index: int, gradient: Tensor) -> None:
        earlier = self.aside.get(index)
        if earlier is not None:
            gradient = add_gradients(earlier, gradient)
        self.aside[index] = gradient
        sparse_dims = gradient.sparse_dim() if gradient.is_sparse else 0
        self.flags[index] = (self.flags[index] & IN_SLOT) | ASIDE | (sparse_dims << SPARSE_DIMS_SHIFT)


def add_gradients(earlier: Tensor, later: Tensor) -> Tensor:
    """Their sum, in `earlier`'s memory if that is dense. PyTorch adds no dense tensor to a sparse one."""
    return later + earlier if earlier.is_sparse else earlier.add_(later)
