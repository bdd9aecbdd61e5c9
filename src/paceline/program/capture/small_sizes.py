"""Adds the guards on sizes of 0 and 1 that tracing leaves out.

Tracing takes a free size to be 2 or more. So it misses a branch such as `if x.shape[0] == 1`, and the program
would silently take the other one. Here the module's comparisons of sizes are watched during the trace. If
one would come out otherwise at 0, that size is refused. If one would at 1, the module and the program are
both run at that size, which is refused unless they agree.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import SymInt, Tensor, nn

from paceline._torch import export
from paceline.program.ir.nodes import ProgramIR
from paceline.program.ir.signature import InputSignature
from paceline.program.ir.sizes import evaluate
from paceline.util.tree import leaves

_SMALL_SIZES = (0, 1)
_ORDINARY_SIZE = 2
_MAX_ONES = 3  # Sizes that are 1 in the same trial.


@contextlib.contextmanager
def recording_special_sizes() -> Iterator[set[int]]:
    """Around a trace: collects those of 0 and 1 at which some comparison by the module has another result."""
    special_sizes: set[int] = set()

    def observe(comparison: export.Comparison, operands: tuple[Any, ...]) -> None:
        if all(isinstance(operand, int | float | SymInt) for operand in operands):
            ordinary = _compare_at(_ORDINARY_SIZE, comparison, operands)
            for size in _SMALL_SIZES:
                if _compare_at(size, comparison, operands) != ordinary:
                    special_sizes.add(size)

    with export.observing_size_comparisons(observe):
        yield special_sizes


def add_guards(
    ir: ProgramIR, special_sizes: set[int], module: nn.Module, program: nn.Module, examples: Any
) -> None:
    """Add guards to `ir` against the special sizes at which the program may differ from the module.

    Args:
        ir: What was traced.
        special_sizes: What `recording_special_sizes` collected.
        module: The module that was traced.
        program: A program made from `ir`.
        examples: The example's `args` and `kwargs`.
    """
    signature = InputSignature(ir)  # It shares the list of guards, and so sees each new one.
    tensors = signature.flatten(*examples)
    sizes = signature.bind_sizes(tensors)
    if 0 in special_sizes:
        ir.guards.extend(["Unequality", name, 0] for name in sizes)
    if 1 not in special_sizes:
        return
    for count in range(1, _MAX_ONES + 1):
        for names in itertools.combinations(sizes, count):
            trial = sizes | dict.fromkeys(names, 1)
            if signature.failed_guard(trial):
                continue
            shapes = {
                id(tensor): [evaluate(size, trial) for size in value_type.shape]
                for tensor, value_type in zip(tensors, signature.input_types.values(), strict=True)
            }
            if not _results_agree(module, program, examples, shapes):
                claims = [["Unequality", name, 1] for name in names]
                ir.guards.append(["Or", *claims] if count > 1 else claims[0])


def _compare_at(size: int, comparison: export.Comparison, operands: tuple[Any, ...]) -> bool | None:
    """The comparison's result if every free size were `size`, or None if it then has none."""

    def value_of(operand: Any) -> Any:
        if not isinstance(operand, SymInt):
            return operand
        expression = export.expression_of(operand)
        return int(expression.subs(dict.fromkeys(expression.free_symbols, size)))

    try:
        return comparison(*map(value_of, operands))
    except (ArithmeticError, AssertionError, TypeError):
        return None


def _results_agree(
    module: nn.Module, program: nn.Module, examples: Any, shapes: Mapping[int, list[int]]
) -> bool:
    """Whether both give the same on the examples, cut down to `shapes`, which is by each tensor's id."""

    def cut(tensor: Tensor) -> Tensor:
        corner = tensor[tuple(map(slice, shapes[id(tensor)]))].clone()
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            corner.uniform_()  # On an example such as zeros, different branches could give the same.
        return corner

    def run(model: nn.Module) -> list[Any]:
        saved_buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
        with torch.no_grad(), torch.random.fork_rng():
            try:
                args, kwargs = export.map_input_tensors(cut, examples)
                return list(leaves(model(*args, **kwargs)))
            finally:
                for buffer, saved in saved_buffers:
                    buffer.data.copy_(saved)

    try:
        torch.testing.assert_close(run(program), run(module), equal_nan=True)
    except Exception:
        return False
    return True
