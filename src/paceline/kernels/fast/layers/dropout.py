"""`bernoulli_`, which makes dropout's mask: the same Mersenne Twister and the same bits, many at a time."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at, scratch
from paceline.kernels.fast.tensors import empty, is_dense
from paceline.kernels.overrides import Kernel

_WORDS, _SHIFT = 624, 397
_LEFT, _NEXT, _STATE, _STATE_BYTES = 8, 16, 24, 5056  # Offsets into `Generator.get_state()`, and its size.
_MIN_ELEMENTS = 4096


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
def _draw(target: int, count: int, limit: int, state: int) -> None:
    """An element is 1 if the low 53 bits of two words, the first being the high one, are below `limit`."""
    words, drawn = scratch(_WORDS, np.uint32), scratch(625, np.uint32)
    for i in range(_WORDS):
        words[i] = at(state + _STATE, np.uint64)[i]
    position, spare = _WORDS + 1 - at(state + _LEFT, np.int32)[0], 0
    while count:
        if position == _WORDS:
            for i in range(_WORDS - _SHIFT):
                _twist(words, i, i + 1, i + _SHIFT)
            for i in range(_WORDS - _SHIFT, _WORDS - 1):
                _twist(words, i, i + 1, i + _SHIFT - _WORDS)
            _twist(words, _WORDS - 1, 0, _SHIFT - 1)
            position = 0
        taken = min(_WORDS - position, 2 * count - spare)
        for i in range(taken):
            drawn[spare + i] = _temper(words[position + i])
        pairs = (spare + taken) // 2
        for i in range(pairs):
            at(target, np.float32)[i] = (
                np.int64(drawn[2 * i] & 0x1FFFFF) << 32 | np.int64(drawn[2 * i + 1]) < limit
            )
        drawn[0], spare = drawn[spare + taken - 1], (spare + taken) % 2
        position, target, count = position + taken, target + 4 * pairs, count - pairs
    for i in range(_WORDS):
        at(state + _STATE, np.uint64)[i] = words[i]
    at(state + _LEFT, np.int32)[0], at(state + _NEXT, np.int64)[0] = _WORDS + 1 - position, position


def _fill(tensor: Tensor, p: float, generator: Generator) -> bool:
    """Returns False, having drawn nothing, if another thread used the generator meanwhile."""
    before = generator.get_state()
    after = before.clone()
    _draw(tensor.data_ptr(), tensor.numel(), math.ceil(p * 2**53), after.data_ptr())
    if not torch.equal(before, generator.get_state()):
        return False
    generator.set_state(after)
    return True


@functools.cache
def _matches_torch() -> bool:
    """Some builds draw with MKL instead. The probe is short enough to be left to the original."""
    ours, theirs = Generator().manual_seed(1), Generator().manual_seed(1)
    if ours.get_state().numel() != _STATE_BYTES:
        return False
    expected = empty(_MIN_ELEMENTS - 1).bernoulli_(0.3, generator=theirs)
    actual = torch.empty_like(expected)
    return _fill(actual, 0.3, ours) and actual.equal(expected) and ours.get_state().equal(theirs.get_state())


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
        and _fill(tensor, p, generator or torch.default_generator)
    ):
        return tensor
    return original(tensor, p, generator=generator)


KERNELS = {"bernoulli_.float": _bernoulli}
