"""What can be told about the nodes of an autograd graph."""

import math
from typing import Any

import torch

Edge = tuple[Any, int]  # A node, and which of its forward function's outputs.

REDUCTIONS = {"Mean", "Sum"}
ELEMENTWISE_LOSSES = {
    *("BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "HuberLoss"),
    *("MseLoss", "SmoothL1Loss", "SoftMarginLoss"),
}
LABEL_LOSSES = {"NllLoss", "NllLoss2D"}
LOSSES = ELEMENTWISE_LOSSES | LABEL_LOSSES | {"MultiMarginLoss", "MultilabelMarginLoss"}
UNCHANGING = {
    *("Alias", "Clone", "Expand", "ReshapeAlias", "Squeeze"),
    *("ToCopy", "UnsafeView", "Unsqueeze", "View"),
}
# Functions into which a batch can enter only along an edge of the graph.
_CLOSED = UNCHANGING | {
    *("Abs", "Add", "Cat", "Div", "Exp", "LinalgVectorNorm", "Log", "Mean", "Mm", "Mul", "Neg", "Norm"),
    *("Permute", "Pow", "Select", "Slice", "Sqrt", "Stack", "Sub", "Sum", "T", "Transpose"),
}


def kind_of(node: Any) -> str:
    """A `MeanBackward1` is a "Mean". A user's own function is of no kind, whatever its name."""
    is_own = isinstance(node, torch.autograd.function.BackwardCFunction)
    return "" if is_own else type(node).__name__.partition("Backward")[0]


def shape_of(edge: Edge) -> list[int]:
    return list(edge[0]._input_metadata[edge[1]].shape)


def size_of(edge: Edge) -> int:
    return math.prod(shape_of(edge))


def inputs_of(node: Any) -> list[Edge]:
    """The inputs that have gradients."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def is_of_parameters(root: Any) -> bool:
    """Whether nothing but parameters goes into a node."""
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        if kind_of(node) not in _CLOSED and not isinstance(
            getattr(node, "variable", None), torch.nn.Parameter
        ):
            return False
        fresh = {below for below, _ in node.next_functions} - seen
        pending += fresh
        seen |= fresh
    return True


def is_made_of_losses(root: Edge) -> bool:
    """Whether a scalar or a vector holds anything that is already reduced over a batch."""
    pending, seen = [root], {root}
    while pending:
        edge = pending.pop()
        shape, kind = shape_of(edge), kind_of(edge[0])
        if not shape and (kind in REDUCTIONS or kind in LOSSES or not kind) and not is_of_parameters(edge[0]):
            return True
        if len(shape) < 2:
            fresh = set(inputs_of(edge[0])) - seen
            pending += fresh
            seen |= fresh
    return False


def is_python_number(saved: Any) -> bool:
    """Whether an operand was a number in the program. Autograd makes it a tensor that yields to any dtype."""
    if not isinstance(saved, torch.Tensor):
        return True
    narrow = torch.float16 if saved.is_floating_point() else torch.int8
    return saved.itemsize == 8 and torch.result_type(saved, torch.empty((), dtype=narrow)) == narrow
