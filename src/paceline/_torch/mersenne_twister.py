"""The layout of the bytes that `Generator.get_state()` gives for a CPU generator, an MT19937."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline._torch.probe import PrivateApi

# Of the C++ struct `CPUGeneratorImplState`: its size, and the offsets of three fields.
_STATE_BYTES = 5056
_LEFT, _NEXT, _WORDS = 8, 16, 24


class TwisterFields(NamedTuple):
    """The addresses of the fields in a copy of a generator's state.

    Attributes:
        words: The 624 words of the twister, each held in a uint64.
        left: An int32: one more than the number of words that can be drawn before the next twist.
        next: An int64: the index of the next word to draw.
    """

    words: int
    left: int
    next: int


def _check_layout() -> None:
    seed = 12345
    state = torch.Generator().manual_seed(seed).get_state()
    if state.nbytes != _STATE_BYTES:
        raise TypeError(f"a generator's state has {state.nbytes} bytes")
    left = state[_LEFT : _LEFT + 4].view(torch.int32).item()
    first_word = state[_WORDS : _WORDS + 8].view(torch.int64).item()
    if (left, first_word) != (1, seed):
        raise TypeError("a generator's state has another layout")


TWISTER_STATE = PrivateApi("The fast kernel for dropout's mask", probe=_check_layout)


def twister_fields(state: Tensor) -> TwisterFields:
    """Where the fields lie in `state`. Call this only if `TWISTER_STATE.is_available`."""
    start = state.data_ptr()
    return TwisterFields(start + _WORDS, start + _LEFT, start + _NEXT)
