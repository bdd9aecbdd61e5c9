"""Tunes glibc's `malloc` to keep freed memory, so that the next step's temporaries cost no page faults."""

import contextlib
import ctypes
import logging
import os
import platform
import time
from collections.abc import Iterator

import psutil

from paceline.kernels.overrides import counted

logger = logging.getLogger(__name__)

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # The parameters of `mallopt`.

# What each parameter is restored to: its environment variable, or else this value. Any `mallopt` ends glibc's
# own adjustment of its thresholds for good, so the values are the highest that it would reach.
_DEFAULTS = {
    _TRIM_THRESHOLD: ("MALLOC_TRIM_THRESHOLD_", 64 << 20),
    _MMAP_THRESHOLD: ("MALLOC_MMAP_THRESHOLD_", 32 << 20),
    _MMAP_MAX: ("MALLOC_MMAP_MAX_", 65536),
}
_CHECK_SECONDS = 0.05  # The least time between two readings of the process's size.
_MIN_SLACK = 256 << 20  # Bytes by which the heap may always grow.


class _GrowthLimit:
    """Trims the heap once it has grown by twice what any one step has needed.

    Whatever a program keeps from a step, such as its loss, splits a free block that a large tensor would have
    used again. The heap then grows by that tensor in every step.
    """

    def __init__(self) -> None:
        self._bytes_after_trim = self._last_bytes = _private_bytes()
        self._step_bytes = 0  # The most that the process has grown between two checks.
        self._checked_at = time.monotonic()

    def check(self) -> None:
        """Trim the heap if it has outgrown the limit."""
        if time.monotonic() < self._checked_at + _CHECK_SECONDS:
            return
        resident = _private_bytes()
        self._step_bytes = max(self._step_bytes, resident - self._last_bytes)
        if resident > self._bytes_after_trim + 2 * self._step_bytes + _MIN_SLACK:
            trim()
            resident = self._bytes_after_trim = _private_bytes()
        self._last_bytes = resident
        self._checked_at = time.monotonic()


_limits: list[_GrowthLimit] = []  # One while the allocator is tuned.


def _private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@counted
@contextlib.contextmanager
def tuned_allocator() -> Iterator[None]:
    """A context that keeps freed memory in the process, until the last such block ends. It needs glibc."""
    if _glibc is None:
        logger.debug("The allocator is not tuned, because the C library is not glibc.")
        yield
        return
    _glibc.mallopt(_MMAP_MAX, 0)
    _glibc.mallopt(_TRIM_THRESHOLD, -1)
    _limits.append(_GrowthLimit())
    try:
        yield
    finally:
        _limits.clear()
        for parameter, (variable, default) in _DEFAULTS.items():
            value = os.environ.get(variable, "")
            _glibc.mallopt(parameter, int(value) if value.isdecimal() else default)
        trim()


def limit_growth() -> None:
    """Give free memory back if the tuned heap keeps much more than a step needs. Call it between steps."""
    for limit in _limits:
        limit.check()


def trim() -> None:
    """Give the memory that is free now back to the system."""
    if _glibc is not None:
        _glibc.malloc_trim(0)
