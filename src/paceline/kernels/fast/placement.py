"""Lets a kernel write a parameter's gradient straight to where the executor wants it."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_ENGINE = torch.autograd.graph._engine_run_backward.__code__
# For each kind of autograd node, the edge that leads to its weight.
_PRODUCT_EDGES = {"AddmmBackward0": 2, "MmBackward0": 1}
_OTHER_EDGES = {"ConvolutionBackward0": 1, "EmbeddingBackward0": 0}


class _Pass(threading.local):
    slots: dict[int, Tensor] | None = None


_pass = _Pass()


@contextlib.contextmanager
def gradients_into(slots: Mapping[int, Tensor]) -> Iterator[Mapping[int, Tensor]]:
    """Offer `slots[id(parameter)]` as the memory of that parameter's gradient, to this thread's backward.

    A slot is written at most once, and only while the parameter has no gradient. Afterwards a `.grad` that
    does not lie in its slot is still right, and that slot's content means nothing.

    Yields the slots that no kernel has taken yet.
    """
    outer, _pass.slots = _pass.slots, dict(slots)
    try:
        yield _pass.slots
    finally:
        _pass.slots = outer


def claim(shape: tuple[int, ...], depth: int | None = None) -> Tensor | None:
    """The contiguous slot for the weight gradient that the running autograd node is asking for, if any.

    A product's node asks for two products, and `depth`, their inner length, tells which one this is.
    """
    slots = _pass.slots
    if not slots or torch.is_grad_enabled():
        return None
    node: Any = torch._C._current_autograd_node()
    edge = (_OTHER_EDGES if depth is None else _PRODUCT_EDGES).get(type(node).__name__)
    if edge is None or (depth is not None and depth == node._saved_mat2_sym_sizes[1]):
        return None
    leaf = node.next_functions[edge][0]
    if type(leaf).__name__ == "TBackward0":
        leaf = leaf.next_functions[0][0]
    parameter: Any = getattr(leaf, "variable", None)
    slot = slots.get(id(parameter))
    if slot is None or slot.shape != shape or slot.dtype is not torch.float32 or not slot.is_contiguous():
        return None
    if parameter.grad is not None or parameter._backward_hooks or not _accumulates(leaf):
        return None
    return slots.pop(id(parameter)).detach() if _called_by_engine() else None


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
