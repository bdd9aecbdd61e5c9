"""Tensors as the bytes that transports move, and bytes as tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline import gpu
from paceline.values.recycling import fresh

NOTHING = memoryview(bytearray())

_MIN_RECYCLED_BYTES = 1 << 20  # Below this the C library's own reuse is quicker.
# Common dtypes that NumPy has too. Any other is viewed as bytes first, which is slower.
_NUMPY_DTYPES = frozenset([torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8])


def is_plain(tensor: Tensor) -> bool:
    """Whether a dense tensor's memory is on the CPU, and is its values in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def plain(tensor: Tensor) -> Tensor:
    """A dense tensor itself if it `is_plain`, else a copy that is."""
    if is_plain(tensor):
        return tensor
    if gpu.holds(tensor):
        return gpu.pinned(tensor.shape, tensor.dtype).copy_(tensor.detach())
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a tensor that `is_plain`. The view keeps it alive."""
    count = tensor.numel()
    if not count:
        return NOTHING
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype not in _NUMPY_DTYPES:
        tensor = tensor.as_strided((count,), (1,)).view(torch.uint8)
    return tensor.numpy().data.cast("B")


def tensor_of(memory: memoryview, dtype: torch.dtype) -> Tensor:
    """A flat tensor that views writable memory."""
    return torch.frombuffer(memory, dtype=dtype) if memory else torch.empty(0, dtype=dtype, device="cpu")


def new_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor on the CPU. A large one's memory is recycled."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _MIN_RECYCLED_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return tensor_of(fresh(nbytes), dtype).view(shape)
