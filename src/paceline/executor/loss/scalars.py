"""Evaluates a formula of scalar arithmetic on Python floats, which takes a tenth of autograd's time."""

import math
from collections.abc import Callable, Sequence

import torch

from paceline.executor.loss.recording.nodes import Call, Leaf, LossNode, NodeUse

Evaluation = tuple[float, list[list[float] | None]]  # A value, and its gradient for each leaf that has one.

# For each operator, a function of its operands that gives its result, and the derivative by each of them.
_RULES: dict[str, Callable[[float, float], tuple[float, float, float]]] = {
    "add": lambda a, b: (a + b, 1.0, 1.0),
    "sub": lambda a, b: (a - b, 1.0, -1.0),
    "mul": lambda a, b: (a * b, b, a),
    "div": lambda a, b: (a / b, 1 / b, -a / (b * b)),
}
_RULE_OF = {getattr(torch.ops.aten, name + end).Tensor: _RULES[name] for name in _RULES for end in ("", "_")}


def evaluate(
    nodes: Sequence[LossNode], root: NodeUse, values: Sequence[list[float] | None]
) -> Evaluation | None:
    """As `Formula.evaluate`. None if the formula has any other operator, or a value that is not finite."""
    results: dict[LossNode, float] = {}
    slopes: list[tuple[LossNode, LossNode, float]] = []  # A result, an operand, and the derivative by that.
    leaves: list[Leaf] = []
    for node in nodes:
        if node.size != 1 or node.hooks:
            return None
        if isinstance(node, Leaf):
            results[node] = (values[len(leaves)] or node.values())[0]
            if node.dtype is torch.bool:
                results[node] = bool(results[node])
            leaves.append(node)
            continue
        assert isinstance(node, Call)
        rule = _RULE_OF.get(node.op)
        if rule is None or node.kwargs or len(node.args) != 2 or _is_hidden_from_autograd(node):
            return None
        first, second = node.operands
        try:
            results[node], *derivatives = rule(results[first.node], results[second.node])
        except (ZeroDivisionError, OverflowError):
            return None
        for operand, derivative in zip(node.operands, derivatives, strict=True):
            if operand.requires_grad and node.is_grad_enabled:
                slopes.append((node, operand.node, derivative))
    if not math.isfinite(results[root.node]):
        return None
    gradients = {root.node: 1.0} if root.requires_grad else {}
    for result, used, derivative in reversed(slopes):
        if result in gradients:
            gradients[used] = gradients.get(used, 0.0) + gradients[result] * derivative
    return results[root.node], [[gradients[leaf]] if leaf in gradients else None for leaf in leaves]


def _is_hidden_from_autograd(call: Call) -> bool:
    """Whether it changes a value in place while that keeps its gradient, as through `.data`."""
    if call.overwritten is None or not call.overwritten.has_grad:
        return False
    return not (call.is_grad_enabled and call.operands[0].requires_grad)
