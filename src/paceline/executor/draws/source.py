"""What the source of a running call says of a draw. Nothing is evaluated: names are only looked up.

Without the source, a call spells no shape, names no value and is in no loop.
"""

import ast
import contextlib
import dataclasses
import functools
import itertools
import linecache
import re
from collections.abc import Iterator
from numbers import Number
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn

from paceline.rng import STREAMS
from paceline.util import syntax, tree

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ITERATION_HELPERS = frozenset(["enumerate", "zip", "range", "len", "reversed", "tqdm", "list", "map"])
_ROW_METHODS = re.compile(
    r"(.+)\.(?:(?:cpu|detach|clone|numpy|tolist|unbind)\(\)|unbind\((?:dim=)?0\)|split\(1\))"
)
_FIRST_DIMENSION = re.compile(r"len\((.+)\)|(.+)\.(?:size\(0\)|shape\[0\]|size\(\)\[0\])")
_ONES = re.compile(r"(?:torch\.Size\()?[(\[]1(?:, 1)*,?[)\]]\)?")
_ALL_DIMENSIONS = re.compile(r".+\.(?:size\(\)|shape)(?:\[0?:\d\])?")


@dataclasses.dataclass
class _Call:
    """The source around one instruction.

    Attributes:
        line: The text of its line, without a comment.
        iterated: What the loops around it go through, less helpers such as `enumerate`.
        lengths: The variables that its function assigns some value's first dimension to.
    """

    line: str
    node: ast.Call | None = None
    iterated: list[ast.expr] = dataclasses.field(default_factory=list)
    lengths: set[str] = dataclasses.field(default_factory=set)


def line_text(frame: FrameType) -> str:
    """A name for the running line, which is the same on all hosts and after edits to other lines."""
    return _call_at(frame.f_code, frame.f_lasti).line


def spells_ones(frame: FrameType, dimensions: int) -> bool:
    """Whether the running call writes out a shape of so many ones: `rand(1)` does, `rand(n)` does not."""
    node = _call_at(frame.f_code, frame.f_lasti).node
    return node is not None and dimensions in _written_shapes(node)


def has_arguments(frame: FrameType) -> bool:
    """Whether the running call is known to pass any argument."""
    node = _call_at(frame.f_code, frame.f_lasti).node
    return node is not None and bool(node.args or node.keywords)


def named_values(frame: FrameType) -> list[Any]:
    """The variables, attributes and items that the running call mentions, other than for a `device`."""
    node = _call_at(frame.f_code, frame.f_lasti).node
    if node is None:
        return []
    sizes = [keyword for keyword in node.keywords if keyword.arg not in ("device", "dtype")]
    parts = itertools.chain(*map(ast.walk, [node.func, *node.args, *sizes]))
    variables = syntax.variables_of(frame)
    return [syntax.look_up(part, variables) for part in parts]


def module_of(frame: FrameType) -> nn.Module | None:
    """The module whose method a frame runs, if it runs one."""
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    owner = syntax.variables_of(frame).get("self")
    return owner if isinstance(owner, nn.Module) else None


def loops_over_rows(frame: FrameType, rows: int | None) -> bool:
    """Whether a frame is in a loop over the rows of a tensor, array or list of samples that has so many."""
    call = _call_at(frame.f_code, frame.f_lasti)
    if not call.iterated:
        return False
    variables = syntax.variables_of(frame)
    for node in call.iterated:
        value = syntax.look_up(node, variables)
        is_length = isinstance(node, ast.Name) and node.id in call.lengths and isinstance(value, int)
        if (is_length and value == rows) or _is_batch(value, rows):
            return True
    return False


def _written_shapes(call: ast.Call) -> Iterator[int]:
    """How many dimensions each shape of ones has that a call, or a call whose method it is, writes out."""
    sizes = [keyword.value for keyword in call.keywords if keyword.arg in ("size", "k", "sample_shape")]
    for argument in (*call.args, *sizes):
        if _ONES.fullmatch(text := ast.unparse(argument)):
            yield text.count("1")
    last_arguments = map(ast.unparse, reversed([*call.args, *sizes]))
    yield from range(1, 1 + len(list(itertools.takewhile("1".__eq__, last_arguments))))
    if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call):
        yield from _written_shapes(call.func.value)


def _is_batch(value: Any, rows: int | None) -> bool:
    """Whether a value has so many rows, and is not a sequence of batches, such as time steps."""
    if isinstance(value, list | tuple) and value and len(value) == rows:
        first: Any = next(tree.leaves(value[0]), None)
        if _is_data(first) and first.shape[:1] == (rows,):
            return False
        return _is_data(value[0]) or _is_from_share(first)
    return _is_data(value) and value.shape[:1] == (rows,) and value.shape[1:2] != (rows,)


def _is_from_share(value: Any) -> bool:
    """Whether a loop has delivered this very object, such as a caption. A number may be so by chance."""
    if value is None or isinstance(value, Number):
        return False
    return any(value is leaf for leaf in tree.leaves(list(STREAMS.shares_in_use.values())))


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (isinstance(value, nn.Parameter) or value.is_nested)
    return isinstance(value, np.ndarray)


@functools.lru_cache(maxsize=4096)
def _call_at(code: CodeType, offset: int) -> _Call:
    span = syntax.span_at(code, offset)
    first = span.start[0]
    text = linecache.getline(code.co_filename, first).partition("#")[0].strip()
    call = _Call(f"{code.co_name} {text or first}")
    scope, *enclosing = syntax.nodes_at(code, offset)
    for node in enclosing:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            scope = node
            call.iterated = []
        elif isinstance(node, ast.For) and first >= node.body[0].lineno:
            call.iterated += _without_helpers(node.iter)
        elif isinstance(node, _COMPREHENSIONS):
            call.iterated += _without_helpers(node.generators[0].iter)
        elif isinstance(node, ast.Call) and syntax.span_of(node).end == span.end:
            call.node = node
    if call.node and call.node.args and isinstance(call.node.args[0], ast.GeneratorExp):  # It runs in here.
        call.iterated += _without_helpers(call.node.args[0].generators[0].iter)
    elif call.node and any(map(_is_map, call.node.args[:1])):
        call.iterated += _without_helpers(call.node.args[0])
    if call.iterated:
        call.lengths = set(_assigned_lengths(scope))
    return call


def _is_map(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "map"


def _without_helpers(node: ast.expr) -> list[ast.expr]:
    """What decides how often a loop runs: `x`, for `enumerate(x)` and `range(x.size(0))` alike."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _ITERATION_HELPERS:
        return [inner for argument in node.args for inner in _without_helpers(argument)]
    text = ast.unparse(node)
    match = _FIRST_DIMENSION.fullmatch(text) or _ROW_METHODS.fullmatch(text)
    if match and match.lastindex:
        with contextlib.suppress(SyntaxError):
            return _without_helpers(ast.parse(match[match.lastindex], mode="eval").body)
    return [node]


def _assigned_lengths(scope: ast.AST) -> Iterator[str]:
    """The `n` of each `n = len(x)`, `n = x.size(0)` and `n, c, h, w = x.shape`."""
    for node in ast.walk(scope):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                if _FIRST_DIMENSION.fullmatch(ast.unparse(value)):
                    yield name
            case ast.Assign(targets=[ast.Tuple(elts=[ast.Name(id=name), *_])], value=value):
                if _ALL_DIMENSIONS.fullmatch(ast.unparse(value)):
                    yield name
