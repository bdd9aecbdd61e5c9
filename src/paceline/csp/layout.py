"""A message in shared memory: a head, and then its parts, each on a cache line.

The head is 64-bit words and then the codec's header: its own length, the number of parts, and their lengths.
"""

import functools
from array import array

from paceline.csp.parcels import Packed
from paceline.shm.segment import aligned

Layout = tuple[bytes, list[tuple[int, int]], int]  # Bytes, where each part starts and stops, and the size.
_REMEMBERED_BYTES = 512


def to_write(packed: Packed) -> Layout:
    """Its bytes are the head."""
    header, parts = packed.header, packed.parts
    is_usual = (
        parts and len(header) < _REMEMBERED_BYTES
    )  # With no parts, headers are values and seldom recur.
    return (_remembered_head if is_usual else _head)(header, *map(len, parts))


def to_read(head: bytes) -> Layout:
    """Its bytes are the codec's header."""
    return (_remembered_header if head[8] and len(head) < _REMEMBERED_BYTES else _header)(head)


def _head(header: bytes, *lengths: int) -> Layout:
    end = 16 + 8 * len(lengths) + len(header)
    head, spans = array("q", (end, len(lengths), *lengths)).tobytes() + header, []
    for length in lengths:
        start = aligned(end, 64)
        spans.append((start, end := start + length))
    return head, spans, end


def _header(head: bytes) -> Layout:
    start = 16 + 8 * int.from_bytes(head[8:16], "little")
    if start == 16:
        return head[start:], [], len(head)
    return head[start:], *_head(head[start:], *array("q", head[16:start]))[1:]


_remembered_head = functools.lru_cache(maxsize=256)(_head)
_remembered_header = functools.lru_cache(maxsize=256)(_header)
