"""The FMA peak: how many float32 operations a second this process's cores can do, at Numba's vector width."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from paceline.cluster import cores
from paceline.jit.compile import helper, kernel
from paceline.jit.target import LANES
from paceline.jit.vectors import reduce_sum, splat

VECTOR_BITS = 32 * LANES
_CHAINS = 12  # Enough to hide the latency of an FMA, and few enough for AVX2's 16 registers.
_ROUNDS = 10_000_000
_TRIALS = 10


@helper
def _start(first: float) -> Any:
    """Four independent chains of FMAs. The compiler would merge any that started alike."""
    return splat(first), splat(first + 1), splat(first + 2), splat(first + 3)


@helper
def _advance(chains: Any, factor: Any) -> Any:
    a, b, c, d = chains
    return a * factor + factor, b * factor + factor, c * factor + factor, d * factor + factor


@helper
def _sum(chains: Any) -> Any:
    a, b, c, d = chains
    return reduce_sum(a + b + c + d)


@kernel
def _multiply_add(rounds: int, number: float) -> float:
    factor = splat(number)
    first = _start(2.0)
    second = _start(6.0)
    third = _start(10.0)
    for _ in range(rounds):
        first = _advance(first, factor)
        second = _advance(second, factor)
        third = _advance(third, factor)
    return _sum(first) + _sum(second) + _sum(third)


def _cpu_seconds(rounds: int) -> float:
    start = time.thread_time()
    _multiply_add(rounds, 0.5)
    return time.thread_time() - start


def measure() -> float:
    """The peak in operations a second: the best of several trials, in each of which all cores work."""
    threads = cores.usable()
    with ThreadPoolExecutor(threads) as pool:
        trials = [max(pool.map(_cpu_seconds, [_ROUNDS] * threads)) for _ in range(_TRIALS)]
    return threads * _ROUNDS * _CHAINS * LANES * 2 / min(trials)
