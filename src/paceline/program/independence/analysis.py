"""Follows the batch through a program, and says at which step its rows may mix.

Each value is the same for every batch, or has one dimension along which the rows lie. Shapes show which that
is, and `rules` say whether a step keeps the rows apart. A step without a rule is refused.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from paceline.program.independence.rules import (
    Dependence,
    RowLayout,
    RowsMayMix,
    batch_dim,
    dependence_of,
)
from paceline.program.ir import operators
from paceline.program.ir.aliasing import RANDOM_STATE, AliasAnalysis
from paceline.program.ir.nodes import Block, ProgramIR, ProgramStep
from paceline.program.ir.sizes import BATCH
from paceline.program.ir.trees import ValueRef, referenced_names


class RowDims(NamedTuple):
    """The dimension along which the rows lie, by the name of each value. None if it has no rows."""

    inputs: dict[str, int | None]
    results: dict[str, int | None]


def find_row_dims(ir: ProgramIR) -> RowDims:
    """Where a program's inputs can be split, and its results joined, without changing what it computes.

    Raises:
        ValueError: It is not known to treat the rows independently.
    """
    try:
        input_dims = _input_dims(ir)
        layouts = {name: RowLayout(dim) for name, dim in input_dims.items() if dim is not None}
        dependences = _follow_block(ir.block, [layouts.get(name) for name in ir.block.inputs])
        return RowDims(inputs=input_dims, results=_result_dims(ir.block, dependences))
    except RowsMayMix as reason:
        raise ValueError(f"This program is not known to treat rows independently: {reason}.") from None


def _input_dims(ir: ProgramIR) -> dict[str, int | None]:
    types = {name: ir.block.inputs[name] for name in referenced_names(ir.arguments)}
    dims = {name: batch_dim(value_type) for name, value_type in types.items()}
    if not any(value_type.shape[:1] == [BATCH] for value_type in types.values()):
        raise RowsMayMix("its batch size is fixed. The module may have turned it into a plain int")
    if any(dim is not None and types[name].shape[dim] != BATCH for name, dim in dims.items()):
        raise RowsMayMix("an input has several entries for each row")
    return dims


def _result_dims(block: Block, dependences: dict[str, Dependence]) -> dict[str, int | None]:
    dims: dict[str, int | None] = {}
    for name in referenced_names(block.results):
        match dependences[name]:
            case None:
                dims[name] = None
            case RowLayout(dim=dim, outer=1, position_scale=0):
                dims[name] = dim
            case _:
                raise RowsMayMix(f"its result {name} does not hold one row after another")
    if all(dim is None for dim in dims.values()):
        raise RowsMayMix("none of its results has rows")
    return dims


def _follow_block(block: Block, inputs: list[Dependence]) -> dict[str, Dependence]:
    """How each live value of the block depends on the batch, given how its inputs do."""
    aliasing = AliasAnalysis(block)
    value_types = block.value_types()
    dependences = dict(zip(block.inputs, inputs, strict=True))
    for step, _, writes in aliasing.live_accesses(referenced_names(block.results)):
        try:
            if mutated := aliasing.input_memory.intersection(writes):
                reason = f"changes {min(mutated)}, which would happen on one worker only"
                raise RowsMayMix(reason, needs_eval=True)
            if RANDOM_STATE in writes and operators.base_name(step.op):
                raise RowsMayMix("draws random numbers", needs_eval=True)
            if step.blocks:
                dependences[step.name] = _follow_control_flow(step, dependences)
            else:
                dependences[step.name] = dependence_of(step, dependences, value_types)
        except RowsMayMix as error:
            advice = ". Capture it in eval mode" if error.needs_eval else ""
            raise RowsMayMix(f"`{step}` {error}{advice}") from None
    return dependences


def _follow_control_flow(step: ProgramStep, dependences: dict[str, Dependence]) -> Dependence:
    if any(dependences[name] is not None for name in referenced_names(step.kwargs)):
        raise RowsMayMix("branches on the batch")
    inputs = _look_up(step.args, dependences)
    results_by_block = []
    for block in step.blocks:
        try:
            inner = _follow_block(block, inputs)
        except RowsMayMix as reason:
            raise RowsMayMix(f"holds a block in which {reason}") from None
        results = block.results if isinstance(block.results, list | tuple) else [block.results]
        results_by_block.append(_look_up(results, inner))

    alternatives = results_by_block
    if step.op == "while_loop":
        of_condition, of_body = results_by_block
        if of_condition != [None]:
            raise RowsMayMix("loops for as long as the batch decides")
        alternatives = [inputs[: step.kwargs["carried"]], of_body]  # The body may never run.
    if any(alternative != alternatives[0] for alternative in alternatives):
        raise RowsMayMix("does not always leave the rows in the same place")
    return alternatives[0]


def _look_up(values: Iterable[Any], dependences: dict[str, Dependence]) -> list[Dependence]:
    return [dependences[value.name] if isinstance(value, ValueRef) else None for value in values]
