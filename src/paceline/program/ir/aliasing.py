"""What each step reads and writes, from which the graph engine derives the order.

A value's name is a variable that is written once. The memory behind it is the variable of the value that
first had it: a step that reads a view reads that too, and one that works in place writes it.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from paceline._torch.operators import op_schemas
from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, Block, ProgramStep
from paceline.program.ir.trees import referenced_names
from paceline.util import operator_groups
from paceline.util.operator_groups import base_name, is_in_group, name_set

# Variables that stand for global state, not for a value. Steps that write one are kept, and in order.
RANDOM_STATE = "random state"  # So a seed gives what it gives eagerly.
ASSERTIONS = "checks"

# A composite operator may return its first operand, as dropout does, and not declare it. These never do.
_NEVER_A_VIEW = name_set(
    "clone cross_entropy_loss log_softmax pad scaled_dot_product_attention softmax"
).union(
    operator_groups.BASIC_POINTWISE,
    operator_groups.MATRIX_PRODUCTS,
    operator_groups.LAYERS,
    operator_groups.NORMS,
    operator_groups.RECURRENT,
    operator_groups.RECURRENT_CELLS,
)
# These update their running statistics if that argument is true, and do not declare it.
_STATISTICS_SWITCHES = {"batch_norm": "training", "instance_norm": "use_input_stats"}
# An operator that is tagged as random draws nothing if one of these arguments is false or 0.
_RANDOMNESS_SWITCHES = ("train", "training", "dropout", "dropout_p")


class StepEffects(NamedTuple):
    """What a step does beside reading its operands and giving its value."""

    mutated: list[str]  # Operands that it writes to.
    viewed: list[str]  # Operands whose memory its value may share.
    global_state: list[str]  # Which of `RANDOM_STATE` and `ASSERTIONS` it writes.


class StepAccess(NamedTuple):
    """A step, and all the variables that it reads and writes."""

    step: ProgramStep
    reads: tuple[str, ...]
    writes: tuple[str, ...]


class AliasAnalysis:
    """Works out which memory each value of a block may lie in, and so what each step touches.

    Args:
        block: The block to analyse.
        input_aliases: For inputs that may overlap, one name for their common memory.

    Attributes:
        accesses: One for each step, in order.
        input_memory: The memory of the inputs, which outlives the block.
        written: Every variable that some step writes.
    """

    def __init__(self, block: Block, input_aliases: Mapping[str, str] = {}) -> None:
        self._memory = {name: [input_aliases.get(name, name)] for name in block.inputs}
        self.input_memory = set(self.memory_of(block.inputs))
        self.accesses = [self._add_step(step) for step in block.steps]
        self.written = {name for access in self.accesses for name in access.writes}

    def memory_of(self, names: Iterable[str]) -> list[str]:
        """The variables of all the memory that these values may lie in."""
        return list(dict.fromkeys(memory for name in names for memory in self._memory[name]))

    def live_accesses(self, results: list[str]) -> list[StepAccess]:
        """The accesses without dead code: the steps that affect neither `results` nor anything outside."""
        needed = {*results, *self.memory_of(results), *self.input_memory, RANDOM_STATE, ASSERTIONS}
        live = []
        for access in reversed(self.accesses):
            if not needed.isdisjoint(access.writes):
                needed.update(access.reads)
                live.append(access)
        return live[::-1]

    def _add_step(self, step: ProgramStep) -> StepAccess:
        effects = effects_of(step)
        operands = step.operands()
        self._memory[step.name] = self.memory_of(effects.viewed) or [step.name]
        reads = tuple(dict.fromkeys([*operands, *self.memory_of(operands)]))
        writes = (step.name, *self.memory_of(effects.mutated), *effects.global_state)
        return StepAccess(step, reads, writes)


def effects_of(step: ProgramStep) -> StepEffects:
    """The effects that a step may have: those that its operator declares, and those that it does not."""
    if step.op in operators.CONTROL_FLOW:
        return _control_flow_effects(step)
    if step.op in operators.PYTHON:
        viewed = step.operands() if step.op == "python.getitem" else []
        return StepEffects(mutated=[], viewed=viewed, global_state=[])
    arguments = operators.named_arguments(step)
    return StepEffects(
        mutated=_mutated_operands(step, arguments),
        viewed=_viewed_operands(step, arguments),
        global_state=_written_global_state(step, arguments),
    )


def _mutated_operands(step: ProgramStep, arguments: Mapping[str, Any]) -> list[str]:
    written = [argument.name for argument in operators.schema(step.op).arguments if argument.is_written]
    switch = _STATISTICS_SWITCHES.get(base_name(step.op))
    if switch and arguments.get(switch):
        written += ["running_mean", "running_var"]
    return referenced_names([arguments[name] for name in written])


def _viewed_operands(step: ProgramStep, arguments: Mapping[str, Any]) -> list[str]:
    if not base_name(step.op):  # A custom operator may return any of its operands.
        return step.operands()
    aliased = [argument.name for argument in operators.schema(step.op).arguments if argument.is_aliased]
    declared = referenced_names([arguments[name] for name in aliased])
    if base_name(step.op) == "_unsafe_view" or (not declared and _may_return_its_operand(step)):
        return next(filter(None, map(referenced_names, step.args)), [])
    return declared


def _may_return_its_operand(step: ProgramStep) -> bool:
    gives_number = [value_type.dtype for value_type in step.types] == [NUMBER]
    is_composite = op_schemas.is_composite(operators.overload(step.op))
    return is_composite and not gives_number and not is_in_group(step.op, _NEVER_A_VIEW)


def _written_global_state(step: ProgramStep, arguments: Mapping[str, Any]) -> list[str]:
    is_random = torch.Tag.nondeterministic_seeded in operators.overload(step.op).tags
    is_switched_off = any(arguments.get(switch) == 0 for switch in _RANDOMNESS_SWITCHES)
    is_custom = not base_name(step.op)
    written = []
    if (is_random and not is_switched_off) or is_custom:
        written.append(RANDOM_STATE)
    if not operators.schema(step.op).has_result:
        written.append(ASSERTIONS)
    return written


def _control_flow_effects(step: ProgramStep) -> StepEffects:
    carried = step.args[: step.kwargs.get("carried", 0)]  # A loop that never runs returns these.
    effects = StepEffects(mutated=[], viewed=referenced_names(carried), global_state=[])
    for block in step.blocks:
        inner = AliasAnalysis(block)
        returned = set(inner.memory_of(referenced_names(block.results)))
        for name, operand in zip(block.inputs, step.args, strict=True):
            if name in inner.written:
                effects.mutated.extend(referenced_names(operand))
            if name in returned:
                effects.viewed.extend(referenced_names(operand))
        effects.global_state.extend(name for name in (RANDOM_STATE, ASSERTIONS) if name in inner.written)
    return effects
