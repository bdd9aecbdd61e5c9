"""Reads from a loss's autograd graph which means it adds up, and how many things each is a mean over."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from paceline.executor.loss import nodes
from paceline.executor.loss.nodes import Edge, inputs_of, kind_of, shape_of, size_of

_MEAN, _SUM = 1, 2  # ATen's reductions.


class Term(NamedTuple):
    """The loss holds `factor * output / divisor`, where `output` is that of `edge`: a mean over `weight`.

    A term with no weight depends on parameters alone, like a penalty, and so is the same on all ranks.
    `summed` is set where the count is only a number in the program: it is how many values were added up.
    """

    edge: Edge
    weight: float | None
    factor: float = 1.0
    divisor: float = 1.0
    summed: int = 0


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
        node, kind = edge[0], kind_of(edge[0])
        edges, live = node.next_functions, inputs_of(node)
        if kind in ("Add", "Sub", "Rsub"):
            alpha = float(getattr(node, "_saved_alpha", 1))
            signs = {"Add": (1, alpha), "Sub": (1, -alpha), "Rsub": (-alpha, 1)}[kind]
            parts = [(part, factor * sign, divisors) for part, sign in zip(edges, signs, strict=False)]
            pending += [part for part in reversed(parts) if part[0] in live]
        elif kind in nodes.UNCHANGING or kind == "Neg":
            pending.append((edges[0], -factor if kind == "Neg" else factor, divisors))
        elif kind == "Mul" and len(live) == 1:
            constant = node._saved_other if edges[0] in live else node._saved_self
            pending.append((live[0], factor * float(constant), divisors))
        elif kind == "Div" and live == [edges[0]] and getattr(node, "_saved_rounding_mode", None) is None:
            pending.append((edges[0], factor, (*divisors, node._saved_other)))
        elif kind in nodes.REDUCTIONS and nodes.is_made_of_losses(edges[0]):
            pending += [(part, factor, divisors) for part in reversed(_losses_in(kind, edges[0]))]
        else:
            yield _term(edge, kind, factor, divisors)


def _losses_in(reduction: str, edge: Edge) -> list[Edge]:
    """The finished losses that a reduction only passes on, or adds up."""
    if size_of(edge) == 1 and kind_of(edge[0]) not in ("Stack", "Cat"):
        return [edge]
    if reduction == "Sum" and kind_of(edge[0]) == "Stack":
        return inputs_of(edge[0])
    raise Unreadable("it reduces a stack of losses, which may be samples or parts of the loss")


def _term(edge: Edge, kind: str, factor: float, divisors: tuple) -> Term:
    node, divisor = edge[0], math.prod(map(float, divisors))
    count: float | None = None
    if kind in nodes.LOSSES:
        shape = shape_of(inputs_of(node)[0])
        classes = 1 if kind in nodes.ELEMENTWISE_LOSSES else shape[1 if len(shape) > 1 else 0]
        summed = math.prod(shape) // max(classes, 1)
        if node._saved_reduction == _MEAN:
            count = float(node._saved_total_weight) if kind in nodes.LABEL_LOSSES else summed
        elif node._saved_reduction != _SUM:
            raise Unreadable("it is not reduced")
    elif nodes.is_of_parameters(node):
        return Term(edge, None, factor / divisor)
    elif kind in nodes.REDUCTIONS:
        count, summed = _averaged(edge), size_of(node.next_functions[0])
    else:
        raise Unreadable(f"it comes out of {type(node).__name__}, which is not a mean")
    if count is not None:
        return Term(edge, count, factor / divisor if divisor else math.nan)
    if not divisors:
        raise Unreadable("it holds a sum that is not divided by a count")
    if divisor <= 1 and _sums_nothing(edge, kind, summed):  # A count kept from zero, as by `clamp(min=1)`.
        return Term(edge, 0, factor, divisor)
    return Term(edge, divisor, factor, divisor, summed * all(map(nodes.is_python_number, divisors)))


def _averaged(edge: Edge) -> int | None:
    """How many values a chain of reductions averages over. None if it sums over dimension 0, the samples."""
    count, averages_samples = 1, False
    while (kind := kind_of(edge[0])) in nodes.REDUCTIONS:
        below = edge[0].next_functions[0]
        depth, dimensions = len(shape_of(below)), getattr(edge[0], "_saved_dim", None)
        # Autograd shows a negative dimension as an unsigned one.
        if not (dimensions and depth) or any(
            dimension in (0, 2**64 - depth, -depth) for dimension in dimensions
        ):
            averages_samples = kind == "Mean"
        if kind == "Mean":
            count = count * size_of(below) // max(1, size_of(edge))
        edge = below
    return count if averages_samples else None


def _sums_nothing(edge: Edge, kind: str, summed: int) -> bool:
    if not summed or kind in nodes.LOSSES:
        return not summed or (kind in nodes.LABEL_LOSSES and not edge[0]._saved_total_weight)
    below = edge[0].next_functions[0][0]
    if kind_of(below) != "Mul" or len(inputs_of(below)) != 1:
        return False
    mask = below._saved_self if below.next_functions[0][0] is None else below._saved_other
    return not torch.as_tensor(mask).any()
