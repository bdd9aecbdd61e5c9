"""Which operators are rerouted on this machine."""

import contextlib
from collections.abc import Iterator

from paceline.kernels.fast import cpu, widening
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.kernels.fast.conv import convolution, pooling
from paceline.kernels.fast.layers import attention, batch_norm, dropout, indexing, layer_norm, softmax, tanh
from paceline.kernels.fast.matmul import products
from paceline.kernels.overrides import Kernel, counted, replaced


def chosen() -> dict[str, Kernel]:
    """The kernel for each operator that can gain on this kind of CPU."""
    kernels = dropout.KERNELS | indexing.KERNELS | products.KERNELS
    if cpu.has_wide_vectors():
        for family in (batch_norm, convolution, layer_norm, pooling, softmax):
            kernels |= family.KERNELS
        kernels |= tanh.GELU_KERNELS
    if cpu.mkl_is_below_peak():
        kernels |= attention.KERNELS | tanh.KERNELS
    return kernels | widening.around(kernels)


@counted
@contextlib.contextmanager
def fast_kernels() -> Iterator[None]:
    """Run CPU operators on faster kernels of the same precision, in all threads. Blocks may nest."""
    with tuned_allocator(), replaced(chosen()):
        yield
