"""The operations of programs: what each name stands for, which a file may hold, and how to call them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from paceline.program.ir.nodes import Step


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _cond(blocks: list[Any], *operands: Any, predicate: Any) -> Any:
    return blocks[0 if predicate else 1](*operands)


def _while_loop(blocks: list[Any], *operands: Any, carried: int) -> Any:
    (goes_on, body), state, fixed = blocks, operands[:carried], operands[carried:]
    while goes_on(*state, *fixed):
        state = body(*state, *fixed)
    return state


def _grad_mode(blocks: list[Any], *operands: Any, enabled: bool) -> Any:
    with torch.set_grad_enabled(enabled):
        return blocks[0](*operands)


def _autocast(blocks: list[Any], *operands: Any, **settings: Any) -> Any:
    with torch.autocast(**settings):
        return blocks[0](*operands)


# Each with its number of blocks and its settings.
CONTROL: dict[str, tuple[Callable[..., Any], int, tuple[str, ...]]] = {
    "cond": (_cond, 2, ("predicate",)),
    "while_loop": (_while_loop, 2, ("carried",)),
    "grad_mode": (_grad_mode, 1, ("enabled",)),
    "autocast": (_autocast, 1, ("device_type", "dtype", "enabled", "cache_enabled")),
}
# Python's arithmetic on sizes, and taking a member of a sequence.
PYTHON: dict[str, Callable[..., Any]] = {
    f"python.{name}": getattr(module, name)
    for module, names in [
        (operator, "getitem add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_"),
        (math, "ceil floor trunc"),
        (torch, "sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum _sym_sqrt"),
    ]
    for name in names.split()
} | {"python.round": round}

# Each list also covers the operations' in-place forms.
BOUND_POINTWISE = words("""
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil celu clamp clamp_max clamp_min clip cos cosh div elu eq erf erfc erfinv exp exp2 expm1
    floor floor_divide fmod frac ge gelu gt hardshrink hardsigmoid hardswish hardtanh hypot isfinite isinf
    isnan le leaky_relu lerp log log10 log1p log2 log_sigmoid logaddexp logical_and logical_not logical_or
    logical_xor logit lt masked_fill maximum minimum mish mul nan_to_num ne neg pow reciprocal relu relu6
    remainder round rsqrt rsub selu sigmoid sign silu sin sinh softplus softshrink sqrt square sub tan tanh
    threshold trunc where xlogy
""")
POINTWISE = BOUND_POINTWISE | words("""
    __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __lshift__ __rshift__ _to_copy alias angle clone complex
    conj contiguous copy copysign detach digamma empty_like fill fmax fmin full_like imag isclose lgamma
    lift_fresh_copy max.other min.other multiply divide subtract true_divide ones_like polar positive real
    sgn sinc special_erf special_expit special_ndtr to type_as zero zeros_like
""")
RESHAPES = words("flatten reshape reshape_as unflatten view view_as _unsafe_view ravel")
REARRANGEMENTS = words("""
    broadcast_to expand expand_as mT movedim numpy_T permute squeeze swapaxes swapdims t transpose unsqueeze
    view_as_complex view_as_real
""")
FACTORIES = words("empty full new_empty new_full new_ones new_zeros ones zeros")
ALONG_DIMENSIONS = words("""
    _log_softmax _softmax all amax amin any argmax argmin argsort cat chunk concat concatenate count_nonzero
    cummax cummin cumprod cumsum diff flip glu kthvalue linalg_norm linalg_vector_norm log_softmax
    logcumsumexp logsumexp max mean median min nanmean nansum narrow norm prod roll select slice softmax sort
    split split_with_sizes std std_mean sum tensor_split topk unbind unfold var var_mean
""")
DROPOUTS = words("alpha_dropout dropout feature_alpha_dropout feature_dropout")
RECURRENT = words("gru lstm rnn_relu rnn_tanh")
PRODUCTS = words("addmm baddbmm bmm linear matmul mm mv")
# How many trailing dimensions each works on.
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
NORMS = words("group_norm instance_norm layer_norm rms_norm")
CELLS = words("gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell")
_OTHERS = words("""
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
_STORABLE = _OTHERS.union(
    *(POINTWISE, RESHAPES, REARRANGEMENTS, FACTORIES, ALONG_DIMENSIONS, DROPOUTS),
    *(RECURRENT, PRODUCTS, LAYERS, NORMS, CELLS),
)

# Their Python bindings take their schemas' arguments, and parse them sooner than `torch.ops` does.
_BOUND = BOUND_POINTWISE.union(PRODUCTS, LAYERS.keys() & {"conv1d", "conv2d", "conv3d"}) | words("""
    cat chunk clone contiguous dropout embedding expand flatten.using_ints layer_norm log_softmax.int mean.dim
    permute reshape scaled_dot_product_attention select.int softmax.int split.Tensor squeeze.dim stack
    sum.dim_IntList t transpose.int unbind.int unsqueeze view.default
""")
_BINDINGS = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)


@functools.lru_cache(maxsize=4096)
def family(op: str) -> str:
    """`add` for `aten.add.Tensor` and `aten.add_.Scalar`. Nothing for what is not ATen's."""
    name = op.split(".")[1] if op.startswith("aten.") else ""
    return name if name.endswith("__") else name.removesuffix("_")


def is_among(op: str, names: frozenset[str]) -> bool:
    """`names` has families, and single overloads."""
    return family(op) in names or op.removeprefix("aten.") in names


@functools.cache
def overload(op: str) -> Any:
    return functools.reduce(getattr, op.split("."), torch.ops)


def is_storable(op: str) -> bool:
    """Only what computes on its arguments. The dispatcher does not know TorchScript's namesakes."""
    if op in CONTROL or op in PYTHON:
        return True
    if op.count(".") != 2 or not op.isascii() or not is_among(op, _STORABLE):
        return False
    _, name, variant = op.split(".")
    if not variant.isidentifier() or (packet := getattr(torch.ops.aten, name, None)) is None:
        return False
    return variant in packet.overloads() and torch._C._dispatch_has_kernel(overload(op).name())


def arguments(step: Step) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults."""
    declared = overload(step.op)._schema.arguments
    given = {each.name: value for each, value in zip(declared, step.args, strict=False)}
    return {each.name: each.default_value for each in declared} | given | step.kwargs


def is_operator(op: str) -> bool:
    return op not in CONTROL and op not in PYTHON


def function(step: Step) -> Callable[..., Any]:
    if not is_operator(step.op):
        return PYTHON.get(step.op) or CONTROL[step.op][0]
    if step.op == "aten.sym_size.int":
        return torch.Tensor.size
    if step.op == "aten.batch_norm.default" and arguments(step)["training"]:
        return _batch_norm
    _, name, variant = step.op.split(".")
    # To a binding, `add(x, 1, 2)` is an old way to write `x + 1 * 2`.
    if is_among(step.op, _BOUND) and "out" not in variant and not (variant == "Scalar" and step.args[2:]):
        for home in _BINDINGS:
            if binding := getattr(home, name, None):
                return binding
    return overload(step.op)._op


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    """Looked up late: `ParallelExecutor` stands in for this function, to normalise over the joint batch."""
    return torch.nn.functional.batch_norm(x, mean, variance, weight, bias, *settings[:3])
