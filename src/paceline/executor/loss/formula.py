"""A loss as a function of its leaves: sums over samples, and other inputs."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.executor.loss import scalars
from paceline.executor.loss.recording.nodes import (
    Call,
    Hook,
    Input,
    Layout,
    Leaf,
    LossNode,
    NodeUse,
    SampleSum,
)
from paceline.executor.loss.recording.operands import facts_of
from paceline.executor.loss.recording.sites import MEMORY, Key, number_of

_DIGEST_MASK = (1 << 48) - 1  # A float holds it exactly.


class Formula:
    """The part of the record that one value depends on.

    Attributes:
        nodes: In the order in which they were recorded.
        leaves: Those that are not computed from others.
    """

    def __init__(self, root: NodeUse) -> None:
        self.root = root
        self.nodes = _ancestors(root.node)
        self.leaves = [node for node in self.nodes if isinstance(node, Leaf)]
        self.sums = [leaf for leaf in self.leaves if isinstance(leaf, SampleSum)]

    @functools.cached_property
    def structure(self) -> int:
        """A digest of the operators and shapes. It is the same in all processes."""
        positions = {node: position for position, node in enumerate(self.nodes)}
        parts: list[Any] = []
        for node in self.nodes:
            parts.append(node.layout[0] if node.layout else -1)
            if isinstance(node, Call):
                parts.append(node.key - node.site.number)
                parts += [
                    (positions[used], layout or (), has_grad) for used, layout, has_grad in node.operands
                ]
            elif isinstance(node, SampleSum):
                parts.append((node.reduction.mean_over is None, node.reduction.power))
        return hash((self.root.layout or (), *parts)) & _DIGEST_MASK

    @property
    def sites(self) -> int:
        """A digest of where the program computes the sums, and in which iterations of its loops."""
        places = [leaf.key for leaf in self.sums]
        if MEMORY.looped:
            places += [number_of(leaf.position) for leaf in self.sums if leaf.position]
        return hash(tuple(places)) & _DIGEST_MASK

    def distinct_sums(self) -> list[Key]:
        """The keys that have several sums, with which the formula does more than add them to one total."""
        users: defaultdict[LossNode, list[Call]] = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, Call):
                for operand in node.operands:
                    users[operand.node].append(node)
        totals: dict[LossNode, LossNode] = {}
        for node in reversed(self.nodes):
            is_only_added = len(users[node]) == 1 and _is_plain_addition(users[node][0])
            totals[node] = totals[users[node][0]] if is_only_added else node
        pairs = {(leaf.key, totals[leaf]) for leaf in self.sums}
        return [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]

    def effective_sums(self) -> list[SampleSum]:
        """The sums but for those that are only multiplied by 0, which is how scripts write a loss of zero."""
        effective = {self.root.node}
        for node in reversed(self.nodes):
            if node in effective and isinstance(node, Call) and not _is_times_zero(node):
                effective.update(operand.node for operand in node.operands)
        return [leaf for leaf in self.sums if leaf in effective]

    def evaluate(self, values: Sequence[list[float] | None]) -> scalars.Evaluation:
        """The formula's value, and its gradient for each leaf that has one.

        Args:
            values: For each leaf its numbers, or for an input None to use those of this rank.
        """
        found = scalars.evaluate(self.nodes, self.root, values)
        return found or self._evaluate_by_autograd(values)

    def _evaluate_by_autograd(self, values: Sequence[list[float] | None]) -> scalars.Evaluation:
        leaves = [_leaf_value(leaf, numbers) for leaf, numbers in zip(self.leaves, values, strict=True)]
        results: dict[LossNode, Any] = dict(zip(self.leaves, leaves, strict=True))
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            for node in self.nodes:
                if isinstance(node, Call):
                    results[node] = _replay(node, results)
                _register_hooks(node, results[node])
            loss = _value_of(self.root, results)
        variables = [value for leaf, value in zip(self.leaves, leaves, strict=True) if leaf.root]
        gradients = iter(
            torch.autograd.grad(loss, variables, allow_unused=True)
            if loss.requires_grad and variables
            else ()
        )
        found = [next(gradients, None) if leaf.root else None for leaf in self.leaves]
        return loss.item(), [None if each is None else each.flatten().tolist() for each in found]


def _ancestors(root: LossNode) -> list[LossNode]:
    """A long sum is a deep graph, hence no recursion."""
    seen = {root}
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, Call):
            for operand in node.operands:
                if operand.node not in seen:
                    seen.add(operand.node)
                    pending.append(operand.node)
    return sorted(seen, key=lambda node: node.index)


def _is_plain_addition(call: Call) -> bool:
    is_whole = all(used.size == 1 and has_grad == used.has_grad for used, _, has_grad in call.operands)
    return facts_of(call.op).name == "add" and len(call.operands) == 2 and is_whole


def _is_times_zero(call: Call) -> bool:
    numbers = (operand.node for operand in call.operands if operand.node.layout is None)
    return facts_of(call.op).name == "mul" and any(
        isinstance(n, Input) and n.values() == [0] for n in numbers
    )


def _leaf_value(leaf: Leaf, numbers: list[float] | None) -> Any:
    numbers = leaf.values() if numbers is None else numbers
    if leaf.layout is None:
        return numbers[0]
    value = torch.tensor(numbers, dtype=torch.float64, device="cpu").view(leaf.layout[0]).to(leaf.dtype)
    return value.requires_grad_(leaf.root is not None)


def _replay(call: Call, results: dict[LossNode, Any]) -> Any:
    def substitute(argument: Any) -> Any:
        if isinstance(argument, NodeUse):
            return _value_of(argument, results)
        if isinstance(argument, torch.device):
            return torch.device("cpu")
        return list(map(substitute, argument)) if isinstance(argument, list) else argument

    args = list(map(substitute, call.args))
    kwargs = {name: substitute(argument) for name, argument in call.kwargs.items()}
    whole = None
    if call.overwritten:
        target = call.operands[0]
        whole = _laid_out(results[call.overwritten], call.overwritten)
        args[0] = _view(whole, call.overwritten, target.layout) if target.layout else whole
        if call.overwritten.has_grad and not target.requires_grad:  # As through `.data`.
            args[0] = args[0].detach()
    with torch.set_grad_enabled(call.is_grad_enabled):
        result = call.op(*args, **kwargs)
    if whole is not None:
        return whole
    return result if call.output is None else result[call.output]


def _register_hooks(node: LossNode, result: Any) -> None:
    if node.hooks and result.requires_grad:
        for hook in node.hooks.values():
            result.register_hook(functools.partial(_run_hook, hook, node))


def _run_hook(hook: Hook, node: LossNode, gradient: Tensor) -> Tensor:
    """The node's gradient after a hook has had its part, on the program's device and in its dtype."""
    gradient = _laid_out(gradient, node)
    part = _view(gradient, node, hook.layout) if hook.layout else gradient
    changed = hook.function(part.to(hook.device, hook.dtype, copy=True))
    if changed is not None:
        part.copy_(changed)
    return gradient


def _value_of(operand: NodeUse, results: dict[LossNode, Any]) -> Any:
    node = operand.node
    value = results[node]
    if operand.layout:
        value = _view(_laid_out(value, node), node, operand.layout)
    return value.detach() if node.has_grad and not operand.requires_grad else value


def _laid_out(value: Tensor, node: LossNode) -> Tensor:
    """A copy with the strides that the node was recorded with."""
    assert node.layout is not None
    sizes, strides, _ = node.layout
    return value.new_empty_strided(sizes, strides).copy_(value)


def _view(whole: Tensor, node: LossNode, layout: Layout) -> Tensor:
    assert node.layout is not None
    sizes, strides, offset = layout
    return whole.as_strided(sizes, strides, offset - node.layout[2])
