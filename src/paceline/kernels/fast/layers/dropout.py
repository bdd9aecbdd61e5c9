"""`bernoulli_`, which makes dropout's mask: PyTorch's own Mersenne Twister and the same bits, vectorised."""

import functools
import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from paceline._torch.mersenne_twister import TWISTER_STATE, twister_fields
from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at, scratch
from paceline.kernels.fast.tensors import empty, is_dense
from paceline.kernels.overrides import Kernel

logger = logging.getLogger(__name__)

_N, _M = 624, 397  # MT19937's number of words, and the distance to the word that a twist mixes in.
_MAX_DRAWN = _N + 1  # A twist's words, and one that is left over from before it.
_MIN_ELEMENTS = 4096


def _bernoulli(
    original: Kernel, tensor: Tensor, p: float = 0.5, generator: Generator | None = None
) -> Tensor:
    if (
        tensor.numel() >= _MIN_ELEMENTS
        and tensor.dtype is torch.float32
        and 0 < p < 1
        and (generator is None or generator.device.type == "cpu")
        and is_dense(tensor)
        and _matches_torch()
        and _try_fill(tensor, p, generator or torch.default_generator)
    ):
        return tensor
    return original(tensor, p, generator=generator)


@functools.cache
def _matches_torch() -> bool:
    """Whether we draw exactly what this build of PyTorch does. Some builds draw with MKL instead."""
    if not TWISTER_STATE.is_available:
        return False
    ours = Generator().manual_seed(1)
    theirs = Generator().manual_seed(1)
    expected = empty(_MIN_ELEMENTS - 1).bernoulli_(0.3, generator=theirs)  # Too short for our kernel.
    actual = torch.empty_like(expected)
    if _try_fill(actual, 0.3, ours) and actual.equal(expected) and ours.get_state().equal(theirs.get_state()):
        return True
    logger.info("Dropout's mask stays with PyTorch, because this build draws it in another way.")
    return False


def _try_fill(tensor: Tensor, p: float, generator: Generator) -> bool:
    """Fill a tensor, and advance the generator. Returns False, without that, if another thread used it."""
    before = generator.get_state()
    after = before.clone()
    _draw(tensor.data_ptr(), tensor.numel(), math.ceil(p * 2**53), *twister_fields(after))
    if not torch.equal(before, generator.get_state()):
        return False
    generator.set_state(after)
    return True


@helper
def _twist(words: Any, i: int, following: int, far: int) -> None:
    mixed = np.uint32(words[i] & 0x80000000 | words[following] & 0x7FFFFFFF)
    words[i] = words[far] ^ (mixed >> 1) ^ (0x9908B0DF if mixed & 1 else 0)


@helper
def _temper(word: Any) -> Any:
    word = np.uint32(word ^ word >> 11)
    word = np.uint32(word ^ word << 7 & 0x9D2C5680)
    word = np.uint32(word ^ word << 15 & 0xEFC60000)
    return np.uint32(word ^ word >> 18)


@kernel
def _draw(target: int, count: int, limit: int, state_words: int, state_left: int, state_next: int) -> None:
    """An element takes two words, the high one first, and is 1 if their low 53 bits are below `limit`."""
    words = scratch(_N, np.uint32)
    drawn = scratch(_MAX_DRAWN, np.uint32)
    for i in range(_N):
        words[i] = at(state_words, np.uint64)[i]
    position = _N + 1 - at(state_left, np.int32)[0]
    spare = 0  # 1 if the first word of a pair was drawn before the last twist.
    while count:
        if position == _N:
            for i in range(_N - _M):
                _twist(words, i, i + 1, i + _M)
            for i in range(_N - _M, _N - 1):
                _twist(words, i, i + 1, i + _M - _N)
            _twist(words, _N - 1, 0, _M - 1)
            position = 0
        taken = min(_N - position, 2 * count - spare)
        for i in range(taken):
            drawn[spare + i] = _temper(words[position + i])
        pairs = (spare + taken) // 2
        for i in range(pairs):
            bits = np.int64(drawn[2 * i] & 0x1FFFFF) << 32 | np.int64(drawn[2 * i + 1])
            at(target, np.float32)[i] = bits < limit
        drawn[0] = drawn[spare + taken - 1]
        spare = (spare + taken) % 2
        position += taken
        target += 4 * pairs
        count -= pairs
    for i in range(_N):
        at(state_words, np.uint64)[i] = words[i]
    at(state_left, np.int32)[0] = _N + 1 - position
    at(state_next, np.int64)[0] = position


KERNELS: dict[str, Kernel] = {"bernoulli_.float": _bernoulli}
