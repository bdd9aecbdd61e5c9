import subprocess
import sys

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
    # Other systems do not report the shared memory that this subtracts.
    monkeypatch.setattr(allocator, "_private_bytes", lambda: pytest.fail("The process was measured."))
    monkeypatch.setattr(allocator, "_CHECK_SECONDS", 0)
    with allocator.tuned_allocator():
        assert not allocator._limits
        allocator.limit_growth()
        allocator.trim()


@pytest.mark.skipif(allocator._glibc is None, reason="needs glibc")
def test_the_heap_is_trimmed_once_it_outgrows_two_steps_and_the_slack(monkeypatch):
    resident = 0
    trimmed_at = []
    monkeypatch.setattr(allocator, "_private_bytes", lambda: resident * MIB)
    monkeypatch.setattr(allocator, "_CHECK_SECONDS", 0)
    with allocator.tuned_allocator(), monkeypatch.context() as patch:
        patch.setattr(allocator, "trim", lambda: trimmed_at.append(resident))
        for _ in range(10):
            resident += 100
            allocator.limit_growth()
    assert trimmed_at == [500, 1000]


@pytest.mark.slow
@pytest.mark.skipif(allocator._glibc is None, reason="needs glibc")
def test_a_loop_that_keeps_something_from_each_step_does_not_keep_its_temporaries():
    """Each step's block is larger than the last, which is cut off from the free end of the heap."""
    script = """
import psutil, time, torch, paceline
model = torch.nn.Linear(1, 1)
kept, peak = [], 0
with paceline.ParallelExecutor(model, torch.optim.SGD(model.parameters(), 0.1)) as executor:
    start = psutil.Process().memory_info().rss
    for step, x in enumerate(executor.batches([torch.ones(1, 1)] * 24)):
        temporary = torch.ones((50 + step) << 20, dtype=torch.uint8)
        kept.append(torch.empty((75 + step) << 20, dtype=torch.uint8))  # Never touched, so not resident.
        peak = max(peak, psutil.Process().memory_info().rss - start)
        del temporary
        time.sleep(0.05)
print(peak >> 20)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert 70 < int(result.stdout) < 600  # Of 1,476 MiB in all.
