"""Expressions in a program's free sizes, the sizes of inputs that may vary from call to call.

An expression is a number, the name of a size, or a list of a function's name and its operands:
`["Mul", 2, "batch"]`.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Expression = Any
BATCH = "batch"
UNKNOWN = "?"  # A size that depends on data.


class SizeFunction(NamedTuple):
    """A function that an expression may apply."""

    compute: Callable[..., Any]
    infix: str | None = None  # What is printed between its operands. Without one, it prints as a call.
    min_operands: int = 2
    is_variadic: bool = False


# By SymPy's names, which files store.
FUNCTIONS = {
    "Add": SizeFunction(lambda *terms: sum(terms), " + ", is_variadic=True),
    "Mul": SizeFunction(lambda *factors: math.prod(factors), "*", is_variadic=True),
    "FloorDiv": SizeFunction(operator.floordiv, "//"),
    "Mod": SizeFunction(operator.mod, " % "),
    "Equality": SizeFunction(operator.eq, " == "),
    "Unequality": SizeFunction(operator.ne, " != "),
    "StrictLessThan": SizeFunction(operator.lt, " < "),
    "LessThan": SizeFunction(operator.le, " <= "),
    "StrictGreaterThan": SizeFunction(operator.gt, " > "),
    "GreaterThan": SizeFunction(operator.ge, " >= "),
    "And": SizeFunction(lambda *claims: all(claims), " and ", is_variadic=True),
    "Or": SizeFunction(lambda *claims: any(claims), " or ", is_variadic=True),
    "Not": SizeFunction(operator.not_, min_operands=1),
    "Max": SizeFunction(max, is_variadic=True),
    "Min": SizeFunction(min, is_variadic=True),
}
_SYNONYMS = {"PythonMod": "Mod", "CleanDiv": "FloorDiv"}


def from_sympy(expression: Any, names: Mapping[Any, str]) -> Expression:
    """Convert a SymPy expression, given its symbols' names. A part with no equivalent becomes `UNKNOWN`."""
    if getattr(expression, "is_Integer", False):
        return int(expression)
    function = type(expression).__name__
    function = _SYNONYMS.get(function, function)
    if function == "Pow":
        base, exponent = expression.args
        if exponent.is_Integer and exponent > 0:
            return ["Mul", *(from_sympy(base, names) for _ in range(int(exponent)))]
    if function in FUNCTIONS:
        return [function, *(from_sympy(operand, names) for operand in expression.args)]
    return names.get(expression, UNKNOWN)


def evaluate(expression: Expression, sizes: Mapping[str, int]) -> Any:
    """The number or truth value of an expression at these sizes."""
    if isinstance(expression, list):
        function, *operands = expression
        return FUNCTIONS[function].compute(*(evaluate(operand, sizes) for operand in operands))
    return sizes[expression] if isinstance(expression, str) else expression


def symbols_in(expression: Expression) -> list[str]:
    """The names of the sizes in an expression, with repetitions."""
    if isinstance(expression, list):
        _, *operands = expression
        return [name for operand in operands for name in symbols_in(operand)]
    return [expression] if isinstance(expression, str) else []


def to_text(expression: Expression, is_nested: bool = False) -> str:
    """An expression as Python would write it."""
    if not isinstance(expression, list):
        return str(expression)
    function, *operands = expression
    infix = FUNCTIONS[function].infix
    if infix is None:
        return f"{function.lower()}({', '.join(map(to_text, operands))})"
    text = infix.join(to_text(operand, is_nested=True) for operand in operands)
    return f"({text})" if is_nested else text
