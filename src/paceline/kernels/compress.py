"""Gradient compression: half-width floats, or two bits a value with a residual for what is left out."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.jit.compile import variant
from paceline.jit.pointers import at
from paceline.jit.team import parallel
from paceline.kernels.numbers import FORMATS, dtype_name

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_GRAIN = 1 << 14


class Compression(NamedTuple):
    """Either a `dtype` to round to, or the `threshold` of two-bit codes."""

    dtype: torch.dtype | None
    threshold: float = 0.0

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Compression":
        if not isinstance(settings, Mapping):
            raise TypeError(f'compression is a dict such as {{"type": "2bit"}}, not {settings!r}.')
        kind, threshold = settings.get("type"), settings.get("threshold", 0.5)
        if kind not in ("2bit", *HALVES):
            raise ValueError(f'The type of compression must be "2bit", "fp16" or "bf16", not {kind!r}.')
        if unknown := settings.keys() - {"type", *(["threshold"] if kind == "2bit" else [])}:
            raise ValueError(f"{kind} compression has no setting {', '.join(map(repr, unknown))}.")
        if not isinstance(threshold, int | float) or not 0 < threshold < math.inf:
            raise ValueError(f"The threshold of compression must be a positive number, not {threshold!r}.")
        return cls(None, float(threshold)) if kind == "2bit" else cls(HALVES[kind])


def encode(gradient: torch.Tensor, residual: torch.Tensor, threshold: float) -> torch.Tensor:
    """Add a contiguous gradient to its residual, and take out of that +-threshold or 0: four codes a byte.

    A value that is not finite is sent as NaN and leaves the residual alone, so that it is seen, once.
    """
    codes = torch.empty(-(-gradient.numel() // 4), dtype=torch.uint8)
    addresses = codes.data_ptr(), gradient.data_ptr(), residual.data_ptr()
    _kernels(gradient.dtype)[0](len(codes), _GRAIN, 0, *addresses, gradient.numel(), threshold)
    return codes


def decode_sum(total: torch.Tensor, codes: torch.Tensor, threshold: float) -> None:
    """Write into a contiguous tensor the sum of what the rows of `codes`, one for each sender, stand for."""
    arguments = total.data_ptr(), codes.data_ptr(), total.numel(), *codes.shape, threshold
    _kernels(total.dtype)[1](codes.shape[1], _GRAIN, 0, *arguments)


@functools.cache
def _kernels(dtype: torch.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    stored, wide, widen, narrow = FORMATS[dtype]

    def encode(
        start: int,
        stop: int,
        _work: int,
        codes: int,
        gradient: int,
        residual: int,
        count: int,
        threshold: float,
    ) -> None:
        step, given, left = wide(threshold), at(gradient, stored), at(residual, stored)
        for byte in range(start, stop):
            packed = 0
            for i in range(4 * byte, min(4 * byte + 4, count)):
                value = widen(left[i]) + widen(given[i])
                up, down, broken = value >= step, value <= -step, not np.isfinite(value)
                left[i] = left[i] if broken else narrow(value - step * wide(up) + step * wide(down))
                packed |= ((up | broken) + 2 * (down | broken)) << 2 * (i & 3)
            at(codes, np.uint8)[byte] = packed

    def decode(
        start: int,
        stop: int,
        _work: int,
        total: int,
        codes: int,
        count: int,
        senders: int,
        row: int,
        threshold: float,
    ) -> None:
        for i in range(4 * start, min(4 * stop, count)):
            steps, broken = 0, False
            for sender in range(senders):
                code = at(codes, np.uint8)[sender * row + (i >> 2)] >> 2 * (i & 3) & 3
                steps += (code & 1) - (code >> 1)
                broken |= code == 3
            at(total, stored)[i] = narrow(wide(np.nan) if broken else wide(steps) * wide(threshold))

    return parallel(variant(encode, dtype_name(dtype))), parallel(variant(decode, dtype_name(dtype)))
