"""What a step's operation may be: control flow, Python's arithmetic, or an operator of the dispatcher.

ATen's operators are grouped here by what they do, for the analyses. The groups together are the list of what
a program's file may hold. They have base names, such as `add`, which stand for all overloads and in-place
variants; and a few single overloads, such as `max.other`.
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


def name_set(text: str) -> frozenset[str]:
    """The names in a text, which has white space between them."""
    return frozenset(text.split())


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

BASIC_POINTWISE = name_set("""
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil celu clamp clamp_max clamp_min clip cos cosh div elu eq erf erfc erfinv exp exp2 expm1
    floor floor_divide fmod frac ge gelu gt hardshrink hardsigmoid hardswish hardtanh hypot isfinite isinf
    isnan le leaky_relu lerp log log10 log1p log2 log_sigmoid logaddexp logical_and logical_not logical_or
    logical_xor logit lt masked_fill maximum minimum mish mul nan_to_num ne neg pow reciprocal relu relu6
    remainder round rsqrt rsub selu sigmoid sign silu sin sinh softplus softshrink sqrt square sub tan tanh
    threshold trunc where xlogy
""")
# With those that may return a view, or whose Python functions take other arguments.
POINTWISE = BASIC_POINTWISE | name_set("""
    __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__ _to_copy alias angle clone complex
    conj contiguous copy copysign detach digamma empty_like fill fmax fmin full_like imag isclose lgamma
    lift_fresh_copy max.other min.other multiply divide subtract true_divide ones_like polar positive real
    sgn sinc special_erf special_expit special_ndtr to type_as zero zeros_like
""")
RESHAPES = name_set("flatten reshape reshape_as unflatten view view_as _unsafe_view ravel")
REARRANGEMENTS = name_set("""
    broadcast_to expand expand_as mT movedim numpy_T permute squeeze swapaxes swapdims t transpose unsqueeze
    view_as_complex view_as_real
""")
FACTORIES = name_set("empty full new_empty new_full new_ones new_zeros ones zeros")
ALONG_DIMENSIONS = name_set("""
    _log_softmax _softmax all amax amin any argmax argmin argsort cat chunk concat concatenate count_nonzero
    cummax cummin cumprod cumsum diff flip glu kthvalue linalg_norm linalg_vector_norm log_softmax
    logcumsumexp logsumexp max mean median min nanmean nansum narrow norm prod roll select slice softmax sort
    split split_with_sizes std std_mean sum tensor_split topk unbind unfold var var_mean
""")
DROPOUTS = name_set("alpha_dropout dropout feature_alpha_dropout feature_dropout")
RECURRENT = name_set("gru lstm rnn_relu rnn_tanh")
MATRIX_PRODUCTS = name_set("addmm baddbmm bmm linear matmul mm mv")
# Each with the number of trailing dimensions that it works on.
LAYERS = {
    **{f"{name}{n}d": n + 1 for name in ("conv", "conv_transpose") for n in (1, 2, 3)},
    **{
        f"{name}{n}d": n
        for name in ("avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool", "upsample_nearest")
        for n in (1, 2, 3)
    },
    "upsample_linear1d": 1,
    "upsample_bilinear2d": 2,
    "upsample_bicubic2d": 2,
    "upsample_trilinear3d": 3,
    "pixel_shuffle": 3,
    "pixel_unshuffle": 3,
    "im2col": 3,
    "col2im": 2,
    "tril": 2,
    "triu": 2,
    "one_hot": 0,
    "batch_norm": 0,
    "prelu": 0,
}
NORMS = name_set("group_norm instance_norm layer_norm rms_norm")
RECURRENT_CELLS = name_set("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell")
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
    *(POINTWISE, RESHAPES, REARRANGEMENTS, FACTORIES, ALONG_DIMENSIONS, DROPOUTS),
    *(RECURRENT, MATRIX_PRODUCTS, LAYERS, NORMS, RECURRENT_CELLS),
)


def is_operator(op: str) -> bool:
    """Whether `op` is one of the dispatcher's operators: ATen's, or a custom one."""
    return op not in CONTROL_FLOW and op not in PYTHON


@functools.lru_cache(maxsize=4096)
def base_name(op: str) -> str:
    """`add` for both `aten.add.Tensor` and `aten.add_.Scalar`. It is empty for what is not ATen's."""
    if not op.startswith("aten."):
        return ""
    name = op.split(".")[1]
    return name if name.endswith("__") else name.removesuffix("_")


def is_in_group(op: str, group: frozenset[str]) -> bool:
    """Whether a group has the operator's base name, or just this overload."""
    return base_name(op) in group or op.removeprefix("aten.") in group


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
