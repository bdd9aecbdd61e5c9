"""Tells which inputs of a loss are counts, which add up over ranks, and which are constants.

With equal shares `sum / len(x)` and `sum / 32` look alike. These decide, the first that applies:

1. A watched step has seen the number come from the share's size, or from `.item()` of a sum.
2. It does not divide a value that grows with the batch. Then it is a constant, the same on all ranks.
3. It differs between ranks, or on each equals a sum that the program has read, as by `int(mask.sum())`.
4. It is a constant if the code spells it out, if it fits the joint batch's size, or if not the share's.

A number that is left could be either, and the loss is refused.
"""

import enum
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from paceline.executor.data.share import ShareContext
from paceline.executor.loss.formula import Formula
from paceline.executor.loss.recording.nodes import Call, Input, LossNode, NodeUse, SampleSum
from paceline.executor.loss.recording.operands import facts_of
from paceline.executor.loss.recording.recorder import RECORDER
from paceline.executor.loss.recording.sites import MEMORY, Key
from paceline.executor.watch import ShareScaling

_PROPORTIONAL = ShareScaling(1.0, 0.0)
_DIVISIONS = ("div", "true_divide")
_SCALINGS = (*_DIVISIONS, "mul")
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


class Role(enum.IntEnum):
    """What one rank takes an input for. Where ranks differ, the first of these holds."""

    CONFLICT = enum.auto()  # It must be equal on all ranks, and is not.
    AVERAGED = enum.auto()  # Over micro-batches.
    COUNT = enum.auto()
    OF_PARAMETERS = enum.auto()  # Ranks compute it alike, but their CPUs may round differently.
    CONSTANT = enum.auto()
    # The rest are counts if they differ between ranks.
    LIKELY_CONSTANT = enum.auto()
    UNDECIDED = enum.auto()
    LIKELY_COUNT = enum.auto()
    EMPTY = enum.auto()  # A count of nothing that is kept from zero, as by `max(1, count)`.


class Analysis(NamedTuple):
    """The roles of a formula's inputs, and its degree: 0 for a mean, and 1 if it grows as a sum does."""

    roles: dict[Input, Role]
    degree: float


def analyze(formula: Formula, context: ShareContext, reads: Collection[float]) -> Analysis:
    """Find each input's role on this rank.

    Args:
        reads: The values of the sums that the program has turned into Python numbers.
    """
    roles: dict[Input, Role] = {}
    degrees: dict[LossNode, float] = {}
    for node in formula.nodes:
        if isinstance(node, SampleSum):
            degrees[node] = 1 / node.reduction.power if node.reduction.mean_over is None else 0.0
        elif isinstance(node, Input):
            scaling = node.scaling
            degrees[node] = (scaling and scaling.degree) or 0.0
            roles[node] = Role.COUNT if degrees[node] else _role_of_constant(node)
        elif isinstance(node, Call):
            _judge_operands(node, roles, degrees, context, reads)
            degrees[node] = _degree_of_call(node, degrees)
    return Analysis(roles, degrees[formula.root.node])


def note_watched(formula: Formula) -> None:
    """Remember the leaves that a watched step has seen, in place of what earlier steps have guessed."""
    scalings: dict[Key, ShareScaling | None] = {}
    positions: dict[Key, str | None] = {}
    for leaf in formula.leaves:
        if not leaf.is_watched:
            continue
        if leaf.key not in MEMORY.watched:
            MEMORY.watched.add(leaf.key)
            MEMORY.is_count.pop(leaf.key, None)
        if positions.setdefault(leaf.key, leaf.loop_position) != leaf.loop_position:
            MEMORY.looped.add(leaf.key)
        if not isinstance(leaf, Input) or (not leaf.watched_scaling and value_of(leaf) == 1):
            continue  # The 1 may be that of `max(1, count)`.
        if scalings.setdefault(leaf.key, leaf.watched_scaling) != leaf.watched_scaling:
            MEMORY.ambiguous.add(leaf.key)
            RECORDER.needs_watching.add(leaf.key)


