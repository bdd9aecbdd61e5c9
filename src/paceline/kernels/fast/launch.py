"""Hands tensors and threads to compiled kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.jit.threads import spread

# What takes a core about as long as waking another thread does.
THREAD_MULTIPLICATIONS, THREAD_ELEMENTS = 1 << 22, 1 << 16
# Below this, a pass over memory does not repay a call from Python.
LEAST_ELEMENTS = 1 << 16


def layout(tensor: Tensor) -> tuple[int, ...]:
    """A float32 tensor's address, then its strides in bytes."""
    return (tensor.data_ptr(), *[4 * stride for stride in tensor.stride()])


def floats(*tensors: Tensor | None) -> bool:
    """Whether each tensor that is given is float32."""
    return all(tensor is None or tensor.dtype is torch.float32 for tensor in tensors)


def large(tensor: Tensor) -> bool:
    """Whether a tensor is contiguous float32, and has enough elements to be worth a kernel of ours."""
    return tensor.numel() >= LEAST_ELEMENTS and tensor.dtype is torch.float32 and tensor.is_contiguous()


def apart(target: Tensor, *sources: Tensor) -> bool:
    memory = target.untyped_storage().data_ptr()
    return all(source.untyped_storage().data_ptr() != memory for source in sources)


def empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


def launch(kernel: Callable[..., None], count: int, grain: int, workspace: int, *arguments: Any) -> None:
    """Like `spread`, with the address of `workspace` bytes of the range's own as the third argument."""
    parts = max(1, min(torch.get_num_threads(), count // max(1, grain)))
    workspace = -(-workspace // 64) * 64
    memory = torch.empty(parts * workspace, dtype=torch.uint8)
    address = memory.data_ptr()
    if parts == 1:
        kernel(0, count, address, *arguments)
        return

    def run(first: int, last: int) -> None:
        kernel(count * first // parts, count * last // parts, address + first * workspace, *arguments)

    spread(run, parts, 1)
