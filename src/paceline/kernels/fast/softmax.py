"""Softmax over rows, where a row that is all -inf gives zeros: what attention with dropout calls."""

from typing import Any

import numpy as np
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.team import parallel
from paceline.jit.vectors import LANES, exp, first, greatest, if_less, load, splat, store, total
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, empty, large
from paceline.kernels.overrides import Kernel


@helper
def softmax(target: int, source: int, seen: int, length: int) -> float:
    """Turn the first `seen` scores into probabilities and the rest into zeros. Returns the log-sum-exp."""
    tops = splat(-np.inf)
    for j in range(0, seen, LANES):
        scores = first(seen - j, load(source + 4 * j, seen - j), -np.inf)
        tops = if_less(tops, scores, scores, tops)
    top = greatest(tops)
    top = top if top > -np.inf else np.float32(0)
    sums = splat(0)
    for j in range(0, length, LANES):
        weights = exp(first(seen - j, load(source + 4 * j, seen - j) - top, -np.inf))
        store(target + 4 * j, weights, length - j)
        sums += weights
    whole = total(sums)
    if whole == 0:
        return 0.0
    for j in range(0, seen, LANES):
        store(target + 4 * j, load(target + 4 * j, seen - j) * (np.float32(1) / whole), seen - j)
    return top + np.log(whole)


@parallel
def _rows(start: int, stop: int, _work: int, target: int, source: int, length: int) -> None:
    for row in range(start, stop):
        softmax(target + 4 * row * length, source + 4 * row * length, length, length)


def _safe_softmax(original: Kernel, x: Tensor, dim: int, *dtype: Any) -> Tensor:
    if dtype or not large(x) or dim not in (-1, x.dim() - 1):
        return original(x, dim, *dtype)
    y, length = empty(*x.shape), x.shape[-1]
    _rows(x.numel() // length, 1 + THREAD_ELEMENTS // length, 0, y.data_ptr(), x.data_ptr(), length)
    return y


KERNELS = {"_safe_softmax": _safe_softmax}
