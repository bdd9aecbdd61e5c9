"""Anonymous shared memory. It has no name, takes no room in /dev/shm, and goes with its last user."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
LINE = 128  # Cores fetch cache lines in pairs, so words that different ranks write lie this far apart.


def aligned(nbytes: int, alignment: int = LINE) -> int:
    return -(-nbytes // alignment) * alignment


def create(nbytes: int) -> int:
    """The descriptor of new, zeroed memory. A page costs nothing until it is touched."""
    descriptor = os.memfd_create("paceline")
    os.ftruncate(descriptor, nbytes)
    return descriptor


@functools.cache
def _libc_mmap() -> Callable[..., int]:
    arguments = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *arguments, use_errno=True)(("mmap", ctypes.CDLL(None)))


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
            # Python's own mapping of a file keeps a descriptor, so the file is mapped over an anonymous one.
            segment = cls(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            segment.address = np.frombuffer(segment, np.uint8).ctypes.data
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            if _libc_mmap()(segment.address, len(segment), access, flags, descriptor, 0) != segment.address:
                raise OSError(ctypes.get_errno(), f"Cannot map {len(segment)} bytes of shared memory")
        finally:
            os.close(descriptor)
        return segment

    def tensor(self, offset: int, shape: Sequence[int], dtype: "torch.dtype") -> "torch.Tensor":
        """A tensor with a storage of its own, so that saving it saves no more than it."""
        import torch  # Not before, so that `paceline status` starts without it.

        count = torch.Size(shape).numel()
        if not count:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self, dtype=dtype, count=count, offset=offset).view(shape).detach()
