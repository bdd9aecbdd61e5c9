"""ATen's operators, grouped by how they treat their operands' dimensions, and so the samples of a batch.

The analysis of a captured program and the executor's watched steps both go by these groups. They have base
names, such as `add`, which stand for all overloads and in-place variants; and a few single overloads, such as
`max.other`. An operator is named as in `aten.add.Tensor`.
"""

import functools
from collections.abc import Sequence


def name_set(text: str) -> frozenset[str]:
    """The names in a text, which has white space between them."""
    return frozenset(text.split())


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


def einsum_letters(equation: str, ndims: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each dimension of each operand, and of the result. An ellipsis is spelt out in digits."""
    terms, _, result = equation.replace(" ", "").partition("->")
    pairs = list(zip(terms.split(","), ndims, strict=True))
    counts = [ndim - len(term.replace("...", "")) for term, ndim in pairs]
    digits = "".join(map(str, range(max(counts))))
    spelt = [
        term.replace("...", digits[len(digits) - count :])
        for (term, _), count in zip(pairs, counts, strict=True)
    ]
    return spelt, result.replace("...", digits)
