"""Keeps glibc's allocator from handing a step's temporaries back to the system, to fault them in again."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

from paceline.kernels.overrides import counted

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4

# Any `mallopt` ends glibc's own adjustment of its thresholds for good: these are where that would stop.
_USUAL = {
    _TRIM_THRESHOLD: ("MALLOC_TRIM_THRESHOLD_", 64 << 20),
    _MMAP_THRESHOLD: ("MALLOC_MMAP_THRESHOLD_", 32 << 20),
    _MMAP_MAX: ("MALLOC_MMAP_MAX_", 65536),
}


@counted
@contextlib.contextmanager
def tuned_allocator() -> Iterator[None]:
    """Keep freed memory in the process until the last such block ends. Without glibc, do nothing."""
    if _glibc is None:
        yield
        return
    _glibc.mallopt(_MMAP_MAX, 0)
    _glibc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for setting, (variable, usual) in _USUAL.items():
            chosen = os.environ.get(variable, "")
            _glibc.mallopt(setting, int(chosen) if chosen.isdecimal() else usual)
        trim()


def trim() -> None:
    """Give the memory that is free now back to the system."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
