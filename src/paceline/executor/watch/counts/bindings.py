"""Finds the expressions that a function's source gives to its variables and parameters."""

import ast
import functools
import itertools
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

from paceline.util import syntax

_EXPRESSION_SCOPES = (ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)


class Assignment(NamedTuple):
    """The binding of a variable or an attribute at `end`. A loop's variable, for one, has no `value`."""

    end: syntax.Position
    value: ast.expr | None


@functools.lru_cache(maxsize=256)
def assignments_in(scope: ast.AST) -> dict[str, list[Assignment]]:
    """The assignments of a function or a module, by their target's text, in the order of the source."""
    found: dict[str, list[Assignment]] = {}
    for name, assignment in sorted(_walk_assignments(scope), key=lambda each: each[1].end):
        found.setdefault(name, []).append(assignment)
    return found


def _walk_assignments(parent: ast.AST) -> Iterator[tuple[str, Assignment]]:
    values = _assigned_values(parent)
    for target, value in values.items():
        yield name_of(target), Assignment(syntax.span_of(parent).end, value)
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, _EXPRESSION_SCOPES):  # In the source, their variables may follow their uses.
            for name in filter(None, map(_bound_name, ast.walk(node))):
                yield name, Assignment(syntax.span_of(node).start, None)
        elif isinstance(node, ast.arguments):  # The caller gives these.
            continue
        elif node not in values and (name := _bound_name(node)):
            yield name, Assignment(syntax.span_of(node).end, None)
        elif not isinstance(node, (*syntax.SCOPES, ast.ClassDef)):
            yield from _walk_assignments(node)


def _bound_name(node: ast.AST) -> str:
    """The name of the variable or attribute that a node binds. Empty if it binds none."""
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return name_of(node)
        case ast.arg(arg=name):
            return name
    return ""


def _assigned_values(statement: ast.AST) -> Mapping[ast.expr, ast.expr | None]:
    """The expression that a statement gives each target, where it is written out."""
    match statement:
        case ast.Assign(targets=targets, value=value):
            return dict.fromkeys(targets, value)
        case ast.AnnAssign(target=target, value=value):
            return {target: value}
        case ast.AugAssign(target=target, op=op, value=value):
            return {target: ast.copy_location(ast.BinOp(target, op, value), statement)}
    return {}


def arguments_by_name(call: ast.Call, callee: CodeType) -> dict[str, ast.expr]:
    """A call's expression for each parameter that it surely gives."""
    positional = [name for name in callee.co_varnames[: callee.co_argcount] if name not in ("self", "cls")]
    plain = itertools.takewhile(lambda each: not isinstance(each, ast.Starred), call.args)
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return dict(zip(positional, plain, strict=False)) | named


def name_of(node: ast.expr) -> str:
    """The text of a variable or of its attribute, such as `self.count`. Empty for anything else."""
    if isinstance(node, ast.Attribute):
        return f"{name_of(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
