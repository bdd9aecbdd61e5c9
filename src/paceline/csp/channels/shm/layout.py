"""A message in shared memory: a head, and then its parts, each on a cache line.

The head is 64-bit words and then the codec's header: its own length, the number of parts, and their lengths.
"""

import functools
from array import array
from collections.abc import Callable

import torch
from msgspec import msgpack
from torch import Tensor

from paceline.csp.channels.messages import Packed, pack
from paceline.shm.segment import aligned
from paceline.values.format import DTYPES

Layout = tuple[bytes, list[tuple[int, int]], int]  # The head, each part's start and stop, and the size.
# With the codec's header; and if the value is one tensor, how to make an empty one like it.
Reading = tuple[bytes, list[tuple[int, int]], int, Callable[[], Tensor] | None]

_REMEMBERED, _REMEMBERED_BYTES = 256, 512
_CPU = torch.device("cpu")
_tensors: dict[tuple[torch.dtype, torch.Size], tuple[bytes, int, int]] = {}


def to_write(packed: Packed) -> Layout:
    header, parts = packed.header, packed.parts
    is_usual = (
        parts and len(header) < _REMEMBERED_BYTES
    )  # With no parts, headers are values and seldom recur.
    return (_remembered_head if is_usual else _head)(header, *map(len, parts))


def to_write_tensor(tensor: Tensor) -> tuple[bytes, int, int]:
    """The head, and where the elements start and stop. Only the first of its dtype and shape is encoded."""
    if not (found := _tensors.get(key := (tensor.dtype, tensor.shape))):
        if len(_tensors) >= _REMEMBERED:
            _tensors.clear()
        head, [span], _ = to_write(pack(tensor))
        found = _tensors[key] = head, *span
    return found


def to_read(head: bytes) -> Reading:
    return (_remembered_reading if head[8] and len(head) < _REMEMBERED_BYTES else _reading)(head)


def _head(header: bytes, *lengths: int) -> Layout:
    end = 16 + 8 * len(lengths) + len(header)
    head, spans = array("q", (end, len(lengths), *lengths)).tobytes() + header, []
    for length in lengths:
        start = aligned(end, 64)
        spans.append((start, end := start + length))
    return head, spans, end


def _reading(head: bytes) -> Reading:
    start = 16 + 8 * int.from_bytes(head[8:16], "little")
    header = head[start:]
    if start == 16:
        return header, [], len(head), None
    _, spans, nbytes = _head(header, *array("q", head[16:start]))
    kind, *details = msgpack.decode(header) if len(header) < _REMEMBERED_BYTES else [""]
    if kind != "tensor":
        return header, spans, nbytes, None
    return (
        header,
        spans,
        nbytes,
        functools.partial(torch.empty, details[1], dtype=DTYPES[details[0]], device=_CPU),
    )


_remembered_head = functools.lru_cache(maxsize=_REMEMBERED)(_head)
_remembered_reading = functools.lru_cache(maxsize=_REMEMBERED)(_reading)
