"""Anonymous shared memory: a memfd has no name, takes no room in /dev/shm, and goes with its last user."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

LINE = 128  # Cores fetch cache lines in pairs, so words that different ranks write lie this far apart.

# Linux's values, which Python's `mmap` lacks.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000


def aligned(nbytes: int, alignment: int = LINE) -> int:
    """`nbytes` rounded up to a multiple of `alignment`."""
    return -(-nbytes // alignment) * alignment


def create(nbytes: int) -> int:
    """The descriptor of new, zeroed memory. A page costs nothing until it is touched."""
    descriptor = os.memfd_create("paceline")
    os.ftruncate(descriptor, nbytes)
    return descriptor


class Segment(mmap.mmap):
    """This process's mapping of shared memory. It stays mapped while any tensor or array views it.

    Attributes:
        address: Where it starts.
        on_unmap: Called once nothing refers to it.
    """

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
            if not _remap(segment.address, len(segment), mmap.MAP_SHARED, descriptor):
                raise OSError(ctypes.get_errno(), f"Cannot map {len(segment)} bytes of shared memory")
        finally:
            os.close(descriptor)
        return segment

    def tensor(self, offset: int, shape: Sequence[int], dtype: "torch.dtype") -> "torch.Tensor":
        """A tensor that views this memory. It has its own storage, so saving it saves nothing else."""
        import torch  # Not before, so that `paceline status` starts without it.

        count = torch.Size(shape).numel()
        if not count:
            return torch.empty(shape, dtype=dtype)
        return torch.frombuffer(self, dtype=dtype, count=count, offset=offset).view(shape).detach()

    def make_private(self, offset: int, contents: bytes) -> None:
        """Replace whole pages, from `offset` on, with memory of this process alone that holds `contents`.

        Raises:
            MemoryError: The pages cannot be mapped.
        """
        if not _remap(self.address + offset, len(contents), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1):
            raise MemoryError(f"There is no memory for a private copy of {len(contents):,} shared bytes.")
        self[offset : offset + len(contents)] = contents


def _remap(address: int, nbytes: int, flags: int, descriptor: int) -> bool:
    """Map readable, writable memory in place of what is at `address`. Whether that worked."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    return _libc_mmap()(address, nbytes, access, flags | _MAP_FIXED, descriptor, 0) == address


@functools.cache
def _libc_mmap() -> Callable[..., int]:
    arguments = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *arguments, use_errno=True)(("mmap", ctypes.CDLL(None)))
