"""Follows a size through `float`, `int`, `max`, `math` and NumPy, which can give only plain numbers.

When the program computes with a tensor and a number, the number's expression is evaluated once more from
the source, with versions of those functions that keep a `ShareNumber`. None of the program's functions is
called and no tensor is read: sizes and values are those that the program was given at the same place. The
result counts only if it equals the program's number.
"""

import ast
import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from paceline.executor.watch.counts import bindings
from paceline.executor.watch.counts.numbers import IRREGULAR, depends_on_share, plain_of, share_number
from paceline.util import callsite, syntax

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}


class _UnknownValue(Exception):
    """An expression cannot be evaluated without running the program's code, or is no number."""


_FAILURES = (_UnknownValue, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _ValuesByPlace:
    """The last value at each of the program's expressions, which are told apart by where they end."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, syntax.Position], Any] = {}

    def note(self, value: Any) -> Any:
        """Remember a value at the running expression, and return it."""
        if frame := next(callsite.program_frames(), None):
            self._values[frame.f_code.co_filename, syntax.span_at(frame.f_code, frame.f_lasti).end] = value
        return value

    def get(self, frame: FrameType, node: ast.expr) -> Any:
        """The value at an expression of a frame's file, or None."""
        return self._values.get((frame.f_code.co_filename, syntax.span_of(node).end))


class Conversions:
    """The numbers that one watched step has seen, by their place in the program.

    Attributes:
        given: The sizes, shapes and values that the program has got from tensors.
        results: What Python's operators have made of `ShareNumber`s.
        arguments: The `ShareNumber`s that a call has converted or compared, as `math.log` and `max` do.
    """

    def __init__(self) -> None:
        self.given = _ValuesByPlace()
        self.results = _ValuesByPlace()
        self.arguments = _ValuesByPlace()

    def recover(self, number: Any) -> Any:
        """An operand of the program's running operation, as a `ShareNumber` if it depends on the share."""
        if not isinstance(number, Real):
            return number
        frame = next(callsite.program_frames(), None)
        operands = _operands_at(frame.f_code, frame.f_lasti) if frame else ()
        found = _Evaluator(self, frame).find(operands, number) if frame and operands else None
        if found is None or getattr(found, "sample", None) is not None:
            return number
        plain = plain_of(number)
        plain = plain.item() if isinstance(plain, np.integer) else plain
        if not depends_on_share(found):
            return plain
        return share_number(plain, found.scaling, found.watch, found.mixing)


class _Evaluator:
    """Evaluates the expressions of a running function, as they were when it passed them."""

    def __init__(self, conversions: Conversions, frame: FrameType) -> None:
        self._conversions = conversions
        self._frame = frame
        self._now = syntax.span_at(frame.f_code, frame.f_lasti).end
        self._assignments = bindings.assignments_in(syntax.scope_at(frame.f_code, frame.f_lasti))
        self._results: dict[ast.expr, Any] = {}
        self._has_cancelled = False  # Whether two counts have given a number that is none.

    @functools.cached_property
    def _variables(self) -> Mapping[str, Any]:
        return syntax.variables_of(self._frame)

    def find(self, candidates: Iterable[ast.expr], number: Any) -> Any:
        """The value of the only one of these expressions that equals `number`, if it tells of the share."""
        equal = [self._evaluate(node) for node in candidates if self._equals(node, number)]
        return equal[0] if len(equal) == 1 and self._tells_of_share(equal[0]) else None

    def _tells_of_share(self, value: Any) -> bool:
        return depends_on_share(value) or self._has_cancelled

    def _equals(self, node: ast.expr, number: Any) -> bool | None:
        """Whether an expression has this value. None if it cannot be evaluated."""
        with contextlib.suppress(*_FAILURES):
            return math.isclose(plain_of(self._number(node)), plain_of(number), rel_tol=1e-6)
        return None

    def _evaluate(self, node: ast.expr) -> Any:
        if node not in self._results:
            self._results[node] = _UnknownValue  # It stays if the evaluation raises.
            self._results[node] = self._compute(node)
        value = self._results[node]
        if value is _UnknownValue or isinstance(value, Tensor):
            raise _UnknownValue
        return value

    def _compute(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name() | ast.Attribute():
                return self._variable(node)
            case ast.BinOp(left=left, op=op, right=right):
                with contextlib.suppress(_UnknownValue):
                    return self._operate(_OPERATORS[type(op)], self._number(left), self._number(right))
                return self._seen(self._conversions.results, node)
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](self._number(operand))
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return tuple(map(self._evaluate, items))
            case ast.Slice(lower=lower, upper=upper, step=step):
                return slice(*(part and self._number(part) for part in (lower, upper, step)))
            case ast.Subscript(value=owner, slice=key):
                return _item(self._evaluate(owner), self._evaluate(key))
            case ast.Call():
                return self._call(node)
        raise _UnknownValue

    def _operate(self, operation: Callable[..., Any], left: Any, right: Any) -> Any:
        result = operation(left, right)
        if depends_on_share(left) and depends_on_share(right) and not depends_on_share(result):
            self._has_cancelled = True
        return result

    def _number(self, node: ast.expr) -> Any:
        value = self._evaluate(node)
        if not isinstance(value, Real):
            raise _UnknownValue
        return value

    def _seen(self, values: _ValuesByPlace, node: ast.expr) -> Any:
        value = values.get(self._frame, node)
        if value is None:
            raise _UnknownValue
        return value

    def _variable(self, node: ast.Name | ast.Attribute) -> Any:
        if (given := self._conversions.given.get(self._frame, node)) is not None:
            return given
        start = syntax.span_of(node).start
        assignments = self._assignments.get(bindings.name_of(node), [])
        earlier = [each.value for each in reversed(assignments) if each.end <= start]
        if any(start < each.end < self._now for each in assignments):  # It has changed since.
            if not earlier or earlier[0] is None:
                raise _UnknownValue
            return self._evaluate(earlier[0])
        value = syntax.look_up(node, self._variables)
        if not isinstance(value, Real):
            return value
        for expression in earlier:  # One with another value is in a branch that was not taken.
            if expression is None or self._equals(expression, value) is not False:
                found = self.find([expression] if expression else [], value)
                break
        else:
            found = self._parameter(node, value)
        return value if found is None else found

    def _parameter(self, node: ast.expr, value: Real) -> Any:
        """What `find` makes of the caller's expression for a parameter."""
        code = self._frame.f_code
        caller = self._frame.f_back
        while caller and callsite.is_runtime(caller.f_code.co_filename):
            caller = caller.f_back
        if caller is None or not isinstance(node, ast.Name):
            return None
        call = syntax.nodes_at(caller.f_code, caller.f_lasti)[-1]
        argument = bindings.arguments_by_name(call, code).get(node.id) if isinstance(call, ast.Call) else None
        return _Evaluator(self._conversions, caller).find([argument], value) if argument else None

    def _call(self, node: ast.Call) -> Any:
        given = self._conversions.given.get(self._frame, node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("numel", "prod") and not node.args:
            return _product(self._evaluate(node.func.value)) if given is None else given
        function = None
        with contextlib.suppress(*_FAILURES):
            function = _replacement_of(self._evaluate(node.func))
        if function is None or node.keywords:
            return self._seen(self._conversions.given, node)
        if given is not None:  # It has converted a tensor.
            return function(given)
        return function(*(self._argument_of(node, each) for each in node.args))

    def _argument_of(self, call: ast.Call, node: ast.expr) -> Any:
        with contextlib.suppress(_UnknownValue):
            return self._evaluate(node)
        return self._seen(self._conversions.arguments, call)


def _item(container: Any, key: Any) -> Any:
    """`container[key]`, without running a subclass's code, which in a `defaultdict` would add the key."""
    if isinstance(container, dict) and type(key) in (str, int):
        return dict.get(container, key)
    if isinstance(container, tuple):
        return tuple.__getitem__(container, key)
    return list.__getitem__(container, key)


def _product(sizes: Any) -> Any:
    if not isinstance(sizes, tuple | list) or not all(isinstance(size, Real) for size in sizes):
        raise _UnknownValue
    return math.prod(sizes)


def _opaque(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of numbers whose result, if they depend on the share, does so irregularly."""
    if not all(isinstance(each, Real) for each in arguments):
        raise _UnknownValue
    value = float(function(*map(plain_of, arguments)))
    sources = [each for each in arguments if depends_on_share(each) and each.sample is None]
    return share_number(value, IRREGULAR, sources[0].watch, sources[0].mixing) if sources else value


def _bounded(function: Callable[..., Any], *arguments: Any) -> Any:
    """`max` or `min`, which is regular if the joint batch's larger count would be chosen or left out too."""
    counts = [each for each in arguments if depends_on_share(each)]
    if len({count.scaling for count in counts}) != 1 or (counts[0].scaling.degree or 0) <= 0:
        return _opaque(function, *arguments)
    smallest = min(map(plain_of, counts))
    if function is max:
        smallest = max(smallest, 1)  # The loss's own rules take `max(count, 1)` for a count kept from zero.
    if all(bound <= smallest for bound in arguments if not depends_on_share(bound)):
        return function(arguments, key=plain_of)
    return _opaque(function, *arguments)


def _unchanged(value: Any) -> Any:
    return value


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([float, np.float32, np.float64, np.array, np.asarray, list, tuple], _unchanged),
    **dict.fromkeys([int, np.int32, np.int64], math.trunc),
    **dict.fromkeys([math.sqrt, np.sqrt], lambda number: number**0.5),
    **dict.fromkeys([math.pow, np.power, pow], operator.pow),
    **dict.fromkeys([math.prod, np.prod], _product),
    **dict.fromkeys([max, np.maximum], functools.partial(_bounded, max)),
    **dict.fromkeys([min, np.minimum], functools.partial(_bounded, min)),
    **{function: function for function in (abs, round, math.ceil, math.floor)},
}


def _replacement_of(function: Any) -> Callable[..., Any] | None:
    """The version of a function of numbers that keeps `ShareNumber`s. None for any other function."""
    for original, replacement in _REPLACEMENTS.items():
        if function is original:  # Hashing it could run the program's code.
            return replacement
    is_of_math = type(function) is BuiltinFunctionType and function.__self__ is math
    return functools.partial(_opaque, function) if is_of_math or type(function) is np.ufunc else None


@functools.lru_cache(maxsize=4096)
def _operands_at(code: CodeType, offset: int) -> list[ast.expr]:
    """The expressions that the instruction at an offset is given."""
    operands: list[ast.expr] = []
    match syntax.nodes_at(code, offset)[-1]:
        case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
            operands = [left, right]
        case ast.Call(args=args, keywords=keywords):
            operands = [*args, *(keyword.value for keyword in keywords)]
    return [each for each in operands if not isinstance(each, ast.Constant)]
