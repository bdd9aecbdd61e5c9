"""Rough costs of steps, in microseconds. They decide only whether threads are worth their hand-offs."""

import math
from collections.abc import Mapping

from paceline.program.ir import operators
from paceline.program.ir.aliasing import effects_of
from paceline.program.ir.nodes import NUMBER, Block, ProgramStep, ValueType
from paceline.program.ir.sizes import evaluate
from paceline.util import operator_groups

_CALL_COST = 2.0
_ELEMENT_COST = 5e-4
_MULTIPLY_ADD_COST = 4e-5
_THREADED_RUN_COST = 1000.0
_CHAIN_COST = 15.0
_MIN_GAIN = 0.1  # As a fraction of the time on one thread.

_PRODUCTS = (
    operator_groups.MATRIX_PRODUCTS | operator_groups.RECURRENT | {"einsum", "scaled_dot_product_attention"}
)


def is_worth_threads(serial_cost: float, parallel_cost: float, chain_count: int) -> bool:
    """Whether threads save enough, once the overheads of the run and of each chain of steps are added."""
    overhead = _THREADED_RUN_COST + _CHAIN_COST * chain_count
    return parallel_cost + overhead < (1 - _MIN_GAIN) * serial_cost


def step_costs(block: Block, sizes: Mapping[str, int]) -> list[float]:
    """The cost of each of the block's steps, at these free sizes."""
    value_types = block.value_types()
    return [_cost(step, value_types, sizes) for step in block.steps]


def _cost(step: ProgramStep, value_types: Mapping[str, list[ValueType]], sizes: Mapping[str, int]) -> float:
    if step.blocks:
        return max(sum(step_costs(block, sizes)) for block in step.blocks)
    effects = effects_of(step)
    is_view = effects.viewed and not effects.mutated
    if is_view or all(value_type.dtype == NUMBER for value_type in step.types):
        return _CALL_COST

    def element_count(value_type: ValueType) -> int:
        return abs(math.prod(evaluate(size, sizes) for size in value_type.shape))

    results_and_operands = [*step.types, *(each for name in step.operands() for each in value_types[name])]
    name = operators.base_name(step.op)
    if name.startswith("conv"):
        output, _, weight, *_ = results_and_operands
        filter_count = max(evaluate(weight.shape[0], sizes), 1)
        return _CALL_COST + _MULTIPLY_ADD_COST * element_count(output) * element_count(weight) / filter_count
    counts = sorted(map(element_count, results_and_operands))
    if name in _PRODUCTS:  # For two matrices and their product, this root is m * n * k.
        return _CALL_COST + _MULTIPLY_ADD_COST * math.sqrt(math.prod(counts[-3:]))
    return _CALL_COST + _ELEMENT_COST * max(counts)
