"""Digests of tensors' memory, which are cheap enough for ranks to compare at every step."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from paceline import gpu
from paceline.executor.data.tracked_tensor import TrackedTensor
from paceline.jit.compile import entry, helper, kernel
from paceline.jit.pointers import at

DIGEST_RANGE = 1 << 52  # Digests travel as float64.

# A sample reads a small tensor whole. Of a larger one it reads a few words, and more if it is very large.
_WHOLE_WORDS = 256
_MIN_SAMPLED_WORDS = 32
_MAX_STRIDE = 4096

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_PLAIN_TYPES = (Tensor, nn.Parameter, TrackedTensor)
_NOTHING = torch.empty(0, device="cpu")
_nbytes = operator.attrgetter("nbytes")

# The columns of the kernel's table, which has a row for each tensor.
_ADDRESS, _NBYTES, _STRIDE, _COLUMNS = range(4)


class MemoryDigest:
    """The digest of a list of tensors that seldom move. It leaves out those that are not in CPU memory.

    Digests add up: if all ranks change a tensor alike, their digests change by the same number.

    Args:
        is_sampled: Whether to read only some words of each large tensor, and other ones each time.
    """

    def __init__(self, is_sampled: bool) -> None:
        self._is_sampled = is_sampled
        self._places: tuple[list[int], list[int]] = ([], [])
        self._table = np.zeros((0, _COLUMNS), np.int64)
        self._address = 0

    def of(self, tensors: Sequence[Tensor], turn: int = 0) -> int:
        """The digest of tensors that have gone through `readable`. `turn` chooses the words of a sample."""
        places = list(map(Tensor.data_ptr, tensors)), list(map(_nbytes, tensors))
        if places != self._places:
            self._places = places
            self._table = _make_table(tensors, self._is_sampled)
            self._address = self._table.ctypes.data
        return _compiled()(self._address, len(tensors), turn)


def readable(tensor: Tensor | None) -> Tensor:
    """The tensor if its values lie in CPU memory, and otherwise an empty one."""
    if tensor is None or type(tensor) not in _PLAIN_TYPES:
        return _NOTHING
    return tensor if tensor.is_cpu and tensor.layout is torch.strided else _NOTHING


def digest_of(tensor: Tensor) -> str:
    """The digest of all values of one strided tensor, on any device."""
    if readable(tensor) is tensor:
        table = _make_table([tensor], is_sampled=False)
        return str(_compiled()(table.ctypes.data, 1, 0))
    with torch.no_grad():
        total = tensor.sum().item() if tensor.itemsize > 1 else 0
        return f"{total} {_norm(tensor).item()}"


def start_gpu_digest(tensors: Sequence[Tensor | None]) -> Callable[[], int]:
    """Launch a digest of the strided tensors on the GPU. The function reads it, and drains no stream."""
    on_gpu = [t.detach() for t in tensors if t is not None and t.layout is torch.strided and gpu.holds(t)]
    with torch.no_grad():
        total = torch.stack([_norm(tensor).double().to(on_gpu[0].device) for tensor in on_gpu]).sum()
        read = gpu.read_later(total.nan_to_num())
    return lambda: hash(read()) % DIGEST_RANGE


def _norm(tensor: Tensor) -> Tensor:
    """The norm, in at least float32. For integers and one-byte floats, the sum of their bits."""
    if tensor.itemsize == 1:
        return tensor.view(torch.uint8).sum()
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.linalg.vector_norm(tensor, dtype=torch.float32 if tensor.itemsize == 2 else None)
    return tensor.sum()


def _make_table(tensors: Sequence[Tensor], is_sampled: bool) -> np.ndarray:
    table = np.zeros((len(tensors), _COLUMNS), np.int64)
    table[:, _STRIDE] = 1
    for row, tensor in zip(table, map(readable, tensors), strict=True):
        if not tensor.numel():
            continue
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        words = span * tensor.itemsize // 4
        row[_ADDRESS] = tensor.data_ptr()
        row[_NBYTES] = span * tensor.itemsize
        if is_sampled and words > _WHOLE_WORDS:
            row[_STRIDE] = min(words // _MIN_SAMPLED_WORDS, _MAX_STRIDE)
    return table


@helper
def _mixed(word: int, position: int) -> np.uint64:
    product = (np.uint64(word) ^ (np.uint64(position) * _GOLDEN)) * _GOLDEN
    return product ^ (product >> np.uint64(32))


def _digest(table: int, rows: int, turn: int) -> int:
    total = np.uint64(0)
    for index in range(rows):
        row = at(table + 8 * _COLUMNS * index, np.int64)
        address, nbytes, stride = row[_ADDRESS], row[_NBYTES], row[_STRIDE]
        words = at(address, np.uint32)
        count = nbytes // 4
        first = (index + 1) << 40
        if stride == 1:  # This loop is vectorised.
            for position in range(count):
                total += _mixed(words[position], first + position)
        else:
            for position in range(np.int64(_mixed(turn, 1) % np.uint64(stride)), count, stride):
                total += _mixed(words[position], first + position)
        for position in range(4 * count, nbytes):
            total += _mixed(at(address, np.uint8)[position], first + position)
    return np.int64(total % np.uint64(DIGEST_RANGE))  # type: ignore[return-value]


@functools.cache
def _compiled() -> Callable[[int, int, int], int]:
    return entry(kernel(_digest))
