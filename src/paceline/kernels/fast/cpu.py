"""Facts about this CPU that decide where our kernels are faster than PyTorch's libraries."""

import functools
from pathlib import Path

import torch

from paceline.jit import target
from paceline.kernels.dtypes import FORMATS

HALF_DTYPES = frozenset({torch.bfloat16, torch.float16} & FORMATS.keys())  # Those that we can convert.

# The features with which oneDNN multiplies 16-bit floats faster than anything multiplies float32.
_HALF_INSTRUCTIONS = {
    torch.bfloat16: {"avx512bf16", "amx-bf16", "bf16"},
    torch.float16: {"amx-fp16"},
}


def _cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def has_wide_vectors() -> bool:
    """Whether the target has AVX2 or AVX-512, the widths at which our float32 kernels are known to win."""
    return target.LANES >= 8


@functools.cache
def mkl_is_below_peak() -> bool:
    """Whether PyTorch calls MKL on an AMD CPU, where it uses no AVX-512 and does not quite fill AVX2."""
    return "AuthenticAMD" in _cpuinfo() and has_wide_vectors() and torch.backends.mkl.is_available()


@functools.cache
def slow_half_dtypes() -> frozenset[torch.dtype]:
    """The 16-bit dtypes for which PyTorch has no fast product here."""
    features = target.FEATURES if torch.backends.mkldnn.is_available() else frozenset()
    return frozenset(dtype for dtype in HALF_DTYPES if not features & _HALF_INSTRUCTIONS[dtype])


@functools.cache
def gemm_dtypes() -> frozenset[torch.dtype]:
    """The dtypes that our matrix product multiplies faster than PyTorch does here."""
    return slow_half_dtypes() | ({torch.float32} if mkl_is_below_peak() else set())
