"""What the IR from a file must satisfy before anything is built from it.

Each `ValueError` here ends the sentence "The program ... is refused:".
"""

from collections.abc import Container, Mapping

from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, Block, ProgramIR, ProgramStep, ValueType
from paceline.program.ir.sizes import FUNCTIONS, Expression
from paceline.program.ir.trees import referenced_names
from paceline.program.ir.weights import ProgramWeight
from paceline.values.format import DTYPES

MAX_DEPTH = 32


def validate(ir: ProgramIR, weights: Mapping[str, ProgramWeight]) -> None:
    """Raise a `ValueError` unless the program is well formed, and has only the allowed operations."""
    inputs = ir.block.inputs
    argument_names = referenced_names(ir.arguments)
    if argument_names != [name for name in inputs if name not in ir.weight_paths]:
        raise ValueError("its arguments are not its inputs")
    input_sizes = [size for name in argument_names for size in inputs[name].shape]
    free_sizes = {size for size in input_sizes if isinstance(size, str)}
    for expression in [*ir.guards, *input_sizes]:
        _validate_expression(expression, free_sizes)
    for name, path in ir.weight_paths.items():
        if name not in inputs or path not in weights:
            raise ValueError(f"it lacks the weight {path!r}")
        actual = ValueType.of(weights[path].tensor)
        if actual != inputs[name]:
            raise ValueError(f"its weight {path!r} is {actual}, not {inputs[name]}")
    _validate_block(ir.block, depth=0)


def _validate_block(block: Block, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"its blocks are nested more than {MAX_DEPTH} deep")
    defined = set(block.inputs)
    for step in block.steps:
        _require_defined(step.operands(), defined)
        if step.name in defined:
            raise ValueError(f"it gives the value {step.name!r} twice")
        defined.add(step.name)
        if not operators.is_storable(step.op):
            raise ValueError(f"{step.op!r} is not among the allowed operations")
        if not _arguments_fit(step):
            raise ValueError(f"the arguments of its step {step.name!r} do not fit {step.op}")
        for inner in step.blocks:
            _validate_block(inner, depth + 1)
    _require_defined(referenced_names(block.results), defined)
    for types in block.value_types().values():
        for value_type in types:
            _validate_type(value_type)


def _require_defined(names: list[str], defined: set[str]) -> None:
    for name in names:
        if name not in defined:
            raise ValueError(f"it uses the value {name!r} before any step gives it")


def _arguments_fit(step: ProgramStep) -> bool:
    if step.op in operators.CONTROL_FLOW:
        spec = operators.CONTROL_FLOW[step.op]
        return (
            len(step.blocks) == spec.block_count
            and all(len(block.inputs) == len(step.args) for block in step.blocks)
            and step.kwargs.keys() == set(spec.settings)
            and type(step.kwargs.get("carried", 0)) is int
        )
    if step.blocks:
        return False
    if step.op in operators.PYTHON:
        return not step.kwargs
    declared = operators.schema(step.op).arguments
    max_positional = sum(not argument.is_keyword_only for argument in declared)
    remaining = declared[len(step.args) :]
    allowed = {argument.name for argument in remaining}
    required = {argument.name for argument in remaining if not argument.has_default}
    return len(step.args) <= max_positional and required <= step.kwargs.keys() <= allowed


def _validate_type(value_type: ValueType) -> None:
    if value_type.dtype != NUMBER and value_type.dtype not in DTYPES:
        raise ValueError(f"it has the unknown dtype {value_type.dtype!r}")
    for size in value_type.shape:
        _validate_expression(size, symbols=None)


def _validate_expression(expression: Expression, symbols: Container[str] | None, depth: int = 0) -> None:
    """It may name only `symbols`, or with None any size."""
    match expression:
        case int():
            return
        case str() if symbols is None or expression in symbols:
            return
        case [str(name), *operands] if name in FUNCTIONS and depth < MAX_DEPTH:
            function = FUNCTIONS[name]
            extra_operands = len(operands) - function.min_operands
            if extra_operands == 0 or (extra_operands > 0 and function.is_variadic):
                for operand in operands:
                    _validate_expression(operand, symbols, depth + 1)
                return
    raise ValueError(f"it has the size {expression!r:.80}, which cannot be worked out")
