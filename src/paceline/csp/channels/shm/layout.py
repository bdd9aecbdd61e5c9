"""The bytes of a message in shared memory: a head, and then the codec's parts, each on a cache line.

The head is 64-bit words and then the codec's header. The words are the head's own length, the number of
parts, and the length of each. Programs send the same few shapes again and again, so layouts are cached.
"""

import functools
from array import array
from collections.abc import Callable

import torch
from msgspec import msgpack
from torch import Tensor

from paceline.csp.channels.messages import EncodedValue, encode
from paceline.shm.segment import aligned
from paceline.values.format import DTYPES

# These are plain tuples, since one is made or unpacked for every message.
Spans = list[tuple[int, int]]  # Where each part starts and stops.
WriteLayout = tuple[bytes, Spans, int]  # The head, the spans, and the message's size.
# The codec's header, the spans, the size, and if the value is one tensor, what makes an empty one like it.
ReadLayout = tuple[bytes, Spans, int, Callable[[], Tensor] | None]

_PART_COUNT = 8  # The offsets in the head of the number of parts, and of their lengths.
_LENGTHS = 16
_PART_ALIGNMENT = 64
_CACHE_SIZE = 256
_MAX_CACHED_BYTES = 512
_CPU = torch.device("cpu")

_tensor_layouts: dict[tuple[torch.dtype, torch.Size], tuple[bytes, int, int]] = {}


def to_write(value: EncodedValue) -> WriteLayout:
    """How to lay out an encoded value."""
    header = value.header
    parts = value.parts
    if parts and len(header) < _MAX_CACHED_BYTES:  # With no parts a header is the value, and seldom recurs.
        return _cached_write_layout(header, *map(len, parts))
    return _write_layout(header, *map(len, parts))


def to_write_tensor(tensor: Tensor) -> tuple[bytes, int, int]:
    """A tensor's head, and where its elements start and stop. Only the first of its kind is encoded."""
    key = tensor.dtype, tensor.shape
    found = _tensor_layouts.get(key)
    if not found:
        if len(_tensor_layouts) >= _CACHE_SIZE:
            _tensor_layouts.clear()
        head, [span], _ = to_write(encode(tensor))
        found = _tensor_layouts[key] = head, *span
    return found


def to_read(head: bytes) -> ReadLayout:
    """The layout of the message that starts with `head`."""
    if head[_PART_COUNT] and len(head) < _MAX_CACHED_BYTES:
        return _cached_read_layout(head)
    return _read_layout(head)


def _write_layout(header: bytes, *lengths: int) -> WriteLayout:
    end = _LENGTHS + 8 * len(lengths) + len(header)
    head = array("q", (end, len(lengths), *lengths)).tobytes() + header
    spans = []
    for length in lengths:
        start = aligned(end, _PART_ALIGNMENT)
        end = start + length
        spans.append((start, end))
    return head, spans, end


def _read_layout(head: bytes) -> ReadLayout:
    header_start = _LENGTHS + 8 * int.from_bytes(head[_PART_COUNT:_LENGTHS], "little")
    header = head[header_start:]
    if header_start == _LENGTHS:
        return header, [], len(head), None
    _, spans, nbytes = _write_layout(header, *array("q", head[_LENGTHS:header_start]))
    make_tensor = None
    if len(header) < _MAX_CACHED_BYTES:
        kind, *details = msgpack.decode(header)
        if kind == "tensor":
            dtype, shape = details
            make_tensor = functools.partial(torch.empty, shape, dtype=DTYPES[dtype], device=_CPU)
    return header, spans, nbytes, make_tensor


_cached_write_layout = functools.lru_cache(maxsize=_CACHE_SIZE)(_write_layout)
_cached_read_layout = functools.lru_cache(maxsize=_CACHE_SIZE)(_read_layout)
