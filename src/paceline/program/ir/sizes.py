"""Expressions in a program's free sizes: a number, a name, or a list of a function and its operands."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

Expression = Any
BATCH = "batch"
UNKNOWN = "?"  # A size that depends on data.

# By SymPy's names: how each is computed, and the sign that is written between its operands.
FUNCTIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "Add": (lambda *terms: sum(terms), " + "),
    "Mul": (lambda *factors: math.prod(factors), "*"),
    "FloorDiv": (operator.floordiv, "//"),
    "Mod": (operator.mod, " % "),
    "Equality": (operator.eq, " == "),
    "Unequality": (operator.ne, " != "),
    "StrictLessThan": (operator.lt, " < "),
    "LessThan": (operator.le, " <= "),
    "StrictGreaterThan": (operator.gt, " > "),
    "GreaterThan": (operator.ge, " >= "),
    "And": (lambda *claims: all(claims), " and "),
    "Or": (lambda *claims: any(claims), " or "),
    "Not": (operator.not_, ""),
    "Max": (max, ""),
    "Min": (min, ""),
}
_SYNONYMS = {"PythonMod": "Mod", "CleanDiv": "FloorDiv"}


def from_sympy(expression: Any, names: Mapping[Any, str]) -> Expression:
    """With `UNKNOWN` for each part that has no such form."""
    kind, operands = type(expression).__name__, expression.args
    if getattr(expression, "is_Integer", False):
        return int(expression)
    if kind == "Pow" and operands[1].is_Integer and operands[1] > 0:
        kind, operands = "Mul", [operands[0]] * int(operands[1])
    if (kind := _SYNONYMS.get(kind, kind)) in FUNCTIONS:
        return [kind, *(from_sympy(operand, names) for operand in operands)]
    return names.get(expression, UNKNOWN)


def evaluated(expression: Expression, sizes: Mapping[str, int]) -> Any:
    if isinstance(expression, list):
        return FUNCTIONS[expression[0]][0](*(evaluated(operand, sizes) for operand in expression[1:]))
    return sizes[expression] if isinstance(expression, str) else expression


def mentioned(expression: Expression) -> list[str]:
    if isinstance(expression, list):
        return [name for operand in expression[1:] for name in mentioned(operand)]
    return [expression] if isinstance(expression, str) else []


def written(expression: Expression, is_nested: bool = False) -> str:
    if not isinstance(expression, list):
        return str(expression)
    name, *operands = expression
    if not (sign := FUNCTIONS[name][1]):
        return f"{name.lower()}({', '.join(map(written, operands))})"
    text = sign.join(written(operand, True) for operand in operands)
    return f"({text})" if is_nested else text
