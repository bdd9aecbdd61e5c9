"""A process's memory: its peak as Linux reports it, and the allocator settings that keep what it frees."""

import re
from pathlib import Path

# With these variables glibc keeps freed memory, which spares a peer the page faults of new buffers.
KEEP_FREED_MEMORY = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def peak(pid: int) -> int:
    """The greatest resident size of a process so far, in bytes."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(kib)


def reset_peak(pid: int) -> int:
    """Set a process's peak to its present resident size, and return that."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # The code for this, in proc(5).
    return peak(pid)