def scaling_of(count: Input) -> ShareScaling:
    """How a count depends on the share's size."""
    scaling = count.scaling
    return scaling if scaling and scaling.degree else _PROPORTIONAL


def value_of(node: Input) -> float:
    """An input's number. For several, a checksum by which ranks can compare them."""
    values = node.values()
    return values[0] if node.size == 1 else sum(position * value for position, value in enumerate(values, 1))


def _role_of_constant(node: Input) -> Role:
    return Role.OF_PARAMETERS if node.has_grad and node.key in MEMORY.watched else Role.CONSTANT


def _judge_operands(
    call: Call,
    roles: dict[Input, Role],
    degrees: dict[LossNode, float],
    context: ShareContext,
    reads: Collection[float],
) -> None:
    """Revise the role of a divisor or a factor, now that it is known what it acts on."""
    name = facts_of(call.op).name
    if name not in _SCALINGS or len(call.operands) != 2:
        return
    first, second = (operand.node for operand in call.operands)
    divides_sum = name != "mul" and degrees[first] > 0
    if isinstance(second, Input) and second.size == 1 and not second.has_grad:
        role = _known_role(second, first, context, reads)
        if role is None and divides_sum:
            role = _role_of_divisor(second, first, context, reads)
        roles[second] = role = role or _role_of_factor(second, context, reads)
        is_count = role in (Role.COUNT, Role.LIKELY_COUNT) or (role is Role.EMPTY and divides_sum)
        if not degrees[second] and (is_count or (role is Role.UNDECIDED and not context.sizes)):
            degrees[second] = 1.0
    if divides_sum and degrees[second] > 0:  # This is the count, so an earlier divisor is not.
        while isinstance(first, Call) and facts_of(first.op).name in _DIVISIONS:
            first, earlier = (operand.node for operand in first.operands)
            if isinstance(earlier, Input) and roles[earlier] in (Role.LIKELY_CONSTANT, Role.UNDECIDED):
                roles[earlier] = Role.CONSTANT


def _known_role(node: Input, other: LossNode, context: ShareContext, reads: Collection[float]) -> Role | None:
    """The role that a watched step or an earlier one has given a number, which acts on `other`."""
    scaling = node.scaling
    if scaling:
        is_count = bool(scaling.degree)
    elif node.key in MEMORY.is_count and node.key not in MEMORY.ambiguous:
        is_count = MEMORY.is_count[node.key]
    else:
        return None
    if not is_count:
        return Role.CONSTANT
    may_be_empty = scaling_of(node).degree == 1 and not _is_share_size(node, context)
    return Role.EMPTY if may_be_empty and _is_kept_from_zero(node, other, context, reads) else Role.COUNT


def _is_share_size(node: Input, context: ShareContext) -> bool:
    """Whether a count has been the number of samples in all steps so far, as `len(x)` is."""
    if value_of(node) != context.samples or (node.is_watched and not node.watched_scaling):
        MEMORY.unlike_share_size.add(node.key)
    return node.scaling is not None and node.key not in MEMORY.unlike_share_size


def _is_kept_from_zero(node: Input, other: LossNode, context: ShareContext, reads: Collection[float]) -> bool:
    """Whether a number stands for a count of nothing, as the 1 of `max(1, count)` may."""
    value = value_of(node)
    if not 0 < value <= 1 or _is_among(value, reads):
        return False
    sums = _sums_in(other)
    return 0 in reads or _have_no_rows(sums) or (context.samples != 1 and _are_zero(sums))


