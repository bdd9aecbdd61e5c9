"""Turns the arguments of an operator on sums into uses of the record."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline._torch import tensors
from paceline._torch.operators import op_schemas
from paceline.executor.loss.recording import loops
from paceline.executor.loss.recording.nodes import MAX_VALUES, Input, NodeUse, SampleSum, layout_of, node_of
from paceline.executor.loss.recording.sites import MEMORY, CallSite, number_of
from paceline.executor.watch import Kind, ShareNumber, Watcher

# Operators whose integer arguments are values, where those of others are dimensions or sizes.
_ARITHMETIC = frozenset(
    "add sub rsub mul div true_divide floor_divide pow clamp clamp_min clamp_max fill".split()  # noqa: SIM905
)
_SHAPE_ONLY = frozenset({"empty_like", "full_like", "ones_like", "zeros_like"})


class OperatorFacts(NamedTuple):
    """What the recorder needs to know of an ATen overload."""

    name: str  # Without the overload, and without the underscore of an in-place operator.
    number: int
    is_recorded: bool
    is_in_place: bool


_NO_OPERATOR = OperatorFacts("", 0, is_recorded=True, is_in_place=False)


@functools.cache
def facts_of(op: Any) -> OperatorFacts:
    """The facts about an overload. Views, factories and random draws are not recorded."""
    name = op.overloadpacket.__name__.removesuffix("_")
    arguments = op_schemas.schema_of(op).arguments
    is_in_place = bool(arguments) and arguments[0].is_written
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    is_factory = (
        name in _SHAPE_ONLY or name.startswith("new_") or torch.Tag.nondeterministic_seeded in op.tags
    )
    writes_others = any(argument.is_written for argument in arguments[1:])
    return OperatorFacts(name, number_of(name), not (is_view or is_factory or writes_others), is_in_place)


class ArgumentReader:
    """Turns the arguments of one call into `NodeUse`s, before the call can change them."""

    def __init__(
        self,
        watcher: Watcher | None,
        site: CallSite,
        facts: OperatorFacts = _NO_OPERATOR,
        numbers: Sequence[ShareNumber] = (),
    ) -> None:
        self.site = site
        self.facts = facts
        self.key = site.number + facts.number
        self.operands: list[NodeUse] = []
        self._watcher = watcher
        self._numbers = numbers

    def read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments, with an operand for each tensor and each number."""
        return list(map(self._read, args)), {name: self._read(value) for name, value in kwargs.items()}

    def operand(self, value: float | Tensor) -> NodeUse:
        """The operand for a number, or for a tensor that is not in the record."""
        whole = value
        if self.facts.is_in_place and not self.operands:  # The write changes all that shares its storage.
            assert isinstance(value, Tensor)
            base = tensors.base_of(value)
            whole = value if base is None or base.numel() > MAX_VALUES else base
        node = Input(self.site, self.key + 1 + len(self.operands), whole)
        if self._watcher or node.key in MEMORY.looped:
            node.loop_position = loops.current_position()
        if self._watcher:
            self._learn_origin(node, whole, self._watcher)
        layout = layout_of(value) if whole is not value and isinstance(value, Tensor) else None
        return NodeUse(node, layout, node.has_grad)

    def _read(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._read, value))
        if isinstance(value, Tensor):
            operand = recorded_operand(value) or self.operand(value)
        elif type(value) is float or (type(value) in (int, bool) and self.facts.name in _ARITHMETIC):
            operand = self.operand(value)
        else:
            return value
        self.operands.append(operand)
        return operand

    def _learn_origin(self, node: Input, value: float | Tensor, watcher: Watcher) -> None:
        node.is_watched = True
        if isinstance(value, Tensor):
            scaling = watcher.degree_of(value)
            node.is_share_dependent = scaling is None and watcher.kind_of(value) is not Kind.COMMON
        else:
            scaling = next((number.scaling for number in self._numbers if number == value), None)
        if scaling is not None:
            MEMORY.scalings[node.key] = node.watched_scaling = scaling


def recorded_operand(tensor: Tensor) -> NodeUse | None:
    """A use of the tensor's node. None if it has none, or if autograd knows a step that the record lacks."""
    node = node_of(tensor)
    if node is None:
        return None
    requires_grad = tensor.requires_grad
    is_custom = isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
    if isinstance(node, SampleSum):
        # A custom function may compute a sum, but not act on one.
        if is_custom and node.result() is not tensor:
            return None
        if not node.has_values and node.version is not None and node.version != tensors.version(tensor):
            return None  # A composite operator has changed it.
        node.keep(tensor)
    elif is_custom or (requires_grad and not node.has_grad):
        return None
    layout = layout_of(tensor)
    return NodeUse(node, None if layout == node.layout else layout, requires_grad)
