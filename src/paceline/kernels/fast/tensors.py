"""What the kernels ask of tensors: their kind, their size and where they lie."""

import torch
from torch import Tensor

from paceline.kernels.fast.cpu import HALF_DTYPES

VECTOR_DTYPES = HALF_DTYPES | {torch.float32}
# What takes a core about as long as waking another thread does.
THREAD_MULTIPLICATIONS, THREAD_ELEMENTS = 1 << 19, 1 << 14
# Below this, a pass over memory does not repay a call from Python.
MIN_ELEMENTS = 1 << 16


def layout(tensor: Tensor) -> tuple[int, ...]:
    """A float32 tensor's address, then its strides in bytes."""
    return (tensor.data_ptr(), *[4 * stride for stride in tensor.stride()])


def floats(*tensors: Tensor | None) -> bool:
    """Whether each tensor that is given is float32."""
    return all(tensor is None or tensor.dtype is torch.float32 for tensor in tensors)


def large(tensor: Tensor) -> bool:
    """Whether a tensor is contiguous float32, and has enough elements to be worth a kernel of ours."""
    return tensor.numel() >= MIN_ELEMENTS and tensor.dtype is torch.float32 and tensor.is_contiguous()


def alike(tensor: Tensor, *others: Tensor) -> bool:
    """Whether tensors are large and contiguous, with one shape and one dtype that our vectors can read."""
    if tensor.numel() < MIN_ELEMENTS or tensor.dtype not in VECTOR_DTYPES or not tensor.is_contiguous():
        return False
    return all(o.shape == tensor.shape and o.dtype is tensor.dtype and o.is_contiguous() for o in others)


def addresses(*tensors: Tensor | None) -> list[int]:
    """Where each tensor starts, with 0 for one that is not given."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill a stretch of memory exactly once, in whatever order."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def apart(target: Tensor, *sources: Tensor) -> bool:
    memory = target.untyped_storage().data_ptr()
    return all(source.untyped_storage().data_ptr() != memory for source in sources)


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)
