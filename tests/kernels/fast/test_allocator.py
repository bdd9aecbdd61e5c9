import psutil
import pytest

from paceline.kernels.fast import allocator

MIB = 1 << 20


def kept_after_freeing():
    allocator.trim()
    before = psutil.Process().memory_info().rss
    block = bytearray(b"x") * (100 * MIB)
    del block
    return psutil.Process().memory_info().rss - before


@pytest.mark.skipif(allocator._glibc is None, reason="needs glibc")
def test_freed_memory_is_kept_until_the_last_block_ends_or_a_trim():
    with allocator.tuned_allocator():
        with allocator.tuned_allocator():
            pass
        assert kept_after_freeing() > 90 * MIB
        inside = psutil.Process().memory_info().rss
        allocator.trim()
        assert psutil.Process().memory_info().rss < inside - 90 * MIB
        kept_after_freeing()
    assert psutil.Process().memory_info().rss < inside - 90 * MIB


def test_nothing_happens_without_glibc(monkeypatch):
    monkeypatch.setattr(allocator, "_glibc", None)
    with allocator.tuned_allocator():
        allocator.trim()
