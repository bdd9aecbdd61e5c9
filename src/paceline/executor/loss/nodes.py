"""Classifies the nodes of a loss's autograd graph. Kinds are those of `_torch.training.autograd.kind_of`."""

import math
from typing import Any

import torch

from paceline._torch.training.autograd import Edge, Node, kind_of, output_of

REDUCTIONS = {"Mean", "Sum"}
ELEMENTWISE_LOSSES = {
    "BinaryCrossEntropy",
    "BinaryCrossEntropyWithLogits",
    "HuberLoss",
    "MseLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
}
LABEL_LOSSES = {"NllLoss", "NllLoss2D"}  # These may ignore labels, or weight them by class.
LOSSES = ELEMENTWISE_LOSSES | LABEL_LOSSES | {"MultiMarginLoss", "MultilabelMarginLoss"}
# Functions that change only a value's shape, dtype or device.
IDENTITIES = {
    "Alias",
    "Clone",
    "Expand",
    "ReshapeAlias",
    "Squeeze",
    "ToCopy",
    "UnsafeView",
    "Unsqueeze",
    "View",
}
# Functions into which a batch can enter only along an edge of the graph, unlike the ids of an embedding.
_WITHOUT_HIDDEN_INPUTS = IDENTITIES | {
    *("Abs", "Add", "Cat", "Div", "Exp", "LinalgVectorNorm", "Log", "Mean", "Mm", "Mul", "Neg", "Norm"),
    *("Permute", "Pow", "Select", "Slice", "Sqrt", "Stack", "Sub", "Sum", "T", "Transpose"),
}


def shape_of(edge: Edge) -> list[int]:
    """The shape of an edge's forward value."""
    return list(output_of(edge).shape)


def size_of(edge: Edge) -> int:
    """How many elements an edge's forward value has."""
    return math.prod(output_of(edge).shape)


def inputs_of(node: Node) -> list[Edge]:
    """The inputs that have gradients."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def is_of_parameters(root: Node) -> bool:
    """Whether nothing but parameters goes into a node."""
    pending = [root]
    seen = {root}
    while pending:
        node = pending.pop()
        if kind_of(node) not in _WITHOUT_HIDDEN_INPUTS and not _is_parameter(node):
            return False
        unseen = {below for below, _ in node.next_functions} - seen
        pending += unseen
        seen |= unseen
    return True


def is_made_of_losses(root: Edge) -> bool:
    """Whether a scalar or a vector holds anything that is already reduced over a batch."""
    pending = [root]
    seen = {root}
    while pending:
        edge = pending.pop()
        node, _ = edge
        shape = shape_of(edge)
        kind = kind_of(node)
        may_reduce = kind in REDUCTIONS or kind in LOSSES or not kind
        if not shape and may_reduce and not is_of_parameters(node):
            return True
        if len(shape) < 2:
            unseen = set(inputs_of(node)) - seen
            pending += unseen
            seen |= unseen
    return False


def is_python_number(operand: Any) -> bool:
    """Whether an operand was a number in the program. Autograd makes it a tensor that yields to any dtype."""
    if not isinstance(operand, torch.Tensor):
        return True
    narrow = torch.float16 if operand.is_floating_point() else torch.int8
    return operand.itemsize == 8 and torch.result_type(operand, torch.empty((), dtype=narrow)) == narrow


def _is_parameter(node: Node) -> bool:
    return isinstance(getattr(node, "variable", None), torch.nn.Parameter)
