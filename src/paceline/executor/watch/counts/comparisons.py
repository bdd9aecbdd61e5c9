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
_VARIABLES = (ast.Name, ast.Attribute, ast.Subscript)

Instruction = tuple[CodeType, int]  # With its offset in bytes.
Place = tuple[str, syntax.SourceSpan]  # With its file.


class Branch(NamedTuple):
    """An `if` statement or a conditional expression.

    Attributes:
        skipped_loop: The loop in which it leaves out the rest of an iteration, if it does.
        scalings: The multiplications and divisions by a number that it chooses.
        updated: The variables that it computes a value from, and assigns again or returns.
    """

    skipped_loop: Place | None = None
    scalings: tuple[Place, ...] = ()
    updated: tuple[ast.expr, ...] = ()

    def changes_loss(self, is_loss: Callable[[Any], bool]) -> bool:
        """Whether the running branch changes a loss, given a test for the values that may be one."""
        if not self.updated:
            return False
        variables = syntax.variables_of(next(callsite.program_frames()))
        return any(is_loss(syntax.look_up(node, variables)) for node in self.updated)


def running_instructions() -> list[Instruction]:
    """That of each of the program's frames, from the innermost outwards."""
    return [(frame.f_code, frame.f_lasti) for frame in callsite.program_frames()]


def running_place() -> Place | None:
    """The innermost expression or statement that the program is running."""
    frame = next(callsite.program_frames(), None)
    return (frame.f_code.co_filename, syntax.span_at(frame.f_code, frame.f_lasti)) if frame else None


def loop_at(code: CodeType, offset: int) -> Place | None:
    """The innermost loop that contains an instruction."""
    loops = [node for node in syntax.nodes_at(code, offset) if isinstance(node, ast.For | ast.While)]
    return (code.co_filename, syntax.span_of(loops[-1])) if loops else None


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
    factors: list[ast.expr] = []
    if isinstance(branch, ast.IfExp):
        arms = [branch.body, branch.orelse]
        factors = [branch, *_targets(outer[-1])] if all(map(_is_number, arms)) else []
        return Branch(None, _scalings_by(factors, code, offset), tuple(_operands_in(arms)))
    if not isinstance(branch, ast.If):
        return Branch()
    statements = [*branch.body, *branch.orelse]
    for statement in statements:
        if isinstance(statement, ast.Assign) and _is_number(statement.value):
            factors += statement.targets
    has_jump = any(isinstance(each, ast.Continue | ast.Break) for each in statements)
    return Branch(
        skipped_loop=loop_at(code, offset) if has_jump else None,
        scalings=_scalings_by(factors, code, offset),
        updated=tuple(node for each in statements for node in _updated_by(each)),
    )


def _is_scaling(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp | ast.AugAssign) and isinstance(node.op, _SCALINGS)


def _is_number(node: ast.expr) -> bool:
    """Whether an expression may be a fixed number: it has no call, and so reads no size."""
    return not any(isinstance(each, ast.Call | ast.Subscript) for each in ast.walk(node))


def _targets(statement: ast.AST) -> list[ast.expr]:
    return statement.targets if isinstance(statement, ast.Assign) else []


def _scalings_by(factors: list[ast.expr], code: CodeType, offset: int) -> tuple[Place, ...]:
    """Where an instruction's function multiplies or divides by one of these expressions."""
    texts = set(map(ast.unparse, factors))
    scalings = filter(_is_scaling, ast.walk(syntax.scope_at(code, offset))) if texts else ()
    return tuple(
        (code.co_filename, syntax.span_of(node))
        for node in scalings
        if any(ast.unparse(operand) in texts for operand in ast.iter_child_nodes(node))
    )


def _operands_in(expressions: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """The variables to which expressions apply operators. A call may only read its arguments."""
    for expression in expressions:
        if isinstance(expression, ast.BinOp | ast.UnaryOp):
            operands = list(ast.iter_child_nodes(expression))
            yield from (each for each in operands if isinstance(each, _VARIABLES))
            yield from _operands_in(operands)


def _updated_by(statement: ast.stmt) -> Iterator[ast.expr]:
    for node in ast.walk(statement):
        match node:
            case ast.AugAssign(target=target):
                yield target
            case ast.Assign(targets=targets, value=value):
                names = set(map(ast.unparse, targets))
                yield from (each for each in _operands_in([value]) if ast.unparse(each) in names)
            case ast.Return(value=ast.expr() as value):
                yield from _operands_in([value])
