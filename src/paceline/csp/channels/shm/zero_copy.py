"""Large values that a receiver owns where they lie, in a channel's shared memory, which saves a copy.

Such a value's record is *retained* until the last tensor in it is collected. A forked child must not share
the value with its parent, so it gets a private copy of those pages.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paceline.shm.segment import Segment, aligned

MIN_BYTES = 128 << 10  # Smaller values are copied.
MAX_BYTES = 160 << 20  # In all. It bounds what a fork copies; values beyond it are copied as they come.

_retained: dict[int, tuple[Segment, int, int]] = {}  # The mapping, start and stop, by the `id` of the view.
_retained_bytes = 0


class PageSnapshot(NamedTuple):
    """The contents of whole pages of a mapping."""

    mapping: Segment
    offset: int
    contents: bytes


def has_room(nbytes: int) -> bool:
    """Whether this process may retain a value of this size."""
    return nbytes <= MAX_BYTES - _retained_bytes


def retain(view: np.ndarray, mapping: Segment, start: int, free: Callable[[], object]) -> None:
    """Count the bytes `view`, which lie at `start`, and call `free` once nothing refers to them."""
    global _retained_bytes
    weakref.finalize(view, _release, id(view), len(view), free, os.getpid()).atexit = False
    _retained[id(view)] = mapping, start, start + len(view)
    _retained_bytes += view.nbytes


def snapshot_pages() -> list[PageSnapshot]:
    """Before a fork: copy the pages of the retained values, which the parent may change right afterwards."""
    snapshots = []
    for mapping, start, stop in list(_retained.values()):
        offset = start - start % mmap.PAGESIZE
        snapshots.append(PageSnapshot(mapping, offset, mapping[offset : aligned(stop, mmap.PAGESIZE)]))
    return snapshots


def make_private(snapshots: list[PageSnapshot]) -> None:
    """In a forked child: replace those pages with the copies, and empty the list.

    A page may hold other records too, so the child's channels must use new mappings.
    """
    global _retained_bytes
    _retained.clear()
    _retained_bytes = 0
    while snapshots:
        mapping, offset, contents = snapshots.pop()
        mapping.make_private(offset, contents)


def _release(key: int, nbytes: int, free: Callable[[], object], process: int) -> None:
    global _retained_bytes
    if process == os.getpid():
        if _retained.pop(key, None):
            _retained_bytes -= nbytes
        free()
