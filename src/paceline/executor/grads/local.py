"""This rank's gradients during a step: in their slots of the buckets, or set aside if they fit none."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from paceline.collectives.group import Group
from paceline.executor.grads.buckets import Bucket, Layout, shaped_like
from paceline.kernels.fast.placement import gradients_into

# A rank's mark for a parameter. A gradient set aside is dense, or has (mark >> 2) sparse dimensions.
IN_SLOT, ASIDE = 1, 2
# A gradient this large is written to its slot or moves there at once, so that they never all exist twice.
_EAGER_BYTES = 1 << 19


class Gradients:
    """Between backward passes `.grad` is None, so that nothing but the executor adds to a step."""

    def __init__(self, layout: Layout, group: Group, gpu: torch.device | None = None) -> None:
        self.layout, self.parameters = layout, layout.parameters
        self.memory = (
            torch.empty(layout.nbytes, dtype=torch.uint8, device=gpu)
            if gpu
            else group.shared_empty([layout.nbytes], torch.uint8)
        )
        if gpu or not group.shares_memory:
            self.memory.zero_()
        self.slots = {index: self.slot_in(self.memory, index) for index in layout.offsets}
        self._addresses = {index: slot.data_ptr() for index, slot in self.slots.items()}
        self._large = [index for index, slot in self.slots.items() if slot.nbytes >= _EAGER_BYTES]
        self._offers = {id(self.parameters[index]): self.slots[index] for index in self._large}
        self._fused = set(layout.fused)
        self.marks = np.zeros(len(self.parameters), np.uint8)
        self.aside: dict[int, Tensor] = {}
        self.hooked: list[int] = []

    def slot_in(self, memory: Tensor, index: int) -> Tensor:
        """A parameter's place in bytes that are laid out like the gradients."""
        parameter = self.parameters[index]
        return shaped_like(
            memory[self.layout.offsets[index] :][: parameter.nbytes].view(parameter.dtype), parameter
        )

    def held(self) -> list[int]:
        """The parameters whose slots hold a gradient."""
        return (self.marks & IN_SLOT).nonzero()[0].tolist()

    def collect(
        self,
        backward: Callable[[], None],
        matters: bool,
        ready: Callable[[Bucket], None] | None = None,
        moved: Callable[[], None] | None = None,
    ) -> None:
        """Run a backward pass, and add its gradients to the step's if it `matters`.

        `ready` hears of a bucket as soon as all its gradients are in. One that comes after that is set aside.
        Before that, `moved` is called after each of them has been put in its slot.
        """
        sealed: set[int] = set()
        self.hooked = [
            i for i, p in enumerate(self.parameters) if p._backward_hooks or p._post_accumulate_grad_hooks
        ]
        try:
            with contextlib.ExitStack() as stack:
                for index in self.hooked:
                    _withhold_hooks(self.parameters[index], stack)
                for index in self.held() if matters else ():
                    self.parameters[index].grad = self.slots[index]
                if matters and ready:
                    self._watch(stack, self.slots, self._sealer(sealed, ready, moved))
                elif matters and self._large:
                    # A slot that a kernel took may hold a part that autograd has yet to add.
                    free = stack.enter_context(gradients_into(self._offers))
                    self._watch(
                        stack, self._large, lambda index, p: self._move(index, p) if id(p) in free else None
                    )
                backward()
            if matters:
                self._take_all(sealed)
        finally:
            self.forget_grads()

    def scale(self, factor: float) -> None:
        for gradient in (*map(self.slots.__getitem__, self.held()), *self.aside.values()):
            gradient.mul_(factor)

    def fill(self, bucket: Bucket) -> None:
        """Zero the slots that have no gradient, so that the bucket can be summed whole."""
        for index in bucket.members:
            if not self.marks[index] & IN_SLOT:
                self.slots[index].zero_()

    def forget_grads(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def clear(self) -> None:
        self.marks[:], self.aside = 0, {}

    def run_hooks(self, index: int, gradient: Tensor) -> Tensor | None:
        """Show a parameter's hooks the joint gradient, as one process would, and return what they leave."""
        parameter, gradient = self.parameters[index], gradient.clone()
        for hook in list((parameter._backward_hooks or {}).values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        parameter.grad = gradient
        for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
            hook(parameter)
        left, parameter.grad = parameter.grad, None
        return left

    def _watch(
        self, stack: contextlib.ExitStack, indices: Iterable[int], react: Callable[[int, Tensor], None]
    ) -> None:
        for index in indices:
            if self.parameters[index].requires_grad:
                stack.enter_context(
                    self.parameters[index].register_post_accumulate_grad_hook(partial(react, index))
                )

    def _move(self, index: int, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is not None and not gradient.is_sparse and gradient.data_ptr() != self._addresses[index]:
            parameter.grad = self.slots[index].copy_(gradient)

    def _sealer(
        self, sealed: set[int], ready: Callable[[Bucket], None], moved: Callable[[], None] | None
    ) -> Callable[[int, Tensor], None]:
        missing = {
            bucket: sum(self.parameters[i].requires_grad for i in bucket.members)
            for bucket in self.layout.buckets
        }
        buckets = {index: bucket for bucket in missing for index in bucket.members}

        def seal(index: int, parameter: Tensor) -> None:
            if index in sealed or parameter.grad is None or parameter.grad.is_sparse:
                return
            self._move(index, parameter)
            parameter.grad = None
            self.marks[index] |= IN_SLOT
            sealed.add(index)
            if moved:
                moved()
            missing[buckets[index]] -= 1
            if not missing[buckets[index]]:
                ready(buckets[index])

        return seal

    def _take_all(self, sealed: set[int]) -> None:
        slots, gradients, filled = [], [], []
        for index, parameter in enumerate(self.parameters):
            gradient = parameter.grad
            if gradient is None:
                continue
            if gradient.is_sparse and index in self._fused:
                gradient = gradient.to_dense()
            if gradient.is_sparse or index in sealed or index not in self.slots:
                self._set_aside(index, gradient)
                continue
            filled.append(index)
            if gradient.data_ptr() != self._addresses[index]:
                slots.append(self.slots[index])
                gradients.append(gradient)
        self.marks[filled] |= IN_SLOT
        if slots:
            torch._foreach_copy_(slots, gradients)

    def _set_aside(self, index: int, gradient: Tensor) -> None:
        if (earlier := self.aside.get(index)) is not None:
            gradient = gradient + earlier if earlier.is_sparse else earlier + gradient
        self.aside[index] = gradient
        self.marks[index] = (
            self.marks[index] & IN_SLOT | ASIDE | (gradient.sparse_dim() << 2 if gradient.is_sparse else 0)
        )


def _withhold_hooks(parameter: Tensor, stack: contextlib.ExitStack) -> None:
    for hooks in filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)):
        stack.callback(hooks.update, dict(hooks))
        hooks.clear()
