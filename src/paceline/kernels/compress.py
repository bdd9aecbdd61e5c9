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
from paceline.kernels.dtypes import FORMATS, dtype_name

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_GRAIN = 1 << 14
_RUN = 512  # Bytes of codes that lie unpacked at a time, one to a byte, so that each loop is vectorised.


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
    if gradient.is_cuda:
        return _on_gpus().encode(gradient, residual, threshold)
    codes = torch.empty(-(-gradient.numel() // 4), dtype=torch.uint8)
    addresses = codes.data_ptr(), gradient.data_ptr(), residual.data_ptr()
    _kernels(gradient.dtype)[0](len(codes), _GRAIN, 4 * _RUN, *addresses, gradient.numel(), threshold)
    return codes


def decode_sum(total: torch.Tensor, codes: torch.Tensor, threshold: float) -> None:
    """Write into a contiguous tensor the sum of what the rows of `codes`, one for each sender, stand for."""
    if total.is_cuda:
        return _on_gpus().decode_sum(total, codes, threshold)
    arguments = total.data_ptr(), codes.data_ptr(), total.numel(), *codes.shape, threshold
    return _kernels(total.dtype)[1](codes.shape[1], _GRAIN, 20 * _RUN, *arguments)


def _on_gpus() -> Any:
    from paceline.kernels import compress_triton  # Triton comes only with PyTorch's CUDA builds.

    return compress_triton


@functools.cache
def _kernels(dtype: torch.dtype) -> tuple[Callable[..., None], Callable[..., None]]:
    stored, wide, widen, narrow = FORMATS[dtype]
    size = dtype.itemsize

    def encode(
        start: int,
        stop: int,
        work: int,
        codes: int,
        gradient: int,
        residual: int,
        count: int,
        threshold: float,
    ) -> None:
        step, loose, words = wide(threshold), at(work, np.uint8), at(work, np.uint32)
        for first in range(start, stop, _RUN):
            nbytes, packed = min(_RUN, stop - first), at(codes + first, np.uint8)
            given, left = at(gradient + 4 * first * size, stored), at(residual + 4 * first * size, stored)
            words[nbytes - 1] = 0
            for i in range(min(4 * nbytes, count - 4 * first)):
                before = left[i]
                value = widen(before) + widen(given[i])
                up, down, broken = value >= step, value <= -step, not abs(value) < wide(np.inf)
                after = narrow(value - (step if up else wide(0)) + (step if down else wide(0)))
                left[i] = before if broken else after
                loose[i] = (up | broken) + 2 * (down | broken)
            for i in range(nbytes):
                word = words[i]
                packed[i] = word | word >> 6 | word >> 12 | word >> 18

    def decode(
        start: int,
        stop: int,
        work: int,
        total: int,
        codes: int,
        count: int,
        senders: int,
        row: int,
        threshold: float,
    ) -> None:
        loose, words, steps = at(work, np.uint8), at(work, np.uint32), at(work + 4 * _RUN, np.float32)
        for first in range(start, stop, _RUN):
            nbytes, sums = min(_RUN, stop - first), at(total + 4 * first * size, stored)
            for i in range(4 * nbytes):
                steps[i] = 0
            for sender in range(senders):
                packed = at(codes + sender * row + first, np.uint8)
                for i in range(nbytes):
                    byte = np.uint32(packed[i])
                    words[i] = (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303
                for i in range(4 * nbytes):
                    code = loose[i]
                    steps[i] += (
                        np.float32(np.nan) if code == 3 else np.float32(code == 1) - np.float32(code == 2)
                    )
            for i in range(min(4 * nbytes, count - 4 * first)):
                sums[i] = narrow(wide(steps[i]) * wide(threshold))

    return parallel(variant(encode, dtype_name(dtype))), parallel(variant(decode, dtype_name(dtype)))
