"""Turns the interception of draws on, for as long as any executor of several ranks is open."""

import contextlib
import functools
from collections.abc import Iterator

from paceline.executor.draws import functions
from paceline.executor.draws.kernels import KERNELS
from paceline.kernels import overrides

_functions = overrides.counted(functions.replaced)
_cpu_kernels = overrides.counted(functools.partial(overrides.replaced, KERNELS))
_cuda_kernels = overrides.counted(functools.partial(overrides.replaced, KERNELS, "CUDA"))


@contextlib.contextmanager
def intercepting_draws(on_cuda: bool) -> Iterator[None]:
    """A block in which a loop's draws that decide for the whole batch are the same on all ranks."""
    with _functions(), _cpu_kernels(), _cuda_kernels() if on_cuda else contextlib.nullcontext():
        yield
