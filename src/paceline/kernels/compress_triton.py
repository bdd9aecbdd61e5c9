"""Two-bit compression on a GPU, with the same bits as `compress` gives on a CPU."""

# Triton reads annotations as its own types, so a kernel's other arguments have none.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 512  # Bytes of codes for each Triton program.


def encode(gradient: Tensor, residual: Tensor, threshold: float) -> Tensor:
    """`compress.encode` for tensors on a GPU."""
    codes = gradient.new_empty(-(-gradient.numel() // 4), dtype=torch.uint8)
    _launch(_encode, len(codes), gradient, threshold, codes, _as_stored(gradient), _as_stored(residual))
    return codes


def decode_sum(total: Tensor, codes: Tensor, threshold: float) -> None:
    """`compress.decode_sum` for tensors on a GPU."""
    _launch(_decode, codes.shape[1], total, threshold, _as_stored(total), codes, SENDERS=len(codes))


def _launch(
    kernel, nbytes: int, values: Tensor, threshold: float, *tensors: Tensor, **constants: int
) -> None:
    """Run a kernel over `nbytes` of codes. The threshold is a constant, as an argument would be float32."""
    wide = tl.float64 if values.dtype is torch.float64 else tl.float32
    if nbytes:
        with torch.cuda.device_of(values):  # Triton launches on the current GPU, wherever the tensors are.
            kernel[(triton.cdiv(nbytes, _BLOCK),)](
                *tensors, values.numel(), nbytes, THRESHOLD=threshold, WIDE=wide, BLOCK=_BLOCK, **constants
            )


def _as_stored(tensor: Tensor) -> Tensor:
    """View bfloat16 as int16. We round it ourselves, so that Triton's interpreter rounds as a GPU does."""
    return tensor.detach().view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor.detach()


@triton.jit
def _widen(stored, WIDE: tl.constexpr):
    if stored.dtype == tl.int16:
        wide = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = stored.to(WIDE)
    return wide


@triton.jit
def _narrow(wide, STORED: tl.constexpr):
    if tl.int16 == STORED:
        bits = wide.to(tl.int32, bitcast=True)
        stored = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.int16)
    else:
        stored = wide.to(STORED)
    return stored


@triton.jit
def _encode(
    codes, gradient, residual, count, nbytes, THRESHOLD: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr
):
    byte = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lane = tl.arange(0, 4)[None, :]  # A code's place in its byte.
    index = 4 * byte[:, None] + lane
    inside = index < count
    before = tl.load(residual + index, inside, other=0)
    value = _widen(before, WIDE) + _widen(tl.load(gradient + index, inside, other=0), WIDE)
    step = tl.full((BLOCK, 4), THRESHOLD, WIDE)
    zero = tl.zeros((BLOCK, 4), WIDE)
    up = value >= step
    down = value <= -step
    is_finite = tl.abs(value) < float("inf")
    after = _narrow(value - tl.where(up, step, zero) + tl.where(down, step, zero), before.dtype)
    tl.store(residual + index, after, inside & is_finite)
    code = tl.where(is_finite, up.to(tl.int32) + 2 * down.to(tl.int32), 3)
    tl.store(codes + byte, tl.sum(tl.where(inside, code, 0) << (2 * lane), 1).to(tl.uint8), byte < nbytes)


@triton.jit
def _decode(
    total,
    codes,
    count,
    nbytes,
    THRESHOLD: tl.constexpr,
    WIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    SENDERS: tl.constexpr,
):
    byte = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    lane = tl.arange(0, 4)[None, :]  # A code's place in its byte.
    steps = tl.zeros((BLOCK, 4), tl.float32)  # The sums, in units of the threshold.
    row = codes + byte
    for _ in range(SENDERS):
        code = (tl.load(row, byte < nbytes, other=0).to(tl.int32)[:, None] >> (2 * lane)) & 3
        steps += tl.where(code == 3, float("nan"), ((code & 1) - (code >> 1)).to(tl.float32))
        row += nbytes
    sums = steps.to(WIDE) * tl.full((BLOCK, 4), THRESHOLD, WIDE)
    index = 4 * byte[:, None] + lane
    tl.store(total + index, _narrow(sums, total.dtype.element_ty), index < count)
