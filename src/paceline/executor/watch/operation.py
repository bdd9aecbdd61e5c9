"""`OperatorRun`: one call of an operator, and what a watcher needs to know of that operator."""

import functools
from builtins import len  # The original, which is faster than a watched step's.
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paceline._torch.operators import op_schemas
from paceline.executor.watch.mixing import Mixing, Reason, Site
from paceline.executor.watch.rows import RowMap
from paceline.executor.watch.rules import reductions
from paceline.executor.watch.rules.call import RULES, Answer, Rule, RuleCall
from paceline.executor.watch.store import TagStore
from paceline.executor.watch.tags import Tag
from paceline.util import operator_groups as groups

_LIKE = groups.name_set("empty_like full_like ones_like rand_like randint_like randn_like zeros_like")
_NEW = groups.name_set("new_empty new_empty_strided new_full new_ones new_zeros")
_OFFSET_PARAMETERS = ("offs", "offsets")
_INDEX_PARAMETERS = ("index", "indices")


@dataclass(frozen=True, slots=True)
class OverloadFacts:
    """What holds for every call of one overload of an operator.

    Attributes:
        name: Its base name.
        parameters: Each one's position and default, by name.
        written: The parameters whose entries it changes.
        offsets: The parameters that say where runs of rows begin, and so affect no value.
        indices: The parameters that are indices.
        is_view: Whether its results view its first operand's memory.
        is_random: Whether it draws random numbers.
        reads_no_entry: Whether its operand gives only a shape, a dtype or a device.
        keeps_shape: Whether, of those, it gives its result the operand's shape.
    """

    name: str
    rule: Rule | None = None
    parameters: dict[str, tuple[int, Any]] = field(default_factory=dict)
    written: tuple[str, ...] = ()
    offsets: tuple[str, ...] = ()
    indices: tuple[str, ...] = ()
    is_view: bool = False
    is_pointwise: bool = False
    is_random: bool = False
    reads_no_entry: bool = False
    keeps_shape: bool = False


@functools.cache
def facts_of(op: Any) -> OverloadFacts:
    """The facts about an overload. Of a higher-order operator, only the name is known."""
    if not op_schemas.is_overload(op):
        return OverloadFacts(str(op))
    full_name = str(op)
    name = groups.base_name(full_name) or full_name
    arguments = op_schemas.schema_of(op).arguments
    parameters = {each.name: (position, each.default) for position, each in enumerate(arguments)}
    changes_layout = torch.Tag.inplace_view in op.tags
    written = () if changes_layout else tuple(each.name for each in arguments if each.is_written)
    is_pointwise = torch.Tag.pointwise in op.tags or groups.is_in_group(full_name, groups.POINTWISE)
    is_alias = bool(arguments) and arguments[0].is_aliased and not written
    return OverloadFacts(
        name=name,
        rule=reductions.pointwise if is_pointwise and name != "copy" else RULES.get(name),
        parameters=parameters,
        written=written,
        offsets=tuple(each for each in _OFFSET_PARAMETERS if each in parameters),
        indices=tuple(each for each in _INDEX_PARAMETERS if each in parameters),
        is_view=name == "_unsafe_view"
        or (is_alias and name != "lift_fresh" and not op_schemas.is_composite(op)),
        is_pointwise=is_pointwise,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        reads_no_entry=name in _LIKE or name in _NEW,
        keeps_shape=name in _LIKE,
    )


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among arguments or results, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += tensors_among(value)
    return found


class OperatorRun:
    """One call of an operator.

    Attributes:
        tensors: All among its arguments.
        operands: Those that depend on the share and go into its results, each with its tag.
        written: Those that it changes, each with its tag from before.
    """

    __slots__ = ("args", "facts", "kwargs", "op", "operands", "tensors", "written")

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], store: TagStore) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.facts = facts = facts_of(op)
        self.tensors = tensors_among((*args, *kwargs.values()) if kwargs else args)
        self.operands: list[tuple[Tensor, Tag]] = []
        for tensor in self.tensors:
            if tag := store.get(tensor):
                self.operands.append((tensor, tag))
        self.written: Sequence[tuple[Tensor, Tag | None]] = ()
        if facts.written:
            self._find_written()
        if facts.offsets:
            self.leave_out(self.passed(facts.offsets))

    def argument(self, name: str) -> Any:
        """What was passed for a parameter."""
        position, default = self.facts.parameters[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def passed(self, names: Iterable[str]) -> dict[int, Tensor]:
        """The tensors that were passed for these parameters, by `id`."""
        return {id(tensor): tensor for tensor in tensors_among(map(self.argument, names))}

    def leave_out(self, ids: Iterable[int]) -> None:
        """Count these tensors as common."""
        left_out = set(ids)
        self.operands = [each for each in self.operands if id(each[0]) not in left_out]

    def results_in(self, returned: Any) -> list[Tensor]:
        """The tensors that it has returned, or else those that it has changed."""
        if isinstance(returned, Tensor):
            return [returned]
        return tensors_among([returned]) or [tensor for tensor, _ in self.written]

    def apply_rule(self, results: list[Tensor], known: dict[int, RowMap], is_share_of_one: bool) -> Answer:
        """What its rule makes of the operands' rows, which are given by `id`."""
        facts = self.facts
        assert facts.rule is not None
        return facts.rule(
            RuleCall(facts.name, facts.parameters, self.args, self.kwargs, results, known, is_share_of_one)
        )

    def mixing(self, reason: Reason) -> Mixing:
        """The record that it mixes samples, with the program's line."""
        return Mixing(reason, Site.here(self.facts.name))

    def _find_written(self) -> None:
        tags = {id(tensor): tag for tensor, tag in self.operands}
        self.written = [(tensor, tags.get(key)) for key, tensor in self.passed(self.facts.written).items()]
        if outputs := self.passed(name for name in self.facts.written if name in self.kwargs):
            self.leave_out(outputs.keys() - map(id, tensors_among(self.args)))
