"""Finds the quickest Python callable that performs a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline._torch.operators import op_schemas
from paceline.program.ir import operators
from paceline.program.ir.nodes import ProgramStep
from paceline.util import operator_groups

BlockFunction = Callable[..., Any]

# Their Python bindings take their schemas' arguments, and parse them sooner than `torch.ops` does.
_HAS_MATCHING_BINDING = operators.name_set("""
    cat chunk clone contiguous conv1d conv2d conv3d dropout embedding expand flatten.using_ints layer_norm
    log_softmax.int mean.dim permute reshape scaled_dot_product_attention select.int softmax.int split.Tensor
    squeeze.dim stack sum.dim_IntList t transpose.int unbind.int unsqueeze view.default
""").union(operator_groups.BASIC_POINTWISE, operator_groups.MATRIX_PRODUCTS)


def callable_for(step: ProgramStep) -> Callable[..., Any]:
    """What to call with the step's arguments. For control flow, a list of its compiled blocks comes first."""
    if step.op in operators.CONTROL_FLOW:
        return _CONTROL_FLOW[step.op]
    if step.op in operators.PYTHON:
        return operators.PYTHON[step.op]
    if step.op == "aten.sym_size.int":
        return Tensor.size
    if step.op == "aten.batch_norm.default" and operators.is_training_batch_norm(step):
        return _training_batch_norm
    return _matching_binding(step) or op_schemas.unwrapped(operators.overload(step.op))


def _matching_binding(step: ProgramStep) -> Callable[..., Any] | None:
    _, name, variant = step.op.split(".")
    if not operators.is_in_group(step.op, _HAS_MATCHING_BINDING) or "out" in variant:
        return None
    if variant == "Scalar" and len(step.args) > 2:
        return None  # To a binding, `add(x, 1, 2)` is an old way to write `x + 1 * 2`.
    return op_schemas.python_binding(name)


def _training_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn_enabled: bool,
) -> Tensor:
    """Looks the function up in each call: `ParallelExecutor` replaces it, to normalise the joint batch."""
    return torch.nn.functional.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)


def _cond(blocks: list[BlockFunction], *operands: Any, predicate: Any) -> Any:
    if_true, if_false = blocks
    return if_true(*operands) if predicate else if_false(*operands)


def _while_loop(blocks: list[BlockFunction], *operands: Any, carried: int) -> Any:
    condition, body = blocks
    state = operands[:carried]
    fixed = operands[carried:]
    while condition(*state, *fixed):
        state = body(*state, *fixed)
    return state


def _grad_mode(blocks: list[BlockFunction], *operands: Any, enabled: bool) -> Any:
    (body,) = blocks
    with torch.set_grad_enabled(enabled):
        return body(*operands)


def _autocast(blocks: list[BlockFunction], *operands: Any, **settings: Any) -> Any:
    (body,) = blocks
    with torch.autocast(**settings):
        return body(*operands)


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "grad_mode": _grad_mode,
    "autocast": _autocast,
}
