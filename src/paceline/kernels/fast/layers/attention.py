"""Scaled dot-product attention and its gradient, a block of queries at a time."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import exp, first_lanes, load, reduce_sum, splat, store
from paceline.kernels.fast.layers.softmax import softmax
from paceline.kernels.fast.matmul.gemm import WORKSPACE, Matrix, Rows, gemm, gemm_routines
from paceline.kernels.fast.matmul.packing import pitch_of
from paceline.kernels.fast.tensors import THREAD_MULTIPLICATIONS, empty, floats, layout
from paceline.kernels.overrides import Kernel

Layout = tuple[int, ...]
_MIN_MULTIPLICATIONS = 1 << 20
_NONE = (0, 0)


@helper
def _rows(tensor: Layout, item: int, head: int, row: int) -> Rows:
    return tensor[0] + item * tensor[1] + head * tensor[2] + row * tensor[3], tensor[3]


@helper
def _plain(rows: Rows) -> Matrix:
    return rows[0], rows[1], 4


@helper
def _transposed(rows: Rows) -> Matrix:
    return rows[0], 4, rows[1]


@parallel
def _forward(
    start: int, stop: int, work: int, routines: Any, sizes: Layout, scale: float, *tensors: Layout
) -> None:
    heads, group, queries, keys, width, causal, block = sizes
    engine, pitch = (routines, work), pitch_of(keys)
    q, k, v, mask, out, log_sums = tensors
    scores = work + WORKSPACE, pitch
    for task in range(start * group, stop * group):
        item, head = divmod(task, heads)
        key, value = _rows(k, item, head // group, 0), _rows(v, item, head // group, 0)
        for top in range(0, queries, block):
            m = min(block, queries - top)
            n = min(keys, top + m) if causal else keys
            query, bias = _rows(q, item, head, top), _rows(mask, item, head, top)
            gemm(engine, scores, _plain(query), _transposed(key), m, n, width, scale, bias)
            for i in range(m):
                row = scores[0] + i * pitch
                log_sum = softmax(row, row, min(n, top + i + 1) if causal else n, n)
                at(_rows(log_sums, item, head, top + i)[0], np.float32)[0] = log_sum
            gemm(engine, _rows(out, item, head, top), _plain(scores), _plain(value), m, width, n, 1.0, _NONE)


@parallel
def _backward(
    start: int, stop: int, work: int, routines: Any, sizes: Layout, scale: float, *tensors: Layout
) -> None:
    heads, group, queries, keys, width, causal, block = sizes
    engine, pitch = (routines, work), pitch_of(keys)
    q, k, v, mask, out, log_sums, d_out, d_q, d_k, d_v = tensors
    scores, d_scores = (work + WORKSPACE, pitch), (work + WORKSPACE + block * pitch, pitch)
    for task in range(start * group, stop * group):
        item, head = divmod(task, heads)
        key, value = _rows(k, item, head // group, 0), _rows(v, item, head // group, 0)
        d_key, d_value = _rows(d_k, item, head // group, 0), _rows(d_v, item, head // group, 0)
        for top in range(0, queries, block):
            m = min(block, queries - top)
            n = min(keys, top + m) if causal else keys
            query, bias = _rows(q, item, head, top), _rows(mask, item, head, top)
            result, d_result = _rows(out, item, head, top), _rows(d_out, item, head, top)
            gemm(engine, scores, _plain(query), _transposed(key), m, n, width, scale, bias)
            gemm(engine, d_scores, _plain(d_result), _transposed(value), m, n, width, 1.0, _NONE)
            for i in range(m):
                sums = splat(0)
                for j in range(0, width, LANES):
                    sums += load(result[0] + i * result[1] + 4 * j, width - j) * load(
                        d_result[0] + i * d_result[1] + 4 * j, width - j
                    )
                mean, log_sum = reduce_sum(sums), at(_rows(log_sums, item, head, top + i)[0], np.float32)[0]
                seen = min(n, top + i + 1) if causal else n
                for j in range(0, n, LANES):
                    score, d_score = scores[0] + i * pitch + 4 * j, d_scores[0] + i * pitch + 4 * j
                    weights = exp(first_lanes(seen - j, load(score, LANES) - log_sum, -np.inf))
                    store(score, weights, LANES)
                    store(d_score, weights * (load(d_score, n - j) - mean), LANES)
            gemm(engine, d_value, _transposed(scores), _plain(d_result), n, width, m, 1.0, d_value)
            gemm(engine, d_key, _transposed(d_scores), _plain(query), n, width, m, scale, d_key)
            gemm(
                engine, _rows(d_q, item, head, top), _plain(d_scores), _plain(key), m, width, n, scale, _NONE
            )


def _covers(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> bool:
    if dropout or q.dim() != 4 or k.dim() != 4 or k.shape != v.shape or not floats(q, k, v, mask):
        return False
    (count, heads, queries, width), keys = q.shape, k.shape[2]
    if k.shape[::3] != (count, width) or not k.shape[1] or heads % k.shape[1]:
        return False
    if mask is not None and (
        mask.dim() not in (2, 4)
        or (mask.shape[-1], mask.stride(-1)) != (keys, 1)
        or any(
            size not in (1, whole)
            for size, whole in zip(mask.shape[-2::-1], (queries, heads, count), strict=False)
        )
    ):
        return False
    dense = q.stride(3) == k.stride(3) == v.stride(3) == 1
    return dense and queries >= 8 and q.numel() * keys >= _MIN_MULTIPLICATIONS


def _run(
    function: Kernel, causal: bool, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor
) -> None:
    (count, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    mask, scale = options.get("attn_mask"), options.get("scale")
    block = min(queries, 66 if causal and keys <= 256 else 132)
    masks = (0,) * 5 if mask is None else layout(mask.expand(count, heads, queries, keys))
    function(
        count * key_heads,
        THREAD_MULTIPLICATIONS // (4 * queries * keys * width),
        WORKSPACE + 2 * 4 * block * (keys + 32),
        gemm_routines(),
        (heads, heads // key_heads, queries, keys, width, int(causal), block),
        1 / math.sqrt(width) if scale is None else float(scale),
        *(layout(tensor)[:4] for tensor in (q, k, v)),
        masks[:4],
        *(layout(tensor)[:4] for tensor in rest),
    )


def _by_position(count: int, heads: int, length: int, *width: int) -> Tensor:
    return empty(count, length, heads, *width).transpose(1, 2)


def _attend(
    original: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    if _covers(q, k, v, dropout, options.get("attn_mask")) and (out := torch.empty_like(q)).stride(3) == 1:
        log_sums = _by_position(*q.shape[:3])
        _run(_forward, causal, options, q, k, v, out, log_sums)
        return out, log_sums
    return original(q, k, v, dropout, causal, **options)


def _differentiate(original: Kernel, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    d_out, q, k, v, out, log_sums, dropout, causal = arguments
    if not (
        _covers(q, k, v, dropout, options.get("attn_mask"))
        and floats(d_out, out, log_sums)
        and d_out.shape == out.shape == q.shape
        and log_sums.shape == q.shape[:3]
        and out.stride(3) == 1
    ):
        return original(*arguments, **options)
    gradients = _by_position(*q.shape), _by_position(*k.shape).zero_(), _by_position(*v.shape).zero_()
    d_out = d_out if d_out.stride(3) == 1 else d_out.contiguous()
    _run(_backward, causal, options, q, k, v, out, log_sums, d_out, *gradients)
    return gradients


FORWARD = "_scaled_dot_product_flash_attention_for_cpu"
BACKWARD = f"{FORWARD}_backward"
KERNELS: dict[str, Kernel] = {FORWARD: _attend, BACKWARD: _differentiate}
