"""Tracing takes a free size to be 2 or more, so it misses a branch such as `if x.shape[0] == 1`."""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import SymInt, Tensor, nn
from torch.utils import _pytree as pytree

from paceline.program.ir.nodes import Description
from paceline.program.ir.signature import Signature
from paceline.program.ir.sizes import evaluated

_COMPARISONS = ("__bool__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_ASK_FOR_THE_MODULE = ("torch._dynamo.utils", "torch._dynamo.symbolic_convert")
_MAX_ONES = 3  # Sizes that are 1 in the same trial.


@contextlib.contextmanager
def questions() -> Iterator[set[int]]:
    """Those of 0 and 1 at which the module's own comparisons of sizes would get another answer."""
    doubted: set[int] = set()

    def listening(name: str) -> Callable[..., Any]:
        compare, plain = getattr(SymInt, name), getattr(operator, name, bool)

        def listen(*operands: Any) -> Any:
            asker = sys._getframe(1).f_globals.get("__name__", "")
            is_own = asker.partition(".")[0] != "torch" or asker in _ASK_FOR_THE_MODULE
            if is_own and all(isinstance(each, int | float | SymInt) for each in operands):
                at_0, at_1, at_2 = (_answer(plain, operands, size) for size in range(3))
                doubted.update(size for size, answer in enumerate((at_0, at_1)) if answer != at_2)
            return compare(*operands)

        return listen

    listeners: dict[str, Any] = {name: listening(name) for name in _COMPARISONS}
    with mock.patch.multiple(SymInt, **listeners):
        yield doubted


def rule_out(
    doubted: set[int], description: Description, module: nn.Module, program: nn.Module, examples: Any
) -> None:
    """Add conditions. Sizes of 1 still pass if module and program agree on that part of the example."""
    signature = Signature(description)
    tensors = signature.tensors(*examples)
    sizes = signature.sizes(tensors)
    if 0 in doubted:
        description.conditions.extend(["Unequality", name, 0] for name in sizes)
    for count in range(1, _MAX_ONES + 1) if 1 in doubted else ():
        for names in itertools.combinations(sizes, count):
            trial = sizes | dict.fromkeys(names, 1)
            if signature.broken_condition(trial):
                continue
            shapes = {
                id(tensor): [evaluated(size, trial) for size in form.shape]
                for tensor, form in zip(tensors, signature.forms.values(), strict=True)
            }
            if not _agree(module, program, examples, shapes):
                claims = [["Unequality", name, 1] for name in names]
                description.conditions.append(["Or", *claims] if count > 1 else claims[0])


def _answer(compare: Callable[..., Any], operands: tuple[Any, ...], size: int) -> bool | None:
    """If every free size were `size`."""

    def number(operand: Any) -> Any:
        if not isinstance(operand, SymInt):
            return operand
        expression: Any = operand.node.expr
        return int(expression.subs(dict.fromkeys(expression.free_symbols, size)))

    with contextlib.suppress(ArithmeticError, AssertionError, TypeError):
        return compare(*map(number, operands))
    return None


def _agree(module: nn.Module, program: nn.Module, examples: Any, shapes: Mapping[int, list[int]]) -> bool:
    def part(tensor: Tensor) -> Tensor:
        corner = tensor[tuple(map(slice, shapes[id(tensor)]))].clone()
        says_nothing = tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max()
        return corner.uniform_() if says_nothing else corner

    def result(model: nn.Module) -> list[Any]:
        kept = [(buffer, buffer.clone()) for buffer in module.buffers()]
        with torch.no_grad(), torch.random.fork_rng():
            try:
                args, kwargs = pytree.tree_map_only(Tensor, part, examples)
                return _leaves(model(*args, **kwargs))
            finally:
                for buffer, before in kept:
                    buffer.data.copy_(before)

    try:
        torch.testing.assert_close(result(program), result(module), equal_nan=True)
    except Exception:
        return False
    return True


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, dict | list | tuple):
        return [
            leaf
            for each in (result.values() if isinstance(result, dict) else result)
            for leaf in _leaves(each)
        ]
    return [result]
