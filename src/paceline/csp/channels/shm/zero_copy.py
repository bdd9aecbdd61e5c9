"""Large values that a receiver owns where they lie, in a channel's shared memory, which saves a copy.

Their record is freed when the last tensor in it goes. A fork must not share them, so the child gets a copy.
"""

import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

from paceline.shm.segment import Segment

MIN_BYTES = 128 << 10
MAX_BYTES = 160 << 20  # In all. It bounds what a fork copies; values beyond it are copied as they come.

_kept: dict[int, tuple[Segment, int, int]] = {}
_bytes = 0


def has_room(nbytes: int) -> bool:
    return nbytes <= MAX_BYTES - _bytes


def keep(view: np.ndarray, mapping: Segment, start: int, free: Callable[[], object]) -> None:
    """Call `free` once nothing refers to `view`, which lies at `start`."""
    global _bytes
    weakref.finalize(view, _drop, id(view), len(view), free, os.getpid()).atexit = False
    _kept[id(view)] = mapping, start, start + len(view)
    _bytes += view.nbytes


def _drop(key: int, nbytes: int, free: Callable[[], object], process: int) -> None:
    global _bytes
    if process == os.getpid():
        if _kept.pop(key, None):
            _bytes -= nbytes
        free()


def photograph() -> list[tuple[Segment, int, bytes]]:
    """Before a fork: the pages on which kept values lie."""
    pages = [(mapping, start - start % mmap.PAGESIZE, stop) for mapping, start, stop in list(_kept.values())]
    return [(mapping, start, mapping[start : stop + -stop % mmap.PAGESIZE]) for mapping, start, stop in pages]


def make_private(photographs: list[tuple[Segment, int, bytes]]) -> None:
    """In the child, whose channels must then map their memory anew."""
    global _bytes
    _kept.clear()
    _bytes = 0
    while photographs:
        mapping, start, contents = photographs.pop()
        mapping.make_private(start, contents)
