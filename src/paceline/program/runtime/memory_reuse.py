"""The pass that lets an elementwise step write over a temporary that nothing else reads."""

from collections import Counter

from msgspec.structs import replace

from paceline.program.ir import operators
from paceline.program.ir.nodes import Block, ProgramStep, ValueType
from paceline.program.ir.sizes import UNKNOWN, symbols_in
from paceline.program.ir.trees import ValueRef, referenced_names
from paceline.util import operator_groups
from paceline.util.operator_groups import base_name, name_set

_UNARY = name_set("abs clamp cos exp gelu hardtanh leaky_relu neg relu rsqrt sigmoid silu sin sqrt tanh")
_BINARY = name_set("add div mul sub")
_IN_PLACE_VARIANTS = {
    **{f"aten.{name}.default": f"aten.{name}_.default" for name in _UNARY},
    **{f"aten.{name}.Tensor": f"aten.{name}_.Tensor" for name in _BINARY},
}
_ALLOCATING = operator_groups.MATRIX_PRODUCTS | name_set(
    "batch_norm conv1d conv2d conv3d embedding layer_norm"
)
_FLOATS = ("float16", "bfloat16", "float32", "float64")


def with_memory_reuse(block: Block) -> Block:
    """The block, with steps made in-place wherever that changes no result.

    It is valid only where no gradient is recorded; and not under autocast, which changes the dtypes.
    """
    if _may_drop_a_free_size(block):
        return block
    use_counts = Counter(referenced_names(block.results))
    for step in block.steps:
        use_counts.update(step.operands())
    temporaries = {
        step.name: step.types for step in block.steps if use_counts[step.name] == 1 and _owns_its_result(step)
    }

    def can_overwrite_operand(step: ProgramStep) -> bool:
        if step.op not in _IN_PLACE_VARIANTS or not step.args or not isinstance(step.args[0], ValueRef):
            return False
        return temporaries.get(step.args[0].name) == step.types and all(map(_is_known_float, step.types))

    steps = [
        replace(step, op=_IN_PLACE_VARIANTS[step.op]) if can_overwrite_operand(step) else step
        for step in block.steps
    ]
    return replace(block, steps=steps)


def _owns_its_result(step: ProgramStep) -> bool:
    """Whether the step's value is certain to be no view of a value that is still in use."""
    if step.op in _IN_PLACE_VARIANTS:
        return True
    name, _, variant = step.op.removeprefix("aten.").partition(".")
    return name == base_name(step.op) and name in _ALLOCATING and "out" not in variant


def _is_known_float(value_type: ValueType) -> bool:
    return value_type.dtype in _FLOATS and all(UNKNOWN not in symbols_in(size) for size in value_type.shape)


def _may_drop_a_free_size(block: Block) -> bool:
    """Whether a `squeeze` could find a free size to be 1. Later steps then have other shapes than traced."""
    value_types = block.value_types()
    for step in block.steps:
        if base_name(step.op) != "squeeze":
            continue
        arguments = operators.named_arguments(step)
        shape = value_types[arguments["self"].name][0].shape
        dims = arguments.get("dim", range(len(shape)))
        if type(dims) is int:
            dims = [dims]
        if shape and any(type(shape[dim]) is not int for dim in dims):
            return True
    return any(_may_drop_a_free_size(inner) for step in block.steps for inner in step.blocks)
