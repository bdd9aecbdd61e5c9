"""The address of a Python buffer, in a tenth of the time that NumPy or ctypes take."""

import functools
from collections.abc import Callable

import numpy as np

from paceline.jit.compile import entry, kernel
from paceline.jit.pointers import start_of


def address(buffer: bytes | memoryview) -> int:
    return _entry()(buffer)


def allocate(nbytes: int, zeroed: bool = False) -> memoryview:
    """Memory that starts on a cache line. Much of it lies on huge pages, which cost nothing until touched."""
    memory = (np.zeros if zeroed else np.empty)(nbytes + 64, np.uint8).data
    start = -address(memory) % 64
    return memory[start : start + nbytes]


@functools.cache
def _entry() -> Callable[[bytes | memoryview], int]:
    return entry(_address)


@kernel
def _address(buffer: memoryview) -> int:
    return start_of(buffer)
