"""Scaled dot-product attention and its gradient, a block of queries at a time.

As in FlashAttention, the whole matrix of scores is never stored: the backward pass computes a block's
probabilities again from the saved log-sum-exp.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline._torch.operators.aten_operators import ATTENTION, ATTENTION_BACKWARD
from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import exp, first_lanes, load, reduce_sum, splat, store
from paceline.kernels.fast.layers.softmax import softmax_row
from paceline.kernels.fast.matmul.blocking import TILE_ROWS
from paceline.kernels.fast.matmul.gemm import WORKSPACE, Matrix, Routines, RowMajor, gemm, gemm_routines
from paceline.kernels.fast.matmul.packing import padded_stride
from paceline.kernels.fast.tensors import GRAIN_MULTIPLICATIONS, address_and_strides, all_float32, empty
from paceline.kernels.overrides import Kernel

Layout = tuple[int, ...]  # An address, and the strides in bytes between batch items, heads and positions.
Sizes = tuple[int, ...]  # Heads, heads for each key head, queries, keys, head size, is_causal, block size.

_MIN_MULTIPLICATIONS = 1 << 20
_MIN_QUERIES = 8
_BLOCK_QUERIES = 22 * TILE_ROWS
# On short sequences with a causal mask, smaller blocks leave out more of the scores that are masked.
_SHORT_BLOCK_QUERIES = 11 * TILE_ROWS
_MAX_SHORT_KEYS = 256
_NO_ADDEND = 0, 0
_NO_MASK = 0, 0, 0, 0


def _attention(
    original: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    if _is_supported(q, k, v, dropout, options.get("attn_mask")):
        out = torch.empty_like(q)
        if out.stride(3) == 1:
            log_sums = _empty_by_position(*q.shape[:3])
            _launch(_forward, is_causal, options, q, k, v, out, log_sums)
            return out, log_sums
    return original(q, k, v, dropout, is_causal, **options)


def _attention_backward(original: Kernel, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    d_out, q, k, v, out, log_sums, dropout, is_causal = arguments
    if not (
        _is_supported(q, k, v, dropout, options.get("attn_mask"))
        and all_float32(d_out, out, log_sums)
        and d_out.shape == out.shape == q.shape
        and log_sums.shape == q.shape[:3]
        and out.stride(3) == 1
    ):
        return original(*arguments, **options)
    d_q = _empty_by_position(*q.shape)
    d_k = _empty_by_position(*k.shape).zero_()
    d_v = _empty_by_position(*v.shape).zero_()
    if d_out.stride(3) != 1:
        d_out = d_out.contiguous()
    _launch(_backward, is_causal, options, q, k, v, out, log_sums, d_out, d_q, d_k, d_v)
    return d_q, d_k, d_v


def _is_supported(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> bool:
    """Whether a call is valid, of a form that we take, and large enough to gain."""
    if dropout or q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or not all_float32(q, k, v, mask):
        return False
    batch, heads, queries, head_size = q.shape
    key_batch, key_heads, keys, key_size = k.shape
    if key_batch != batch or key_size != head_size or not key_heads or heads % key_heads:
        return False
    if mask is not None:
        if mask.dim() not in (2, 4) or mask.shape[-1] != keys or mask.stride(-1) != 1:
            return False
        other_sizes = zip(reversed(mask.shape[:-1]), (queries, heads, batch), strict=False)
        if any(size not in (1, whole) for size, whole in other_sizes):
            return False
    has_contiguous_rows = q.stride(3) == k.stride(3) == v.stride(3) == 1
    return has_contiguous_rows and queries >= _MIN_QUERIES and q.numel() * keys >= _MIN_MULTIPLICATIONS


def _empty_by_position(batch: int, heads: int, length: int, *head_size: int) -> Tensor:
    """A tensor of this shape in which the heads of one position lie together, as in PyTorch's results."""
    return empty(batch, length, heads, *head_size).transpose(1, 2)


