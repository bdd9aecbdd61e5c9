"""Gradient compression: rounding to 16-bit floats, or two-bit quantisation with error feedback.

Two-bit quantisation adds the gradient to a residual, sends +threshold, -threshold or 0 for each value, and
keeps the rest in the residual. The codes are 0 for zero, 1 for +threshold, 2 for -threshold and 3 for NaN.
Four are packed into a byte, with the first in the lowest bits.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.jit.compile import variant
from paceline.jit.pointers import at
from paceline.jit.team import parallel
from paceline.kernels.dtypes import FORMATS, dtype_name, working_dtype

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}

_PLUS, _MINUS, _NAN = 1, 2, 3
_GRAIN = 1 << 14  # Bytes of codes that are worth a thread.
# Bytes of codes that are handled at a time. They are unpacked to one a byte, so that each loop vectorises.
_BLOCK = 512
_ENCODE_WORKSPACE = 4 * _BLOCK  # The unpacked codes.
_DECODE_WORKSPACE = 4 * _BLOCK * (1 + 4)  # Those, and a float32 sum for each.


class Compression(NamedTuple):
    """A kind of compression: the `dtype` to round to, or else None and the `threshold` of two-bit codes."""

    dtype: torch.dtype | None
    threshold: float = 0.0

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "Compression":
        """Check and convert the `compression` dict that a user gave."""
        if not isinstance(settings, Mapping):
            raise TypeError(f'compression is a dict such as {{"type": "2bit"}}, not {settings!r}.')
        kind = settings.get("type")
        if kind not in ("2bit", *HALVES):
            raise ValueError(f'The type of compression must be "2bit", "fp16" or "bf16", not {kind!r}.')
        known = {"type", "threshold"} if kind == "2bit" else {"type"}
        if unknown := settings.keys() - known:
            raise ValueError(f"{kind} compression has no setting {', '.join(map(repr, unknown))}.")
        threshold = settings.get("threshold", 0.5)
        if not isinstance(threshold, int | float) or not 0 < threshold < math.inf:
            raise ValueError(f"The threshold of compression must be a positive number, not {threshold!r}.")
        return cls.named(kind, threshold)

    @classmethod
    def named(cls, kind: str, threshold: float) -> "Compression":
        """The compression of the type "2bit", "fp16" or "bf16". Only the first uses the threshold."""
        return cls(None, float(threshold)) if kind == "2bit" else cls(HALVES[kind])

    @property
    def code_dtype(self) -> torch.dtype:
        """The dtype of a compressed gradient."""
        return self.dtype or torch.uint8

    def code_bytes(self, count: int) -> int:
        """The size of a compressed gradient of `count` values."""
        return -(-count // 4) if self.dtype is None else count * self.dtype.itemsize

    def decode_sum(self, total: Tensor, codes: Tensor | Sequence[Tensor]) -> None:
        """Decode the compressed gradients of several senders, and write their sum to `total`.

        Senders are added in order and the sum is rounded once, so every device gives the same bits.

        Args:
            total: A contiguous tensor of the gradient's size and dtype.
            codes: One flat tensor of `code_dtype` for each sender, on the device of `total`. They may be the
                rows of a contiguous matrix, which saves a copy.
        """
        if self.dtype is None:
            decode_sum(total, codes if isinstance(codes, Tensor) else torch.stack([*codes]), self.threshold)
            return
        flat = total.view(-1)
        wide = working_dtype(total.dtype)
        sums = flat if flat.dtype is wide else torch.empty_like(flat, dtype=wide)
        first, *others = codes
        sums.copy_(first)
        for other in others:
            sums += other
        if sums is not flat:
            flat.copy_(sums)


def encode(gradient: Tensor, residual: Tensor, threshold: float) -> Tensor:
    """Quantise a contiguous gradient to two-bit codes, and update its `residual` in place.

    A value that is not finite is sent as NaN and leaves the residual alone, so that it is seen exactly once.
    """
    if gradient.is_cuda:
        return _gpu_kernels().encode(gradient, residual, threshold)
    count = gradient.numel()
    codes = torch.empty(-(-count // 4), dtype=torch.uint8)
    addresses = codes.data_ptr(), gradient.data_ptr(), residual.data_ptr()
    _encoder(gradient.dtype)(len(codes), _GRAIN, _ENCODE_WORKSPACE, *addresses, count, threshold)
    return codes


def decode_sum(total: Tensor, codes: Tensor, threshold: float) -> None:
    """Decode a matrix of two-bit codes, with a row for each sender, into their sum. Both are contiguous."""
    if total.is_cuda:
        _gpu_kernels().decode_sum(total, codes, threshold)
        return
    senders, row_bytes = codes.shape
    arguments = total.data_ptr(), codes.data_ptr(), total.numel(), senders, row_bytes, threshold
    _decoder(total.dtype)(row_bytes, _GRAIN, _DECODE_WORKSPACE, *arguments)


def _gpu_kernels() -> ModuleType:
    from paceline.kernels import compress_triton  # Triton comes only with PyTorch's CUDA builds.

    return compress_triton


@functools.cache
def _encoder(dtype: torch.dtype) -> Callable[..., None]:
    stored, wide, widen, narrow = FORMATS[dtype]
    itemsize = dtype.itemsize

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
        step = wide(threshold)
        unpacked = at(work, np.uint8)
        words = at(work, np.uint32)  # The same memory, four codes at a time.
        for first in range(start, stop, _BLOCK):
            nbytes = min(_BLOCK, stop - first)
            packed = at(codes + first, np.uint8)
            gradients = at(gradient + 4 * first * itemsize, stored)
            residuals = at(residual + 4 * first * itemsize, stored)
            words[nbytes - 1] = 0  # The last byte may have fewer than four codes.
            for i in range(min(4 * nbytes, count - 4 * first)):
                before = residuals[i]
                value = widen(before) + widen(gradients[i])
                up = value >= step
                down = value <= -step
                is_invalid = not abs(value) < wide(np.inf)
                after = narrow(value - (step if up else wide(0)) + (step if down else wide(0)))
                residuals[i] = before if is_invalid else after
                unpacked[i] = (up | is_invalid) + _MINUS * (down | is_invalid)
            for i in range(nbytes):
                word = words[i]
                packed[i] = word | word >> 6 | word >> 12 | word >> 18

    return parallel(variant(encode, dtype_name(dtype)))


@functools.cache
def _decoder(dtype: torch.dtype) -> Callable[..., None]:
    stored, wide, _, narrow = FORMATS[dtype]
    itemsize = dtype.itemsize

    def decode(
        start: int,
        stop: int,
        work: int,
        total: int,
        codes: int,
        count: int,
        senders: int,
        row_bytes: int,
        threshold: float,
    ) -> None:
        unpacked = at(work, np.uint8)
        words = at(work, np.uint32)  # The same memory, four codes at a time.
        steps = at(work + 4 * _BLOCK, np.float32)  # The sums, in units of the threshold.
        for first in range(start, stop, _BLOCK):
            nbytes = min(_BLOCK, stop - first)
            sums = at(total + 4 * first * itemsize, stored)
            for i in range(4 * nbytes):
                steps[i] = 0
            for sender in range(senders):
                packed = at(codes + sender * row_bytes + first, np.uint8)
                for i in range(nbytes):
                    byte = np.uint32(packed[i])
                    words[i] = (byte | byte << 6 | byte << 12 | byte << 18) & 0x03030303
                for i in range(4 * nbytes):
                    code = unpacked[i]
                    steps[i] += (
                        np.float32(np.nan)
                        if code == _NAN
                        else np.float32(code == _PLUS) - np.float32(code == _MINUS)
                    )
            for i in range(min(4 * nbytes, count - 4 * first)):
                sums[i] = narrow(wide(steps[i]) * wide(threshold))

    return parallel(variant(decode, dtype_name(dtype)))
