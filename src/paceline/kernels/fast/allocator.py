"""Keeps glibc's allocator from handing a step's temporaries back to the system, to fault them in again."""

import contextlib
import ctypes
import os
import platform
import time
from collections.abc import Iterator

import psutil

from paceline.kernels.overrides import counted

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4

# Any `mallopt` ends glibc's own adjustment of its thresholds for good: these are where that would stop.
_USUAL = {
    _TRIM_THRESHOLD: ("MALLOC_TRIM_THRESHOLD_", 64 << 20),
    _MMAP_THRESHOLD: ("MALLOC_MMAP_THRESHOLD_", 32 << 20),
    _MMAP_MAX: ("MALLOC_MMAP_MAX_", 65536),
}
_CHECK_SECONDS = 0.05
_MIN_SLACK = 256 << 20


class _GrowthLimit:
    """Trims the heap once it has grown by twice what any one step has needed.

    Whatever a program keeps from a step, such as its loss, splits a free block that a large tensor would have
    used again. The heap then grows by that tensor in every step.
    """

    def __init__(self) -> None:
        self._trimmed = self._last = _private_bytes()
        self._step_bytes = 0
        self._checked_at = time.monotonic()

    def check(self) -> None:
        if time.monotonic() < self._checked_at + _CHECK_SECONDS:
            return
        resident = _private_bytes()
        self._step_bytes = max(self._step_bytes, resident - self._last)
        if resident > self._trimmed + 2 * self._step_bytes + _MIN_SLACK:
            trim()
            resident = self._trimmed = _private_bytes()
        self._last = resident
        self._checked_at = time.monotonic()


_limits: list[_GrowthLimit] = []  # One while the allocator is tuned.


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@counted
@contextlib.contextmanager
def tuned_allocator() -> Iterator[None]:
    """Keep freed memory in the process until the last such block ends. Without glibc, do nothing."""
    if _glibc is None:
        yield
        return
    _glibc.mallopt(_MMAP_MAX, 0)
    _glibc.mallopt(_TRIM_THRESHOLD, -1)
    _limits.append(_GrowthLimit())
    try:
        yield
    finally:
        _limits.clear()
        for setting, (variable, usual) in _USUAL.items():
            chosen = os.environ.get(variable, "")
            _glibc.mallopt(setting, int(chosen) if chosen.isdecimal() else usual)
        trim()


def limit_growth() -> None:
    """Called between steps: give free memory back if the heap keeps much more than a step needs."""
    for limit in _limits:
        limit.check()


def trim() -> None:
    """Give the memory that is free now back to the system."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
