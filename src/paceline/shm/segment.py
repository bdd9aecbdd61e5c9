"""Anonymous shared memory. It has no name, takes no room in /dev/shm, and goes with its last user."""

import mmap
import os
from collections.abc import Callable, Sequence

import numpy as np
import torch

LINE = 128  # Cores fetch cache lines in pairs, so words that different ranks write lie this far apart.


def aligned(nbytes: int, alignment: int = LINE) -> int:
    return -(-nbytes // alignment) * alignment


def create(nbytes: int) -> int:
    """The descriptor of new, zeroed memory. A page costs nothing until it is touched."""
    descriptor = os.memfd_create("paceline")
    os.ftruncate(descriptor, nbytes)
    return descriptor


class Segment(mmap.mmap):
    """This process's mapping of shared memory. It stays mapped while any tensor or array views it."""

    address: int
    on_unmap: Callable[[], None] | None = None

    def __del__(self) -> None:
        if self.on_unmap:
            self.on_unmap()

    @classmethod
    def take(cls, descriptor: int) -> "Segment":
        """Map all of `descriptor`, and close it."""
        try:
            segment = cls(descriptor, 0)
        finally:
            os.close(descriptor)
        segment.address = np.frombuffer(segment, np.uint8).ctypes.data
        return segment

    def tensor(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """A tensor with a storage of its own, so that saving it saves no more than it."""
        count = torch.Size(shape).numel()
        if not count:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self, dtype=dtype, count=count, offset=offset).view(shape).detach()
