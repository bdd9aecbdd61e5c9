"""The tests on tensors, and the thresholds of size, that the fast kernels share."""

import torch
from torch import Tensor

from paceline.kernels.fast.cpu import HALF_DTYPES

VECTOR_DTYPES = HALF_DTYPES | {torch.float32}  # Those that `jit.vectors` can load and store.
_FLOAT32 = frozenset({torch.float32})

# The work that is worth a thread: it takes a core about as long as waking another thread does.
GRAIN_MULTIPLICATIONS = 1 << 19
GRAIN_ELEMENTS = 1 << 14
# Below this, a pass over memory does not repay a call from Python.
MIN_ELEMENTS = 1 << 16


def is_large(tensor: Tensor, dtypes: frozenset[torch.dtype] = _FLOAT32) -> bool:
    """Whether a tensor is worth a fast kernel: it is large, contiguous, and has one of these dtypes."""
    return tensor.numel() >= MIN_ELEMENTS and tensor.dtype in dtypes and tensor.is_contiguous()


def is_contiguous_like(tensor: Tensor, other: Tensor) -> bool:
    """Whether a tensor is contiguous, and has the shape and the dtype of `other`."""
    return tensor.shape == other.shape and tensor.dtype is other.dtype and tensor.is_contiguous()


def all_float32(*tensors: Tensor | None) -> bool:
    """Whether each tensor that is not None is float32."""
    return all(tensor is None or tensor.dtype is torch.float32 for tensor in tensors)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a range of memory exactly once, in whatever order."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def has_own_storage(target: Tensor, *sources: Tensor) -> bool:
    """Whether `target` shares its storage with none of `sources`."""
    memory = target.untyped_storage().data_ptr()
    return all(source.untyped_storage().data_ptr() != memory for source in sources)


def addresses(*tensors: Tensor | None) -> list[int]:
    """The address of each tensor, or 0 for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def address_and_strides(tensor: Tensor) -> tuple[int, ...]:
    """A float32 tensor's address, and then its strides in bytes."""
    return (tensor.data_ptr(), *[4 * stride for stride in tensor.stride()])


def empty(*shape: int, memory_format: torch.memory_format | None = None) -> Tensor:
    """An uninitialised float32 tensor, whatever the default dtype is."""
    return torch.empty(shape, dtype=torch.float32, memory_format=memory_format)
