"""Reads from a loss's autograd graph which means it adds up, and how many things each is a mean over."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_MEAN, _SUM = 1, 2  # ATen's reductions.
_ELEMENTWISE_LOSSES = {
    "BinaryCrossEntropy",
    "BinaryCrossEntropyWithLogits",
    "HuberLoss",
    "MseLoss",
    "SmoothL1Loss",
    "SoftMarginLoss",
}
_ROW_LOSSES = {"MultiMarginLoss", "MultilabelMarginLoss"}
_LABEL_LOSSES = {"NllLoss", "NllLoss2D"}
_LOSSES = _ELEMENTWISE_LOSSES | _ROW_LOSSES | _LABEL_LOSSES
_UNCHANGING = {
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
# Functions into which a batch can enter only along an edge of the graph.
_CLOSED = _UNCHANGING | {
    *("Abs", "Add", "Cat", "Div", "Exp", "LinalgVectorNorm", "Log", "Mean", "Mm", "Mul", "Neg", "Norm"),
    *("Permute", "Pow", "Select", "Slice", "Sqrt", "Stack", "Sub", "Sum", "T", "Transpose"),
}

Edge = tuple[Any, int]


class Term(NamedTuple):
    """The loss holds `factor * output / divisor`, where `output` is that of `edge`: a mean over `count`.

    A term with no count depends on parameters alone, like a penalty, and so is the same on all ranks.
    """

    edge: Edge
    count: float | None
    factor: float = 1.0
    divisor: float = 1.0


class Unreadable(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Cannot tell how many samples or tokens this loss is a mean over: {reason}. Pass that count as "
            'weight=, or weight="samples" for the size of this rank\'s batch. For a loss that is a sum, make '
            'the executor with gradient_scale="sum".'
        )


def read(loss: torch.Tensor) -> list[Term]:
    return list(_terms((loss.grad_fn, loss.output_nr)))


def _terms(root: Edge) -> Iterator[Term]:
    """Walk down through sums and constant factors. A long sum is a deep graph, hence no recursion."""
    pending: list[tuple[Edge, float, tuple]] = [(root, 1.0, ())]
    while pending:
        edge, factor, divisors = pending.pop()
        node, kind = edge[0], _kind(edge[0])
        edges = node.next_functions
        live = [next_edge for next_edge in edges if next_edge[0] is not None]
        if kind in ("Add", "Sub", "Rsub"):
            alpha = float(getattr(node, "_saved_alpha", 1))
            signs = {"Add": (1, alpha), "Sub": (1, -alpha), "Rsub": (-alpha, 1)}[kind]
            parts = [(part, factor * sign, divisors) for part, sign in zip(edges, signs, strict=False)]
            pending += [part for part in reversed(parts) if part[0][0] is not None]
        elif kind in _UNCHANGING or kind == "Neg":
            pending.append((edges[0], -factor if kind == "Neg" else factor, divisors))
        elif kind == "Mul" and len(live) == 1:
            constant = node._saved_other if edges[0][0] is not None else node._saved_self
            pending.append((live[0], factor * float(constant), divisors))
        elif kind == "Div" and live == [edges[0]] and getattr(node, "_saved_rounding_mode", None) is None:
            pending.append((edges[0], factor, (*divisors, node._saved_other)))
        elif kind in ("Mean", "Sum") and _is_loss(edges[0]):
            pending.append((edges[0], factor, divisors))
        elif kind == "Sum" and _is_stack_of_scalars(edges[0]):
            stacked = reversed(edges[0][0].next_functions)
            pending += [(part, factor, divisors) for part in stacked if part[0] is not None]
        else:
            yield _term(edge, kind, factor, divisors)


def _term(edge: Edge, kind: str, factor: float, divisors: tuple) -> Term:
    node, divisor = edge[0], math.prod(map(float, divisors))
    count, summed = None, 0
    if kind in _LOSSES:
        shape = _shape(next(part for part in node.next_functions if part[0] is not None))
        summed = math.prod(
            shape if kind in _ELEMENTWISE_LOSSES else shape[:-1] if len(shape) < 3 else (shape[0], *shape[2:])
        )
        if node._saved_reduction == _MEAN:
            count = float(node._saved_total_weight) if kind in _LABEL_LOSSES else summed
        elif node._saved_reduction != _SUM:
            raise Unreadable("it is not reduced")
    elif _is_of_parameters(node):
        return Term(edge, None, factor / divisor)
    elif kind in ("Mean", "Sum"):
        if _is_stack_of_scalars(node.next_functions[0]):
            raise Unreadable("it is the mean of a stack of losses, which may be samples or parts of the loss")
        count, summed = _averaged(edge), math.prod(_shape(node.next_functions[0]))
    else:
        raise Unreadable(f"it comes out of {type(node).__name__}, which is not a mean")
    if count is not None:
        return Term(edge, count, factor / divisor if divisor else math.nan)
    if not divisors:
        raise Unreadable("it holds a sum that is not divided by a count")
    if divisor < 0 or all(_is_whole(part) and float(part) > max(summed, 1) for part in divisors):
        raise Unreadable(f"it divides a sum of {summed} values by {divisor:g}, which cannot be their count")
    return Term(edge, divisor, factor, divisor)


def _averaged(edge: Edge) -> int | None:
    """How many values a chain of reductions, such as `x.mean(0).sum()`, averages over. None if it only sums."""
    count = None
    while _kind(edge[0]) in ("Mean", "Sum"):
        below = edge[0].next_functions[0]
        if _kind(edge[0]) == "Mean":
            count = (
                (1 if count is None else count) * math.prod(_shape(below)) // max(1, math.prod(_shape(edge)))
            )
        edge = below
    return count


def _is_loss(edge: Edge) -> bool:
    """Whether an edge carries a finished scalar loss, so that reducing it once more changes nothing."""
    while _kind(edge[0]) in _UNCHANGING and _shape(edge) == [1]:
        edge = edge[0].next_functions[0]
    if _shape(edge):
        return False
    try:
        return bool(list(_terms(edge)))
    except Unreadable:  # A squeezed batch of one sample.
        return False


def _is_stack_of_scalars(edge: Edge) -> bool:
    return _kind(edge[0]) == "Stack" and len(_shape(edge)) == 1


def _is_of_parameters(root: Any) -> bool:
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        if _kind(node) not in _CLOSED and not isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            return False
        fresh = {below for below, _ in node.next_functions} - seen
        pending += fresh
        seen |= fresh
    return True


def _is_whole(number: Any) -> bool:
    return not torch.as_tensor(number).is_floating_point()


def _kind(node: Any) -> str:
    """ "Mean" for a `MeanBackward1`; and nothing for a user's own function, whatever its name."""
    return (
        ""
        if isinstance(node, torch.autograd.function.BackwardCFunction)
        else type(node).__name__.partition("Backward")[0]
    )


def _shape(edge: Edge) -> list[int]:
    return list(edge[0]._input_metadata[edge[1]].shape)