def _role_of_factor(node: Input, context: ShareContext, reads: Collection[float]) -> Role:
    """The role of a number that divides no sum. It is a constant, unless it may well be a count."""
    value = value_of(node)
    if value == node.site.literal or not context.sizes:
        return Role.CONSTANT
    if node.is_watched and value == 1:
        if type(value) is int and 0 in reads and 1 not in reads:
            return Role.EMPTY
        is_suspect = type(value) is int and 1 in reads
    elif node.is_watched:
        is_suspect = _is_among(value, reads)
    else:
        samples = context.samples or 1
        is_suspect = node.key not in MEMORY.watched and samples > 1 and value in (samples, 1 / samples)
    return Role.UNDECIDED if is_suspect else Role.CONSTANT


def _role_of_divisor(
    node: Input, dividend: LossNode, context: ShareContext, reads: Collection[float]
) -> Role:
    """The role of a number that divides a value which grows with the batch."""
    if _is_kept_from_zero(node, dividend, context, reads):
        return Role.EMPTY
    value = value_of(node)
    is_read = _is_among(value, reads)
    if not (is_read or (math.isfinite(value) and math.isclose(value, round(value), abs_tol=1e-3))):
        return Role.CONSTANT
    sums = _sums_in(dividend)
    is_watched = node.key in MEMORY.watched
    is_literal = value == node.site.literal
    shape = sums[0].reduction.summed_shape if sums else ()
    if not context.sizes:  # Outside a loop over batches, only the summed tensor tells the share's size.
        if is_read or value % max(shape[0] if shape else 1, 1) == 0:
            return Role.LIKELY_COUNT
        return Role.CONSTANT if is_literal else Role.UNDECIDED
    if is_literal:
        return Role.CONSTANT
    is_length_of_chunk = value == 1 and shape[:1] == (1,) and context.samples != 1
    if is_read or is_length_of_chunk:
        return Role.LIKELY_COUNT
    samples = context.samples or 1
    multiples = _products_besides(samples, shape)
    is_of_joint_batch = value / max(sum(filter(None, context.sizes)), 1) in multiples
    if is_watched:
        is_of_share = value / samples in multiples and value != 1 and node.dtype is None
        return Role.UNDECIDED if is_of_share and not is_of_joint_batch else Role.LIKELY_CONSTANT
    if value % samples or (is_of_joint_batch and value != math.prod(shape)):
        return Role.LIKELY_CONSTANT
    return Role.LIKELY_COUNT


def _is_among(value: float, reads: Collection[float]) -> bool:
    """An epsilon may have been added."""
    return any(math.isclose(value, read, rel_tol=1e-4) for read in reads)


def _sums_in(node: LossNode) -> list[SampleSum]:
    """The sums that a dividend is made of."""
    return Formula(NodeUse(node, None, False)).sums


def _have_no_rows(sums: list[SampleSum]) -> bool:
    """Whether sums are of no values, or only of ignored labels."""
    reductions = [each.reduction for each in sums]
    return all(0 in each.summed_shape or (each.labels is not None and not each.labels) for each in reductions)


def _are_zero(sums: list[SampleSum]) -> bool:
    """Whether sums are zero, as those of masked values are where the mask has none."""
    return not any(any(each.values()) for each in sums)


def _products_besides(samples: int, shape: tuple[int, ...]) -> set[float]:
    """What a count of a tensor's values may be for each sample: the products of its other dimensions."""
    sizes = [size for size in shape if size > 1]
    for position, size in enumerate(sizes):
        if size % samples == 0:
            sizes[position] //= samples
            break
    choices = itertools.product(*((1, size) for size in sizes))
    return set(map(math.prod, choices))


def _degree_of_call(call: Call, degrees: dict[LossNode, float]) -> float:
    name = facts_of(call.op).name
    operands = [degrees[operand.node] for operand in call.operands]
    if name == "mul":
        return sum(operands)
    if name in _DIVISIONS:
        return operands[0] - operands[1]
    exponent = call.operands[-1].node
    if name == "pow" and isinstance(exponent, Input) and exponent.size == 1:
        return operands[0] * value_of(exponent)
    return max(operands) * _POWERS.get(name, 1.0)
