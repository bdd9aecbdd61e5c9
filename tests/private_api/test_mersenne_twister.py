"""The layout of a generator's state, against NumPy's Mersenne Twister."""

import ctypes

import numpy as np
import pytest
import torch

from paceline._torch import mersenne_twister
from paceline._torch.mersenne_twister import TWISTER_STATE, twister_fields
from paceline.kernels.fast.layers import dropout
from paceline.kernels.overrides import replaced


def test_the_fields_hold_the_twisters_words_and_position():
    generator = torch.Generator().manual_seed(7)
    torch.empty(5, dtype=torch.int32).random_(generator=generator)  # One word each.
    reference = np.random.RandomState(7)
    reference.bytes(4 * 5)
    _, words, position, *_ = reference.get_state()
    state = generator.get_state()
    fields = twister_fields(state)
    assert list((ctypes.c_uint64 * 624).from_address(fields.words)) == words.tolist()
    assert ctypes.c_int64.from_address(fields.next).value == position == 5
    assert ctypes.c_int32.from_address(fields.left).value == 625 - position


@pytest.mark.parametrize(("name", "text"), [("_STATE_BYTES", "bytes"), ("_WORDS", "another layout")])
def test_another_layout_is_noticed(monkeypatch, name, text):
    monkeypatch.setattr(mersenne_twister, name, 32)
    with pytest.raises(TypeError, match=text):
        mersenne_twister._check_layout()


def test_with_another_layout_pytorch_draws_the_mask(monkeypatch):
    def mask():
        return torch.empty(5000).bernoulli_(0.3, generator=torch.Generator().manual_seed(1))

    expected = mask()
    monkeypatch.setitem(vars(TWISTER_STATE), "is_available", False)
    monkeypatch.setattr(dropout, "_matches_torch", dropout._matches_torch.__wrapped__)
    monkeypatch.setattr(dropout, "twister_fields", pytest.fail)
    with replaced(dropout.KERNELS):
        assert mask().equal(expected)
