"""Memory for received values.

The system hands out large blocks as untouched pages, and faulting them in costs more than filling them. So
a large block is kept for another message once nothing refers to it.
"""

import weakref

import numpy as np

MAX_IDLE_BYTES = 256 << 20
_MAX_IDLE_BLOCKS = 256
_LARGE = 128 << 10
_ALIGNMENT = 64

# Oldest first. A block can come back in any thread at any moment, so there is no lock: only atomic calls.
_idle: dict[int, np.ndarray] = {}


def fresh(length: int) -> memoryview:
    """Writable bytes that nothing else refers to."""
    if not _LARGE <= length <= MAX_IDLE_BYTES // 2:
        return np.empty(length, np.uint8).data
    step = 1 << (length.bit_length() - 5)  # Lengths that are close share blocks, and waste under 7%.
    block = _take(-(-length // step) * step)
    lease = np.frombuffer(block.data, np.uint8, length)
    weakref.finalize(lease, _keep, block).atexit = False
    return lease.data


def _take(size: int) -> np.ndarray:
    for key, block in reversed(_idle.copy().items()):
        if len(block) == size and _idle.pop(key, None) is not None:
            return block
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size]


def _keep(block: np.ndarray) -> None:
    _idle[id(block)] = block
    blocks = _idle.copy()
    size, count = sum(map(len, blocks.values())), len(blocks)
    for key, oldest in blocks.items():
        if size <= MAX_IDLE_BYTES and count <= _MAX_IDLE_BLOCKS:
            break
        _idle.pop(key, None)
        size, count = size - len(oldest), count - 1
