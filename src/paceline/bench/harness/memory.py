"""A process's memory: how Linux reports its peak, and the settings that keep what it frees."""

import re
from pathlib import Path

# glibc keeps freed memory, which spares a peer the page faults of a new buffer at each step.
KEEPS = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def peak(pid: int) -> int:
    """The greatest resident size so far, in bytes."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def forget_peak(pid: int) -> int:
    """Start the peak again from the present size, and return that."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak(pid)
