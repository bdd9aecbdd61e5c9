"""Addresses of Python buffers, and memory that is aligned to a cache line."""

import functools
from collections.abc import Callable

import numpy as np

from paceline.jit.compile import entry, kernel
from paceline.jit.pointers import start_of
from paceline.jit.target import CACHE_LINE


def address(buffer: bytes | memoryview) -> int:
    """The address of a buffer's first byte, in a tenth of the time that NumPy or ctypes take."""
    return _address_entry()(buffer)


def allocate(nbytes: int, zeroed: bool = False) -> memoryview:
    """New memory that starts on a cache line.

    NumPy puts a large block on huge pages, which cost nothing until they are touched.
    """
    new_array = np.zeros if zeroed else np.empty
    memory = new_array(nbytes + CACHE_LINE, np.uint8).data
    start = -address(memory) % CACHE_LINE
    return memory[start : start + nbytes]


@functools.cache
def _address_entry() -> Callable[[bytes | memoryview], int]:
    return entry(_address)


@kernel
def _address(buffer: memoryview) -> int:
    return start_of(buffer)
