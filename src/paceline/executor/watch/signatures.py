"""What a watcher needs to know of an operator, worked out once for each."""

import functools
from typing import Any, NamedTuple

import torch

from paceline._torch.operators import op_schemas
from paceline.executor.watch.rules import reductions
from paceline.executor.watch.rules.call import RULES, Rule
from paceline.util import operator_groups as groups

# Their tensor operand gives only a shape, a dtype or a device.
_LIKE = groups.name_set("empty_like full_like ones_like rand_like randint_like randn_like zeros_like")
_NEW = groups.name_set("new_empty new_empty_strided new_full new_ones new_zeros")
_OFFSET_PARAMETERS = ("offs", "offsets")
_INDEX_PARAMETERS = ("index", "indices")


class Signature(NamedTuple):
    """The facts about one overload of an operator.

    Attributes:
        name: Its base name.
        parameters: Each one's position and default, by name.
        written: The parameters whose entries it changes.
        offsets: The parameters that say where runs of rows begin, and so affect no value.
        indices: The parameters that are indices.
        is_view: Whether its results view its first operand's memory.
        takes_only_shape: Whether it reads no entry of its operand.
        keeps_shape: Whether, of those, its result has the operand's shape.
    """

    name: str
    rule: Rule | None = None
    parameters: dict[str, tuple[int, Any]] = {}  # noqa: RUF012
    written: tuple[str, ...] = ()
    offsets: tuple[str, ...] = ()
    indices: tuple[str, ...] = ()
    is_view: bool = False
    is_pointwise: bool = False
    is_random: bool = False
    takes_only_shape: bool = False
    keeps_shape: bool = False

    def argument(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a call has passed for a parameter."""
        position, default = self.parameters[name]
        return args[position] if position < len(args) else kwargs.get(name, default)


@functools.cache
def signature_of(op: Any) -> Signature:
    """The signature of an overload. That of a higher-order operator has only a name."""
    if not op_schemas.is_overload(op):
        return Signature(str(op))
    full_name = str(op)
    name = groups.base_name(full_name)
    arguments = op_schemas.schema_of(op).arguments
    parameters = {each.name: (position, each.default) for position, each in enumerate(arguments)}
    changes_layout = torch.Tag.inplace_view in op.tags
    written = () if changes_layout else tuple(each.name for each in arguments if each.is_written)
    is_pointwise = torch.Tag.pointwise in op.tags or groups.is_in_group(full_name, groups.POINTWISE)
    rule = reductions.pointwise if is_pointwise and name != "copy" else RULES.get(name or full_name)
    return Signature(
        name=name or full_name,
        rule=rule,
        parameters=parameters,
        written=written,
        offsets=tuple(each for each in _OFFSET_PARAMETERS if each in parameters),
        indices=tuple(each for each in _INDEX_PARAMETERS if each in parameters),
        is_view=name == "_unsafe_view" or (bool(arguments) and arguments[0].is_aliased and not written),
        is_pointwise=is_pointwise,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        takes_only_shape=name in _LIKE or name in _NEW,
        keeps_shape=name in _LIKE,
    )
