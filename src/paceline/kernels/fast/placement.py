"""Lets a kernel write a parameter's gradient straight to where the executor wants it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_ENGINE = torch.autograd.graph._engine_run_backward.__code__
# For each kind of autograd node, the edge that leads to its weight.
_PRODUCT_EDGES = {"AddmmBackward0": 2, "MmBackward0": 1}
_OTHER_EDGES = {"ConvolutionBackward0": 1, "EmbeddingBackward0": 0}


class _Pass:
    """The slots that are offered to one backward pass, and what is to be added to gradients after it."""

    def __init__(self, slots: Mapping[int, Tensor]) -> None:
        self.offered = slots
        self.free = dict(slots)
        self.additions: list[tuple[Tensor, Callable[[Tensor], object]]] = []


class _Thread(threading.local):
    current = _Pass({})


_thread = _Thread()


@contextlib.contextmanager
def gradients_into(slots: Mapping[int, Tensor]) -> Iterator[Mapping[int, Tensor]]:
    """Offer `slots[id(parameter)]` as the memory of that parameter's gradient, to this thread's backward.

    A slot is written at most once, and only while the parameter has no gradient. Afterwards a `.grad` that
    does not lie in its slot is still right, and that slot's content means nothing. The `.grad` of these
    parameters is complete only when the block has ended.

    Yields the slots that no kernel has taken yet.
    """
    outer = _thread.current
    current = _thread.current = _Pass(slots)
    try:
        yield current.free
    finally:
        _thread.current = outer
    for parameter, add in current.additions:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        add(parameter.grad)


def claim(shape: tuple[int, ...], dtype: torch.dtype, depth: int | None = None) -> Tensor | None:
    """The contiguous slot for the weight gradient that the running autograd node is asking for, if any.

    A product's node asks for two products, and `depth`, their inner length, tells which one this is.
    """
    current = _thread.current
    parameter = _weight(current.free, shape, dtype, depth)
    if parameter is None or parameter.grad is not None:
        return None
    return current.free.pop(id(parameter)).detach()


def add_later(shape: tuple[int, ...], dtype: torch.dtype, add: Callable[[Tensor], object]) -> bool:
    """If the running node's weight has a dense gradient already, call `add(gradient)` after the pass.

    Returns whether it will be called. The node must then give no gradient for its weight.
    """
    current = _thread.current
    parameter = _weight(current.offered, shape, dtype, None)
    if parameter is None:
        return False
    is_dense = id(parameter) not in current.free if parameter.grad is None else not parameter.grad.is_sparse
    if is_dense:
        current.additions.append((parameter, add))
    return is_dense


def _weight(
    slots: Mapping[int, Tensor], shape: tuple[int, ...], dtype: torch.dtype, depth: int | None
) -> Tensor | None:
    """The running node's weight, if it has such a slot and nothing but its `.grad` will see the result."""
    if not slots or torch.is_grad_enabled():
        return None
    node: Any = torch._C._current_autograd_node()
    edge = (_OTHER_EDGES if depth is None else _PRODUCT_EDGES).get(type(node).__name__)
    if edge is None or (depth is not None and depth == node._saved_mat2_sym_sizes[1]):
        return None
    leaf = node.next_functions[edge][0]
    if depth is not None and type(leaf).__name__ == "TBackward0":
        leaf = leaf.next_functions[0][0]
    parameter: Any = getattr(leaf, "variable", None)
    slot = slots.get(id(parameter))
    if slot is None or slot.shape != shape or slot.dtype is not dtype or not slot.is_contiguous():
        return None
    return parameter if not parameter._backward_hooks and _accumulates(leaf) and _called_by_engine() else None


def _accumulates(leaf: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(leaf)
    except RuntimeError:  # Under `autograd.grad`, whose caller keeps the result.
        return False


def _called_by_engine() -> bool:
    """Hooks and a checkpoint's second forward pass also run under the node, and may keep what they make."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("paceline.kernels."):
        frame = frame.f_back
    return frame is not None and frame.f_code is _ENGINE
