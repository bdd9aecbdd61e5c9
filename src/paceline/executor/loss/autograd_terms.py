"""Reads from a loss's autograd graph which means it adds up, and how many things each is a mean over."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from paceline._torch.training import autograd
from paceline._torch.training.autograd import Edge, Node, kind_of, saved
from paceline.executor.loss import nodes
from paceline.executor.loss.nodes import inputs_of, shape_of, size_of

# The values of ATen's `reduction` argument.
_MEAN = 1
_SUM = 2


class Term(NamedTuple):
    """One mean in a loss, which holds `factor * output / divisor`, where `output` is the value of `edge`."""

    edge: Edge
    weight: float | None  # What it is a mean over. None for a function of parameters alone, like a penalty.
    factor: float = 1.0
    divisor: float = 1.0
    summed: int = 0  # How many values were added up, where the count is only a number in the program.
    label: Any = None  # See `read`.


class UnreadableLossError(ValueError):
    """A loss's graph does not show its counts."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Cannot tell how many samples or tokens this loss is a mean over: {reason}. Pass that count as "
            'weight=, or weight="samples" for the size of this rank\'s batch. For a loss that is a sum, make '
            'the executor with gradient_scale="sum".'
        )


def read(loss: torch.Tensor, label_key: str | None = None) -> list[Term]:
    """The terms of a loss, from left to right.

    Args:
        label_key: A key of the nodes' `metadata`. A term's label is its last value on the way to the term.

    Raises:
        UnreadableLossError: If the loss is no sum of constant multiples of means.
    """
    if not autograd.NODE_STATE.is_available:
        raise UnreadableLossError(str(autograd.NODE_STATE.problem))
    return list(_terms((loss.grad_fn, loss.output_nr), label_key))


def _terms(root: Edge, label_key: str | None) -> Iterator[Term]:
    """Walk down through sums and constant factors. A long sum is a deep graph, hence no recursion."""
    pending: list[tuple[Edge, float, tuple, Any]] = [(root, 1.0, (), None)]
    while pending:
        edge, factor, divisors, label = pending.pop()
        node, _ = edge
        kind = kind_of(node)
        edges = node.next_functions
        with_gradient = inputs_of(node)
        if label_key:
            label = node.metadata.get(label_key, label)
        if kind in ("Add", "Sub", "Rsub"):
            for part, sign in reversed(list(zip(edges, _signs(node, kind), strict=False))):
                if part in with_gradient:
                    pending.append((part, factor * sign, divisors, label))
        elif kind in nodes.IDENTITIES:
            pending.append((edges[0], factor, divisors, label))
        elif kind == "Neg":
            pending.append((edges[0], -factor, divisors, label))
        elif kind == "Mul" and len(with_gradient) == 1:
            pending.append((with_gradient[0], factor * float(_constant_factor(node)), divisors, label))
        elif kind == "Div" and with_gradient == [edges[0]] and saved(node, "rounding_mode") is None:
            pending.append((edges[0], factor, (*divisors, saved(node, "other")), label))
        elif kind in nodes.REDUCTIONS and nodes.is_made_of_losses(edges[0]):
            pending += [(part, factor, divisors, label) for part in reversed(_losses_in(kind, edges[0]))]
        else:
            term = _term(edge, kind, factor, divisors)
            yield term if label is None else term._replace(label=label)


def _signs(node: Node, kind: str) -> tuple[float, float]:
    """The factors of the two operands of an addition or a subtraction."""
    alpha = saved(node, "alpha")
    alpha = 1.0 if alpha is None else float(alpha)
    return {"Add": (1, alpha), "Sub": (1, -alpha), "Rsub": (-alpha, 1)}[kind]


def _constant_factor(product: Node) -> Any:
    """The operand of a product that has no gradient."""
    first_input, _ = product.next_functions[0]
    return saved(product, "self" if first_input is None else "other")


def _losses_in(reduction: str, edge: Edge) -> list[Edge]:
    """The finished losses that a reduction only passes on, or adds up."""
    node, _ = edge
    if size_of(edge) == 1 and kind_of(node) not in ("Stack", "Cat"):
        return [edge]
    if reduction == "Sum" and kind_of(node) == "Stack":
        return inputs_of(node)
    raise UnreadableLossError("it reduces a stack of losses, which may be samples or parts of the loss")


def _term(edge: Edge, kind: str, factor: float, divisors: tuple) -> Term:
    """The term at the end of a walk, which has come through this factor and these divisors."""
    node, _ = edge
    divisor = math.prod(map(float, divisors))
    if kind in nodes.LOSSES:
        count, summed = _counts_of_loss(node, kind)
    elif nodes.is_of_parameters(node):
        return Term(edge, None, factor / divisor)
    elif kind in nodes.REDUCTIONS:
        count = _averaged(edge)
        summed = size_of(node.next_functions[0])
    else:
        raise UnreadableLossError(f"it comes out of {type(node).__name__}, which is not a mean")
    if count is not None:
        return Term(edge, count, factor / divisor if divisor else math.nan)
    if not divisors:
        raise UnreadableLossError("it holds a sum that is not divided by a count")
    if divisor <= 1 and _sums_nothing(node, kind, summed):  # A count kept from zero, as by `clamp(min=1)`.
        return Term(edge, 0, factor, divisor)
    is_number = all(map(nodes.is_python_number, divisors))
    return Term(edge, divisor, factor, divisor, summed if is_number else 0)


def _counts_of_loss(node: Node, kind: str) -> tuple[float | None, int]:
    """What one of PyTorch's losses averages over (None if it sums), and how many values it reduces."""
    shape = shape_of(inputs_of(node)[0])
    classes = 1
    if kind not in nodes.ELEMENTWISE_LOSSES:
        classes = shape[1] if len(shape) > 1 else shape[0]
    summed = math.prod(shape) // max(classes, 1)
    reduction = saved(node, "reduction")
    if reduction == _SUM:
        return None, summed
    if reduction != _MEAN:
        raise UnreadableLossError("it is not reduced")
    count = float(saved(node, "total_weight")) if kind in nodes.LABEL_LOSSES else summed
    return count, summed


def _averaged(edge: Edge) -> int | None:
    """How many values a chain of reductions averages over. None if it sums over dimension 0, the samples."""
    count = 1
    averages_samples = False
    while (kind := kind_of(edge[0])) in nodes.REDUCTIONS:
        node, _ = edge
        below = node.next_functions[0]
        if autograd.reduces_first_dimension(node, len(shape_of(below))):
            averages_samples = kind == "Mean"
        if kind == "Mean":
            count = count * size_of(below) // max(1, size_of(edge))
        edge = below
    return count if averages_samples else None


def _sums_nothing(node: Node, kind: str, summed: int) -> bool:
    """Whether a sum has no values, only ignored labels, or only values that a mask has made zero."""
    if not summed:
        return True
    if kind in nodes.LOSSES:
        return kind in nodes.LABEL_LOSSES and not saved(node, "total_weight")
    below, _ = node.next_functions[0]
    if kind_of(below) != "Mul" or len(inputs_of(below)) != 1:
        return False
    return not torch.as_tensor(_constant_factor(below)).any()
