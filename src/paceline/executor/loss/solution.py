"""The joint loss and its derivatives, from what all ranks report of a formula's leaves.

A rank's *report* has an *entry* for each leaf, a short list of numbers:

    a sum       its count (1 if it is no mean), then its values in a form that adds up over ranks
    an input    its `Role`, its value, and that value in a form that adds up if it is a count
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paceline.errors import MismatchError
from paceline.executor.loss import counts
from paceline.executor.loss.counts import Role
from paceline.executor.loss.formula import Formula
from paceline.executor.loss.recording.nodes import Input, Leaf, Root, SampleSum
from paceline.executor.loss.recording.sites import MEMORY

Entry = list[float]
Report = list[Entry]
Seeds = list[tuple[Root, list[float]]]  # Where a backward pass starts, and with what gradients.

_TOLERANCE = 1e-5
_TOLERANCE_OF_PARAMETERS = 2e-4  # The ranks' processors may round differently.
TOLERANCE_OF_HALF_WIDTH = 2e-2


class UnreadableLossError(MismatchError, ValueError):
    """The ranks' losses are not known as one function of sums over samples."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"Cannot compute one process's loss from the ranks' losses: {reason}. If the whole loss is a "
            'mean, pass the count that it is over as weight=, or weight="samples". Otherwise compute it from '
            "paceline.gather of the model's outputs and their labels."
        )
        self.reason = reason


class Solution(NamedTuple):
    """The joint loss, and for each leaf that has a gradient the derivatives by its entry's values."""

    value: float
    derivatives: list[list[float] | None]


def entry_of_sum(node: SampleSum) -> Entry:
    """A sum's entry. A mean of nothing is NaN, and adds nothing."""
    count = _count_of(node)
    values = node.values() if count else [0.0] * node.size
    return [count, *(count * value**node.reduction.power for value in values)]


def entry_of_input(node: Input, role: Role) -> Entry:
    """An input's entry."""
    value = counts.value_of(node)
    degree, offset = counts.scaling_of(node)
    assert degree is not None
    if role is Role.EMPTY or value == offset:
        return [role, value, 0.0]
    return [role, value, math.copysign(abs(value - offset) ** (1 / degree), value - offset)]


def entry_of_average(node: Input, weight: float) -> Entry:
    """The entry of an input that has another value in each micro-batch, as a loss of gathered rows does."""
    return [Role.AVERAGED, weight, weight * counts.value_of(node)]


def entry_length(leaf: Leaf) -> int:
    """How many numbers a leaf's entry has."""
    return 1 + leaf.size if isinstance(leaf, SampleSum) else 3


def combine(leaf: Leaf, entries: Sequence[Entry]) -> Entry:
    """The entry of a leaf for the samples of all these entries together."""
    if isinstance(leaf, SampleSum):
        return list(map(sum, zip(*entries, strict=True)))
    roles, values, additive = zip(*entries, strict=True)
    role = min(roles)
    if role == Role.AVERAGED:  # A micro-batch from a line that no watched step has seen has no weight.
        return [role, *map(sum, zip(*(entry[1:] for entry in entries if entry[0] == role), strict=True))]
    tolerance = _TOLERANCE
    if role == Role.OF_PARAMETERS:
        tolerance = TOLERANCE_OF_HALF_WIDTH if leaf.is_half_width else _TOLERANCE_OF_PARAMETERS
    if role > Role.COUNT and not are_close(values, tolerance):
        is_reciprocal = any(0 < value < 1 for each, value, _ in entries if each == Role.UNDECIDED)
        role = Role.CONFLICT if role <= Role.CONSTANT or is_reciprocal else Role.COUNT
    return [role, values[0], sum(additive)]


def solve(formula: Formula, joint: Report, is_of_one_batch: bool = False) -> Solution:
    """Evaluate a formula on the combined entries of all ranks.

    Args:
        is_of_one_batch: Whether they are from one share alone, for which a count is its own total.

    Raises:
        UnreadableLossError: An input differs between ranks and is no count, or it may or may not be one.
    """
    values: list[list[float] | None] = []
    for leaf, entry in zip(formula.leaves, joint, strict=True):
        if isinstance(leaf, SampleSum):
            values.append(_joint_sum(leaf, entry))
        else:
            assert isinstance(leaf, Input)
            values.append(None if is_of_one_batch else _joint_input(leaf, entry))
    try:
        value, gradients = formula.evaluate(values)
    except RuntimeError as error:
        raise UnreadableLossError(f"its last operators cannot be repeated on the totals ({error})") from error
    for index, (leaf, gradient) in enumerate(zip(formula.leaves, gradients, strict=True)):
        if gradient and isinstance(leaf, SampleSum):
            slopes = _slopes(leaf, values[index] or [], _divisor(leaf, joint[index]))
            gradients[index] = [
                each / slope if slope else 0.0 for each, slope in zip(gradient, slopes, strict=True)
            ]
    return Solution(value, gradients)


