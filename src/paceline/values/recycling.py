"""Memory for received values."""

import numpy as np


def fresh(length: int) -> memoryview:
    """Writable bytes that nothing else refers to."""
    return np.empty(length, np.uint8).data
