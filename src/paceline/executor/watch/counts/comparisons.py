"""What a running comparison decides, as its source shows: a loss, a batch's being skipped, or neither.

A share's count may fall on the other side of a number than the joint count. That is harmless where a program
only logs it, or chooses between two ways to one result.
"""

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from paceline.util import callsite, syntax

_SCALINGS = (ast.Mult, ast.Div)


class Branch(NamedTuple):
    """An `if` statement or a conditional expression.

    Attributes:
        skips: Whether it leaves out the rest of an iteration, by a bound that the loop does not change.
        chooses_factor: Whether it chooses a number by which something is multiplied or divided.
        updated: The variables that it computes a value from, and assigns again or returns.
    """

    skips: bool = False
    chooses_factor: bool = False
    updated: tuple[ast.expr, ...] = ()

    def decides_loss(self, is_loss: Callable[[Any], bool]) -> bool:
        """Whether the running branch changes a loss, given a test for the values that may be one."""
        if self.chooses_factor or not self.updated:
            return self.chooses_factor
        variables = syntax.variables_of(next(callsite.program_frames()))
        return any(is_loss(syntax.look_up(node, variables)) for node in self.updated)


def running_branch() -> Branch:
    """The branch that the program's running comparison is a part of the test of."""
    frame = next(callsite.program_frames(), None)
    return _branch_at(frame.f_code, frame.f_lasti) if frame else Branch()


@functools.lru_cache(maxsize=4096)
def _branch_at(code: CodeType, offset: int) -> Branch:
    *outer, comparison = syntax.nodes_at(code, offset)
    while outer and isinstance(outer[-1], ast.BoolOp | ast.UnaryOp):
        outer.pop()
    if not (outer and isinstance(comparison, ast.Compare)):
        return Branch()
    *outer, branch = outer
    scope = syntax.scope_at(code, offset)
    if isinstance(branch, ast.IfExp):
        arms = [branch.body, branch.orelse]
        is_factor = _is_scaling(outer[-1]) or _has_factor(scope, _targets(outer[-1]))
        return Branch(False, is_factor and all(map(_is_number, arms)), tuple(_variables_in(arms)))
    if not isinstance(branch, ast.If):
        return Branch()
    statements = [*branch.body, *branch.orelse]
    numbers = [each for each in statements if isinstance(each, ast.Assign) and _is_number(each.value)]
    loop = next((node for node in reversed(outer) if isinstance(node, ast.For | ast.While)), None)
    has_jump = any(isinstance(each, ast.Continue | ast.Break) for each in statements)
    return Branch(
        skips=has_jump and loop is not None and _has_invariant_side(comparison, loop),
        chooses_factor=any(_has_factor(scope, each.targets) for each in numbers),
        updated=tuple(node for each in statements for node in _updated_by(each)),
    )


def _is_scaling(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, _SCALINGS)


def _is_number(node: ast.expr) -> bool:
    """Whether an expression may be a fixed number: it has no call, and so reads no size."""
    return not any(isinstance(each, ast.Call | ast.Subscript) for each in ast.walk(node))


def _targets(statement: ast.AST) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else []


def _has_factor(scope: ast.AST, variables: Iterable[ast.expr]) -> bool:
    """Whether a function multiplies or divides by one of these variables, other than in an index."""
    names = set(map(ast.unparse, variables))
    subscripts = (node.slice for node in ast.walk(scope) if isinstance(node, ast.Subscript))
    in_indices = {node for key in subscripts for node in ast.walk(key)}
    scalings = (node for node in ast.walk(scope) if _is_scaling(node) and node not in in_indices)
    return any(ast.unparse(operand) in names for node in scalings for operand in ast.iter_child_nodes(node))


def _variables_in(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """The variables that expressions compute with by operators alone. A call may only read its arguments."""
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            yield node
        elif isinstance(node, ast.BinOp | ast.UnaryOp):
            yield from _variables_in(ast.iter_child_nodes(node))


def _updated_by(statement: ast.stmt) -> Iterator[ast.expr]:
    for node in ast.walk(statement):
        match node:
            case ast.AugAssign(target=target):
                yield target
            case ast.Assign(targets=targets, value=value):
                names = set(map(ast.unparse, targets))
                yield from (each for each in _variables_in([value]) if ast.unparse(each) in names)
            case ast.Return(value=ast.expr() as value):
                yield from _variables_in([value])


def _has_invariant_side(comparison: ast.Compare, loop: ast.For | ast.While) -> bool:
    names = [node for node in ast.walk(loop) if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    return any(
        not any(isinstance(node, ast.Name) and node.id in assigned for node in ast.walk(side))
        for side in (comparison.left, *comparison.comparators)
    )
