"""What a step's operation may be: control flow, Python's arithmetic, or an operator of the dispatcher.

The groups of `operator_groups`, with a few others, are the list of what a program's file may hold.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from paceline._torch.operators import op_schemas
from paceline._torch.operators.op_schemas import OperatorSchema
from paceline.program.ir.nodes import ProgramStep
from paceline.util import operator_groups as groups
from paceline.util.operator_groups import base_name, is_in_group, name_set


class ControlFlowSpec(NamedTuple):
    """What a step of control flow must have."""

    block_count: int
    settings: tuple[str, ...]  # The keys of its `kwargs`.


CONTROL_FLOW = {
    "cond": ControlFlowSpec(block_count=2, settings=("predicate",)),
    # The first `carried` operands change from one iteration to the next.
    "while_loop": ControlFlowSpec(block_count=2, settings=("carried",)),
    "grad_mode": ControlFlowSpec(block_count=1, settings=("enabled",)),
    "autocast": ControlFlowSpec(block_count=1, settings=("device_type", "dtype", "enabled", "cache_enabled")),
}


def _python_ops(module: object, names: str) -> dict[str, Callable[..., Any]]:
    return {f"python.{name}": getattr(module, name) for name in names.split()}


# Arithmetic on sizes, and taking a member of a sequence.
PYTHON: dict[str, Callable[..., Any]] = {
    **_python_ops(operator, "getitem add sub mul truediv floordiv mod pow neg pos abs"),
    **_python_ops(operator, "eq ne lt le gt ge and_ or_"),
    **_python_ops(math, "ceil floor trunc"),
    **_python_ops(torch, "sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum"),
    "python._sym_sqrt": torch.sym_sqrt,
    "python.round": round,
}

_OTHERS = name_set("""
    _assert_async _assert_scalar _local_scalar_dense addmv arange as_strided bernoulli bilinear
    binary_cross_entropy binary_cross_entropy_with_logits bincount broadcast_tensors bucketize cdist
    constant_pad_nd convolution cosine_similarity cross_entropy_loss diag diag_embed diagonal dot einsum
    embedding embedding_bag eye fft_fft fft_fft2 fft_ifft fft_ifft2 fft_irfft fft_irfft2 fft_rfft fft_rfft2
    gather grid_sampler hstack huber_loss index index_add index_copy index_fill index_put index_select isin
    item kl_div l1_loss linalg_cross linspace masked_scatter masked_select meshgrid mse_loss multinomial
    nll_loss_nd nonzero normal outer pad pairwise_distance rand rand_like randint randn randn_like randperm
    repeat repeat_interleave scalar_tensor scaled_dot_product_attention scatter scatter_add scatter_reduce
    searchsorted smooth_l1_loss stack stft sym_constrain_range_for_size sym_numel sym_size take_along_dim
    tensordot tile trace tril_indices triu_indices uniform vstack
""")
# All that a file may hold.
_STORABLE = _OTHERS.union(
    *(groups.POINTWISE, groups.RESHAPES, groups.REARRANGEMENTS, groups.FACTORIES, groups.ALONG_DIMENSIONS),
    *(groups.DROPOUTS, groups.RECURRENT, groups.MATRIX_PRODUCTS, groups.LAYERS, groups.NORMS),
    groups.RECURRENT_CELLS,
)


def is_operator(op: str) -> bool:
    """Whether `op` is one of the dispatcher's operators: ATen's, or a custom one."""
    return op not in CONTROL_FLOW and op not in PYTHON


def is_storable(op: str) -> bool:
    """Whether a file may hold `op`, which may be any text. Those allowed only compute on their arguments."""
    if not is_operator(op):
        return True
    if op.count(".") != 2 or not op.isascii() or not is_in_group(op, _STORABLE):
        return False
    _, name, variant = op.split(".")
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or not variant.isidentifier():
        return False
    return variant in packet.overloads() and op_schemas.has_kernel(overload(op))


@functools.cache
def overload(op: str) -> Any:
    """The object in `torch.ops` that an operator's name stands for."""
    return functools.reduce(getattr, op.split("."), torch.ops)


def schema(op: str) -> OperatorSchema:
    """An operator's signature."""
    return op_schemas.schema_of(overload(op))


def named_arguments(step: ProgramStep) -> dict[str, Any]:
    """All the arguments of a step's operator by name, with the defaults."""
    declared = schema(step.op).arguments
    defaults = {argument.name: argument.default for argument in declared}
    positional = {argument.name: value for argument, value in zip(declared, step.args, strict=False)}
    return defaults | positional | step.kwargs


def is_training_batch_norm(step: ProgramStep) -> bool:
    """Whether the step normalises by the batch's statistics, for which it may run collectives."""
    return base_name(step.op) == "batch_norm" and named_arguments(step)["training"]
