"""The OpenMP runtime that PyTorch's extension module is linked with, whose threads our kernels share."""

import ctypes
import functools

import torch

from paceline._torch.probe import PrivateApi


def _find_gomp_parallel() -> int:
    try:
        library = ctypes.CDLL(torch._C.__file__)
    except OSError as error:
        raise ImportError(error) from error
    return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0


OPENMP = PrivateApi("Running Paceline's kernels on several threads", probe=_find_gomp_parallel)


@functools.cache
def parallel_region_address() -> int:
    """The address of C's `GOMP_parallel(function, data, threads, flags)`, or 0 if PyTorch has none.

    It calls `function(data)` on each thread of a team, and returns when all of them have.
    """
    return _find_gomp_parallel() if OPENMP.is_available else 0
