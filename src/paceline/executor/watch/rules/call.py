"""What a rule is given, what it may answer, and the table of rules."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from paceline.executor.watch import rows as row_maps
from paceline.executor.watch.rows import RowMap
from paceline.util.operator_groups import name_set


class Outcome(enum.Enum):
    """A rule's answer for results that have no rows."""

    SUM = "sums or means over the samples"


class RuleCall:
    """One call of an operator that has run, with at least one operand that has rows.

    Attributes:
        name: The operator's base name.
        results: Its tensors, in order.
        known: The rows of the operands that have any, by the `id` of each.
        is_share_of_one: Whether owners cannot tell a sample axis from any other.
    """

    __slots__ = ("_parameters", "args", "is_share_of_one", "known", "kwargs", "name", "results")

    def __init__(
        self,
        name: str,
        parameters: dict[str, tuple[int, Any]],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Tensor],
        known: dict[int, RowMap],
        is_share_of_one: bool,
    ) -> None:
        self.name = name
        self._parameters = parameters
        self.args = args
        self.kwargs = kwargs
        self.results = results
        self.known = known
        self.is_share_of_one = is_share_of_one

    @property
    def ndim(self) -> int:
        """The first result's number of dimensions."""
        return self.results[0].dim()

    def get(self, name: str, default: Any = None) -> Any:
        """An argument by its name in the schema, or `default` if this overload has no such parameter."""
        if name not in self._parameters:
            return default
        position, declared_default = self._parameters[name]
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, declared_default)

    def rows(self, operand: Any) -> RowMap:
        """An operand's rows. Those of a common tensor, or of a number, have neither owners nor axes."""
        found = self.known.get(id(operand))
        return found or row_maps.unknown(operand.dim() if isinstance(operand, Tensor) else 0)

    def has_rows(self, operand: Any) -> bool:
        """Whether an operand depends on the share."""
        return id(operand) in self.known

    def dims(self, name: str = "dim") -> list[int]:
        """The first operand's dimensions that an argument names, from 0. Naming none means all."""
        ndim = self.args[0].dim()
        given = self.get(name)
        if not ndim:
            return []
        if isinstance(given, int):
            return [given % ndim]
        return [dim % ndim for dim in given] if given else list(range(ndim))


# RowMap for all the results or for each, with None for a common one. Or it raises `SamplesMix`.
Answer = RowMap | Outcome | Sequence[RowMap | None] | None
Rule = Callable[[RuleCall], Answer]

RULES: dict[str, Rule] = {}


def rule(*groups: str | Iterable[str]) -> Callable[[Rule], Rule]:
    """Make a function the rule of these operators, in place of any that a wider group has given them."""

    def register(function: Rule) -> Rule:
        for group in groups:
            RULES.update(dict.fromkeys(name_set(group) if isinstance(group, str) else group, function))
        return function

    return register
