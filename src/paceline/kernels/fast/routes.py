"""Which operators are rerouted on this machine."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import torch
from llvmlite import binding
from numba import config

from paceline.kernels.fast import attention, batch_norm, convolution, dropout, products, rows, softmax, tanh
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.kernels.overrides import Kernel, counted, replaced

ANYWHERE: dict[str, Kernel] = {**dropout.KERNELS, **rows.KERNELS}
WIDE: dict[str, Kernel] = {
    name: function
    for family in (attention, batch_norm, convolution, products, softmax, tanh)
    for name, function in family.KERNELS.items()
}


@functools.cache
def wide_vectors_lie_idle() -> bool:
    """MKL, behind PyTorch's products, uses AVX-512 only on Intel's CPUs."""
    try:
        amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    compiled = (
        config.CPU_NAME is None
        and config.CPU_FEATURES is None
        and binding.get_host_cpu_features().get("avx512f", False)
    )
    return amd and compiled and torch.backends.mkl.is_available()


def chosen() -> dict[str, Kernel]:
    return ANYWHERE | WIDE if wide_vectors_lie_idle() else ANYWHERE


@counted
@contextlib.contextmanager
def fast_kernels() -> Iterator[None]:
    """Run CPU operators on faster kernels of the same precision, in all threads. Blocks may nest."""
    with tuned_allocator(), replaced(chosen()):
        yield
