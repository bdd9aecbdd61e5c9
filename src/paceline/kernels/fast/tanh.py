"""tanh, which PyTorch leaves to MKL and which is the heart of GPT-2's GELU."""

from torch import Tensor

from paceline.jit.team import parallel
from paceline.jit.vectors import LANES, exp, if_less, load, prefetch, store
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, empty, large
from paceline.kernels.overrides import Kernel

_AHEAD = 4096  # Bytes. The long chain of arithmetic keeps the processor from reading ahead by itself.


@parallel
def _apply(start: int, stop: int, _work: int, target: int, source: int) -> None:
    """Near zero, where the exponential form cancels, five terms of Lambert's continued fraction."""
    for i in range(start, stop, LANES):
        prefetch(source + 4 * i + _AHEAD)
        x = load(source + 4 * i, stop - i)
        size, square = if_less(x, 0, 0 - x, x), x * x
        decay = exp(size * -2)
        above = if_less(size, 0.7, x * (945 + square * (105 + square)), if_less(x, 0, decay - 1, 1 - decay))
        below = if_less(size, 0.7, 945 + square * (420 + 15 * square), 1 + decay)
        store(target + 4 * i, above / below, stop - i)


def _tanh(original: Kernel, x: Tensor) -> Tensor:
    if not large(x):
        return original(x)
    y = empty(*x.shape)
    _apply(x.numel(), THREAD_ELEMENTS, 0, y.data_ptr(), x.data_ptr())
    return y


KERNELS = {"tanh": _tanh}
