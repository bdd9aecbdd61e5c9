"""A pool of memory for received values.

The system hands out large blocks as untouched pages, and faulting them in costs more than filling them. So
a large block is kept for another message once nothing refers to it.
"""

import weakref

import numpy as np

MAX_IDLE_BYTES = 256 << 20
_MAX_IDLE_BLOCKS = 256
_MIN_RECYCLED_BYTES = 128 << 10
_ALIGNMENT = 64

# Oldest first. A block can come back in any thread at any moment, so there is no lock: only atomic calls.
_idle: dict[int, np.ndarray] = {}


def fresh(length: int) -> memoryview:
    """Uninitialised, writable bytes that nothing else refers to."""
    if not _MIN_RECYCLED_BYTES <= length <= MAX_IDLE_BYTES // 2:
        return np.empty(length, np.uint8).data
    step = 1 << (length.bit_length() - 5)  # Lengths that are close share blocks, and waste under 7%.
    block = _take(-(-length // step) * step)
    view = np.frombuffer(block.data, np.uint8, length)
    weakref.finalize(view, _give_back, block).atexit = False
    return view.data


def copy_of(source: memoryview) -> memoryview:
    """A writable copy of some bytes."""
    copy = fresh(len(source))
    copy[:] = source
    return copy


def _take(size: int) -> np.ndarray:
    """The latest idle block of this size, or a new one."""
    for key, block in reversed(_idle.copy().items()):
        if len(block) == size and _idle.pop(key, None) is not None:
            return block
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def _give_back(block: np.ndarray) -> None:
    """Add a block to the idle ones, and drop the oldest of those past the limits."""
    _idle[id(block)] = block
    blocks = _idle.copy()
    size = sum(map(len, blocks.values()))
    count = len(blocks)
    for key, oldest in blocks.items():
        if size <= MAX_IDLE_BYTES and count <= _MAX_IDLE_BLOCKS:
            break
        _idle.pop(key, None)
        size -= len(oldest)
        count -= 1
