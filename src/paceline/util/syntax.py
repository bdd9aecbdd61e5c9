"""Finds the syntax tree of a running instruction, in the source file that it was compiled from."""

import ast
import functools
import inspect
import itertools
import linecache
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import nn

from paceline.util.callsite import local_variables

SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)

Position = tuple[int, int]  # A line and a column.


class SourceSpan(NamedTuple):
    """A range of a source file."""

    start: Position
    end: Position

    def contains(self, other: "SourceSpan") -> bool:
        """Whether all of the other range lies in this one."""
        return self.start <= other.start and other.end <= self.end


def span_of(node: Any) -> SourceSpan:
    """The range of an expression or a statement."""
    return SourceSpan((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))


@functools.lru_cache(maxsize=4096)
def span_at(code: CodeType, offset: int) -> SourceSpan:
    """The range of the instruction at an offset in bytes. What the code does not record is 0."""
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    return SourceSpan((first or 0, start or 0), (last or 0, end or 0))


@functools.lru_cache(maxsize=4096)
def nodes_at(code: CodeType, offset: int) -> tuple[ast.AST, ...]:
    """The nodes that contain an instruction, from the module inwards. Without the source, an empty module."""
    module = _parse("".join(linecache.getlines(code.co_filename)))
    return (module, *_enclosing(module, span_at(code, offset)))


def scope_at(code: CodeType, offset: int) -> ast.AST:
    """The innermost function that contains an instruction, or else its module."""
    return next(node for node in reversed(nodes_at(code, offset)) if isinstance(node, SCOPES))


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    """The names that a frame's code can use, with their values."""
    return ChainMap(local_variables(frame), frame.f_globals, frame.f_builtins)


def look_up(node: ast.AST, variables: Mapping[str, Any]) -> Any:
    """The value of a chain of names, attributes and constant items, or None. No property is computed."""
    match node:
        case ast.Name(id=name):
            return variables.get(name)
        case ast.Attribute(value=owner, attr=key) | ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            return _member(look_up(owner, variables), key)
    return None


def _member(owner: Any, key: Any) -> Any:
    if isinstance(owner, nn.Module):
        members = dict(itertools.chain(owner.named_parameters(recurse=False), owner.named_children()))
        if key in members:
            return members[key]
    if isinstance(owner, dict):
        return dict.get(owner, key)
    if isinstance(owner, list | tuple) and type(key) is int:
        return owner[key] if key < len(owner) else None
    return None if owner is None else inspect.getattr_static(owner, str(key), None)


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):  # The file has changed since it was compiled.
        return ast.parse("")


def _enclosing(node: ast.AST, span: SourceSpan) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not hasattr(child, "lineno"):
            yield from _enclosing(child, span)
        elif span_of(child).contains(span):
            yield child
            yield from _enclosing(child, span)
