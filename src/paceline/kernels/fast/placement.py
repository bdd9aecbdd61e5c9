"""Lets a kernel write a weight's gradient straight into its slot in the executor's bucket, to save a copy.

The executor offers the slots with `gradients_into`. A kernel that may be computing a weight's gradient asks
`claim_slot` for its output, and autograd then adopts that tensor as the weight's `.grad`.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

import torch
from torch import Tensor

from paceline._torch.operators.running_node import RUNNING_NODE, accumulated_weight, is_engine_frame

_OWN_MODULES = "paceline.kernels."  # The frames between the dispatcher and a kernel are all in these.


class _BackwardPass:
    """The slots that are offered to one backward pass, and what is to be added to gradients after it."""

    def __init__(self, slots: Mapping[int, Tensor]) -> None:
        self.offered = slots
        self.unclaimed = dict(slots)
        self.additions: list[tuple[Tensor, Callable[[Tensor], object]]] = []


class _ThreadState(threading.local):
    """The backward pass that this thread is running. Outside `gradients_into` it has no slots."""

    current = _BackwardPass({})


_thread = _ThreadState()


@contextlib.contextmanager
def gradients_into(slots: Mapping[int, Tensor]) -> Iterator[Mapping[int, Tensor]]:
    """Offer `slots[id(parameter)]` as the memory of that parameter's gradient, to this thread's backward.

    A slot is written at most once, and only while the parameter has no gradient. Afterwards a `.grad` that
    does not lie in its slot is still right, and that slot's content means nothing. The `.grad` of these
    parameters is complete only when the block has ended.

    Yields:
        The slots that no kernel has claimed yet.
    """
    if not RUNNING_NODE.is_available:
        yield slots
        return
    outer = _thread.current
    current = _thread.current = _BackwardPass(slots)
    try:
        yield current.unclaimed
    finally:
        _thread.current = outer
    for parameter, add in current.additions:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        add(parameter.grad)


def claim_slot(shape: tuple[int, ...], dtype: torch.dtype, inner_size: int | None = None) -> Tensor | None:
    """The contiguous slot for the calling kernel's result, if that result is a weight's first gradient.

    Args:
        shape: That of the result.
        dtype: That of the result.
        inner_size: For a matrix product, the length of its sums.
    """
    current = _thread.current
    weight = _weight_with_slot(current.unclaimed, shape, dtype, inner_size)
    if weight is None or weight.grad is not None:
        return None
    return current.unclaimed.pop(id(weight)).detach()


def defer_addition(shape: tuple[int, ...], dtype: torch.dtype, add: Callable[[Tensor], object]) -> bool:
    """If the running node's weight has a dense gradient already, call `add(gradient)` after the pass.

    Returns whether it will be called. The kernel must then return no gradient for the weight.
    """
    current = _thread.current
    weight = _weight_with_slot(current.offered, shape, dtype, None)
    if weight is None:
        return False
    if weight.grad is None:  # A claimed slot becomes `.grad` only when all its terms have been computed.
        has_dense_gradient = id(weight) not in current.unclaimed
    else:
        has_dense_gradient = not weight.grad.is_sparse
    if has_dense_gradient:
        current.additions.append((weight, add))
    return has_dense_gradient


def _weight_with_slot(
    slots: Mapping[int, Tensor], shape: tuple[int, ...], dtype: torch.dtype, inner_size: int | None
) -> Tensor | None:
    """The running node's weight, if it has such a slot and nothing but its `.grad` will see the result."""
    if not slots or torch.is_grad_enabled():
        return None
    weight = accumulated_weight(inner_size)
    slot = slots.get(id(weight))
    if slot is None or slot.shape != shape or slot.dtype is not dtype or not slot.is_contiguous():
        return None
    return weight if _called_by_engine() else None


def _called_by_engine() -> bool:
    """Whether the node itself called the kernel, with no user's Python code in between.

    Hooks and a checkpoint's second forward pass also run under the node, and may keep what they compute.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_OWN_MODULES):
        frame = frame.f_back
    return frame is not None and is_engine_frame(frame)