def _launch(
    kernel: Kernel, is_causal: bool, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor
) -> None:
    """Run `_forward` or `_backward`. A thread takes whole key heads, so it alone adds to their gradients."""
    batch, heads, queries, head_size = q.shape
    _, key_heads, keys, _ = k.shape
    mask = options.get("attn_mask")
    scale = options.get("scale")
    is_short = is_causal and keys <= _MAX_SHORT_KEYS
    block = min(queries, _SHORT_BLOCK_QUERIES if is_short else _BLOCK_QUERIES)
    scores_bytes = 4 * block * (keys + 32)  # `padded_stride` adds fewer than 32 elements to a row.
    kernel(
        batch * key_heads,
        GRAIN_MULTIPLICATIONS // (4 * queries * keys * head_size),
        WORKSPACE + 2 * scores_bytes,
        gemm_routines(),
        (heads, heads // key_heads, queries, keys, head_size, int(is_causal), block),
        1 / math.sqrt(head_size) if scale is None else float(scale),
        *map(_layout, (q, k, v)),
        _NO_MASK if mask is None else _layout(mask.expand(batch, heads, queries, keys)),
        *map(_layout, rest),
    )


def _layout(tensor: Tensor) -> Layout:
    return address_and_strides(tensor)[:4]


@helper
def _rows(tensor: Layout, item: int, head: int, row: int) -> RowMajor:
    """One head's matrix, from this row on."""
    address, item_stride, head_stride, row_stride = tensor
    return address + item * item_stride + head * head_stride + row * row_stride, row_stride


@helper
def _row_address(rows: RowMajor, row: int) -> int:
    address, stride = rows
    return address + row * stride


@helper
def _matrix(rows: RowMajor) -> Matrix:
    address, stride = rows
    return address, stride, 4


@helper
def _transposed(rows: RowMajor) -> Matrix:
    address, stride = rows
    return address, 4, stride


@helper
def _element(tensor: Layout, item: int, head: int, row: int) -> Any:
    """A pointer to one element of a tensor that has one for each query."""
    address, _ = _rows(tensor, item, head, row)
    return at(address, np.float32)


@parallel
def _forward(
    start: int, stop: int, work: int, routines: Routines, sizes: Sizes, scale: float, *tensors: Layout
) -> None:
    heads, group, queries, keys, head_size, is_causal, block = sizes
    q, k, v, mask, out, log_sums = tensors
    context = routines, work
    scores = work + WORKSPACE, padded_stride(keys)
    for task in range(start * group, stop * group):
        item, head = divmod(task, heads)
        key = _rows(k, item, head // group, 0)
        value = _rows(v, item, head // group, 0)
        for top in range(0, queries, block):
            m = min(block, queries - top)
            n = min(keys, top + m) if is_causal else keys
            query = _rows(q, item, head, top)
            bias = _rows(mask, item, head, top)
            gemm(context, scores, _matrix(query), _transposed(key), m, n, head_size, scale, bias)
            for i in range(m):
                row = _row_address(scores, i)
                log_sum = softmax_row(row, row, min(n, top + i + 1) if is_causal else n, n)
                _element(log_sums, item, head, top + i)[0] = log_sum
            result = _rows(out, item, head, top)
            gemm(context, result, _matrix(scores), _matrix(value), m, head_size, n, 1.0, _NO_ADDEND)


@parallel
def _backward(
    start: int, stop: int, work: int, routines: Routines, sizes: Sizes, scale: float, *tensors: Layout
) -> None:
    heads, group, queries, keys, head_size, is_causal, block = sizes
    q, k, v, mask, out, log_sums, d_out, d_q, d_k, d_v = tensors
    context = routines, work
    stride = padded_stride(keys)
    scores = work + WORKSPACE, stride
    d_scores = work + WORKSPACE + block * stride, stride
    for task in range(start * group, stop * group):
        item, head = divmod(task, heads)
        key = _rows(k, item, head // group, 0)
        value = _rows(v, item, head // group, 0)
        d_key = _rows(d_k, item, head // group, 0)
        d_value = _rows(d_v, item, head // group, 0)
        for top in range(0, queries, block):
            m = min(block, queries - top)
            n = min(keys, top + m) if is_causal else keys
            query = _rows(q, item, head, top)
            bias = _rows(mask, item, head, top)
            result = _rows(out, item, head, top)
            d_result = _rows(d_out, item, head, top)
            gemm(context, scores, _matrix(query), _transposed(key), m, n, head_size, scale, bias)
            gemm(context, d_scores, _matrix(d_result), _transposed(value), m, n, head_size, 1.0, _NO_ADDEND)
            # Turn the scores into probabilities, and the probabilities' gradient into that of the scores.
            for i in range(m):
                # The mean of a row's gradients under its probabilities is the dot product of these two.
                sums = splat(0)
                for j in range(0, head_size, LANES):
                    output = load(_row_address(result, i) + 4 * j, head_size - j)
                    sums += output * load(_row_address(d_result, i) + 4 * j, head_size - j)
                mean = reduce_sum(sums)
                log_sum = _element(log_sums, item, head, top + i)[0]
                unmasked = min(n, top + i + 1) if is_causal else n
                for j in range(0, n, LANES):
                    score = _row_address(scores, i) + 4 * j
                    d_score = _row_address(d_scores, i) + 4 * j
                    probability = exp(first_lanes(unmasked - j, load(score, LANES) - log_sum, -np.inf))
                    store(score, probability, LANES)
                    store(d_score, probability * (load(d_score, n - j) - mean), LANES)
            gemm(context, d_value, _transposed(scores), _matrix(d_result), n, head_size, m, 1.0, d_value)
            gemm(context, d_key, _transposed(d_scores), _matrix(query), n, head_size, m, scale, d_key)
            d_query = _rows(d_q, item, head, top)
            gemm(context, d_query, _matrix(d_scores), _matrix(key), m, head_size, n, scale, _NO_ADDEND)


KERNELS: dict[str, Kernel] = {ATTENTION: _attention, ATTENTION_BACKWARD: _attention_backward}
