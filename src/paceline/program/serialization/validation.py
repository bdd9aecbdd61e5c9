"""What a description from a file must satisfy before anything is built from it."""

from collections.abc import Container, Mapping

from paceline.program.ir import operators
from paceline.program.ir.nodes import NUMBER, Block, Description, Form, Step, names_in
from paceline.program.ir.sizes import FUNCTIONS, Expression
from paceline.program.ir.weights import Weight
from paceline.values.format import DTYPE_NAMES, DTYPES

MAX_DEPTH = 32
_ANY_NUMBER_OF_OPERANDS = ("Add", "Mul", "And", "Or", "Max", "Min")


def check(description: Description, weights: Mapping[str, Weight]) -> None:
    """A `ValueError` says what is wrong."""
    inputs, given = description.block.inputs, names_in(description.arguments)
    if given != [name for name in inputs if name not in description.weights]:
        raise ValueError("its arguments are not its inputs")
    free = {size for name in given for size in inputs[name].shape if isinstance(size, str)}
    for expression in [*description.conditions, *(size for name in given for size in inputs[name].shape)]:
        _check_expression(expression, free)
    for name, path in description.weights.items():
        if name not in inputs or path not in weights:
            raise ValueError(f"it lacks the weight {path!r}")
        tensor = weights[path].tensor
        if (actual := Form(DTYPE_NAMES[tensor.dtype], list(tensor.shape))) != inputs[name]:
            raise ValueError(f"its weight {path!r} is {actual}, not {inputs[name]}")
    _check_block(description.block, 0)


def _check_block(block: Block, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"its blocks are nested more than {MAX_DEPTH} deep")
    defined = set(block.inputs)
    for step in block.steps:
        _check_defined(step.operands(), defined)
        if step.name in defined:
            raise ValueError(f"it gives the value {step.name!r} twice")
        defined.add(step.name)
        _check_step(step)
        for inner in step.blocks:
            _check_block(inner, depth + 1)
    _check_defined(names_in(block.results), defined)
    for forms in block.forms().values():
        for form in forms:
            if form.dtype != NUMBER and form.dtype not in DTYPES:
                raise ValueError(f"it has the unknown dtype {form.dtype!r}")
            for size in form.shape:
                _check_expression(size, None)


def _check_defined(names: list[str], defined: set[str]) -> None:
    for name in names:
        if name not in defined:
            raise ValueError(f"it uses the value {name!r} before any step gives it")


def _check_step(step: Step) -> None:
    if not operators.is_storable(step.op):
        raise ValueError(f"{step.op!r} is not among the allowed operations")
    if step.op in operators.CONTROL:
        _, count, settings = operators.CONTROL[step.op]
        fits = [len(block.inputs) for block in step.blocks] == [len(step.args)] * count
        fits &= step.kwargs.keys() == set(settings) and type(step.kwargs.get("carried", 0)) is int
    elif step.op in operators.PYTHON:
        fits = not step.blocks and not step.kwargs
    else:
        declared = operators.overload(step.op)._schema.arguments
        rest = {each.name: each for each in declared[len(step.args) :]}
        fits = not step.blocks and len(step.args) <= sum(not each.kwarg_only for each in declared)
        required = {name for name, each in rest.items() if not each.has_default_value()}
        fits &= required <= step.kwargs.keys() <= rest.keys()
    if not fits:
        raise ValueError(f"the arguments of its step {step.name!r} do not fit {step.op}")


def _check_expression(expression: Expression, free: Container[str] | None, depth: int = 0) -> None:
    match expression:
        case int():
            return
        case str() if free is None or expression in free:
            return
        case [str(name), *operands] if name in FUNCTIONS and depth < MAX_DEPTH:
            least = 1 if name == "Not" else 2
            if len(operands) == least or (len(operands) > least and name in _ANY_NUMBER_OF_OPERANDS):
                for operand in operands:
                    _check_expression(operand, free, depth + 1)
                return
    raise ValueError(f"it has the size {expression!r:.80}, which cannot be worked out")
