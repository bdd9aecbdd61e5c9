"""Chooses the operators that are rerouted to fast kernels on this machine, and reroutes them."""

import contextlib
import logging
from collections.abc import Iterator

from paceline._torch.operators.aten_operators import is_as_expected
from paceline.kernels import overrides
from paceline.kernels.fast import cpu, widening
from paceline.kernels.fast.allocator import tuned_allocator
from paceline.kernels.fast.conv import convolution, pooling
from paceline.kernels.fast.layers import attention, batch_norm, dropout, indexing, layer_norm, softmax, tanh
from paceline.kernels.fast.matmul import products
from paceline.kernels.overrides import Kernel, counted, replaced

logger = logging.getLogger(__name__)


def chosen() -> dict[str, Kernel]:
    """The fast kernel for each operator that can gain on this kind of CPU, by the overload's name."""
    if not overrides.is_available():
        return {}
    kernels = dropout.KERNELS | indexing.KERNELS | products.KERNELS
    if cpu.has_wide_vectors():
        for module in (batch_norm, convolution, layer_norm, pooling, softmax):
            kernels |= module.KERNELS
        kernels |= tanh.GELU_KERNELS
    if cpu.mkl_is_below_peak():
        kernels |= attention.KERNELS | tanh.KERNELS
    kernels |= widening.widened_kernels(kernels)
    kernels = {name: kernel for name, kernel in kernels.items() if is_as_expected(name)}
    logger.debug("The operators with fast kernels on this CPU are %s.", list(kernels))
    return kernels


@counted
@contextlib.contextmanager
def fast_kernels() -> Iterator[None]:
    """A context in which PyTorch's CPU operators run on faster kernels of the same precision.

    It holds for every thread of the process, and blocks may nest. Results keep their dtype and strides, and
    differ from PyTorch's only by float32 rounding. With glibc, freed memory also stays in the process until
    the last block ends. `ParallelExecutor` does all this by itself, unless it is given `kernels=False`.
    """
    with tuned_allocator(), replaced(chosen()):
        yield