def seed_of_sum(node: SampleSum, derivatives: list[float]) -> list[float]:
    """The gradient of this rank's sum, from the derivatives by its entry's values."""
    slopes = _slopes(node, node.values(), _count_of(node))
    return [each * slope if slope else 0.0 for each, slope in zip(derivatives, slopes, strict=True)]


def are_close(numbers: Sequence[float], tolerance: float = _TOLERANCE) -> bool:
    """Whether numbers are equal but for rounding, or are all NaN."""
    first = numbers[0]
    if math.isnan(first):
        return all(map(math.isnan, numbers))
    return all(math.isclose(number, first, rel_tol=tolerance) for number in numbers)


def _count_of(node: SampleSum) -> float:
    count = node.reduction.mean_over
    return 1.0 if count is None else float(count)


def _divisor(node: SampleSum, entry: Entry) -> float:
    return 1.0 if node.reduction.mean_over is None else entry[0]


def _slopes(node: SampleSum, values: list[float], count: float) -> list[float]:
    """The derivatives of `count * value ** power` by each value."""
    power = node.reduction.power
    if power == 1:
        return [count] * len(values)
    return [count * power * value ** (power - 1) if value else 0.0 for value in values]


def _joint_sum(node: SampleSum, entry: Entry) -> list[float]:
    divisor = _divisor(node, entry)
    return [(total / divisor) ** (1 / node.reduction.power) if divisor else math.nan for total in entry[1:]]


def _joint_input(node: Input, entry: Entry) -> list[float] | None:
    """A count's total, or None for a constant. Later steps keep to the decision."""
    role, value, total = entry
    if role == Role.AVERAGED:
        return [total / value] if value else None
    if role == Role.CONFLICT and node.has_grad and node.key in MEMORY.watched:
        raise UnreadableLossError(
            f"{node.site} uses a value that differs between ranks, though it was not seen to come from the "
            "batch. If it is a penalty, all that goes into it must be the same on all ranks: take gradients "
            "for it from executor.backward, and pass no weight"
        )
    if role == Role.CONFLICT:
        what = "a value that was not recorded as a sum" if node.has_grad else "a number that is no count"
        raise UnreadableLossError(f"{node.site} uses {what} and differs between ranks")
    if role == Role.UNDECIDED:
        raise UnreadableLossError(
            f"{node.site} uses {value:g}, which may be a constant or may count this rank's samples. Write "
            f"len(x) or mask.sum() for a count, and torch.tensor({value:g}) for a constant"
        )
    _check_guess(node, role, value)
    if role == Role.LIKELY_CONSTANT and value != 1:  # That may be `max(1, count)`.
        MEMORY.is_count[node.key] = False
    if role not in (Role.COUNT, Role.LIKELY_COUNT) or not total:
        return None
    MEMORY.is_count[node.key] = True
    degree, offset = counts.scaling_of(node)
    assert degree is not None
    return [math.copysign(abs(total) ** degree, total) + offset]


def _check_guess(node: Input, role: float, value: float) -> None:
    """Refuse a constant that was taken for a count when its term first appeared, in an unwatched step."""
    if role == Role.COUNT and node.is_watched:
        MEMORY.guessed_counts.discard(node.key)
    elif role == Role.LIKELY_COUNT and node.key not in MEMORY.watched:
        MEMORY.guessed_counts.add(node.key)
    elif role in (Role.CONSTANT, Role.LIKELY_CONSTANT) and value != 1 and node.key in MEMORY.guessed_counts:
        raise UnreadableLossError(
            f"{node.site} divides by the constant {value:g}, which an earlier step has taken for a count of "
            "this rank's samples. Compute the term from the first step on, with a factor of 0"
        )
